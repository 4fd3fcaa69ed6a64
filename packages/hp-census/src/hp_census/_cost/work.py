"""Sums launches up as seconds and counts."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hp_census._cost.links import collective_seconds
from hp_census._inputs.speeds import Speed
from hp_census._setup.axes import Ranks
from hp_census._trace.costs import Cost

# The parts into which a step's time is split. They are the keys of `cost.seconds` in the JSON.
PARTS = (
    *("matmul", "attention", "memory_bound", "launch_bound", "recompute", "optimizer"),
    *("data_parallel", "tensor_parallel", "expert_parallel", "context_parallel", "pipeline", "offload"),
)
_PART_OF_GROUP = {"tp": "tensor_parallel", "ep": "expert_parallel"}


def _sums() -> collections.defaultdict[str, float]:
    return collections.defaultdict(int)


@dataclass
class Work:
    """What some stretch of a step takes."""

    seconds: collections.defaultdict[str, float] = field(default_factory=_sums)  # By the names in `PARTS`.
    # `launches`, `host_syncs`, `matmul_flops`, and `model_flops`, which leaves out recomputation and the optimizer.
    counts: collections.defaultdict[str, float] = field(default_factory=_sums)
    sent: collections.defaultdict[str, float] = field(default_factory=_sums)  # Bytes, by the kind of collective.

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def add(self, other: "Work", times: int = 1) -> "Work":
        for mine, theirs in ((self.seconds, other.seconds), (self.counts, other.counts), (self.sent, other.sent)):
            for key, amount in theirs.items():
                mine[key] += times * amount
        return self

    def launch(self, speed: Speed, part: str, nbytes: float, launches: int = 1) -> None:
        """Add kernels that only move memory."""
        self.seconds[part] += max(nbytes / speed.bytes_per_second, launches * speed.launch_us * 1e-6)
        self.counts["launches"] += launches

    def exchange(self, speed: Speed, part: str, kind: str, nbytes: int, group: Ranks, calls: int = 1) -> None:
        """Add a collective that nothing overlaps."""
        if group.size > 1 and nbytes:
            self.transfer(speed, part, kind, nbytes, group, calls)
            self.start_collectives(speed, part, calls)

    def transfer(self, speed: Speed, part: str, kind: str, nbytes: float, group: Ranks, calls: int = 1) -> None:
        """Add the part of a collective that runs on the links."""
        self.seconds[part] += calls * collective_seconds(speed, kind, nbytes, group)
        self.sent[kind] += calls * nbytes

    def start_collectives(self, speed: Speed, part: str, calls: int) -> None:
        self.seconds[part] += calls * speed.collective_us * 1e-6
        self.counts["launches"] += calls


def kernel_seconds(speed: Speed, cost: Cost) -> tuple[float, str]:
    """A launch takes as long as its FLOPs, its bytes or the launch itself need. Also returns which part that is."""
    if cost.is_wait:
        return speed.wait_us * 1e-6, "launch_bound"
    matmuls = sum(flops / speed.flops_per_second(precision) for precision, flops in cost.matmul_flops.items())
    if cost.is_fused:
        matmuls *= speed.matmul_efficiency / speed.attention_efficiency
    busy = max(matmuls, cost.bytes_moved / speed.bytes_per_second)
    if busy < speed.launch_us * 1e-6:
        return speed.launch_us * 1e-6, "launch_bound"
    return busy, "memory_bound" if not matmuls else "attention" if cost.is_fused else "matmul"


class TracedWork:
    """The costs of one pass through one segment. Its collectives wait for a layout, which decides their links."""

    def __init__(self, speed: Speed, costs: Iterable[Cost]) -> None:
        self._speed, self.kernels = speed, Work()
        self.collectives: collections.Counter[tuple[str, str, int]] = collections.Counter()  # Group, kind and bytes.
        counts = self.kernels.counts
        for cost in costs:
            if cost.group is not None:
                self.collectives[cost.group, cost.kernel, cost.bytes_moved] += 1
                continue
            seconds, part = kernel_seconds(speed, cost)
            self.kernels.seconds["recompute" if cost.is_recomputed else part] += seconds
            counts["host_syncs" if cost.is_wait else "launches"] += 1
            if flops := sum(cost.matmul_flops.values()):
                counts["matmul_flops"] += flops
                counts["model_flops"] += 0 if cost.is_recomputed else flops

    def among(self, groups: Mapping[str, Ranks]) -> Work:
        """The model waits for each of these collectives, so all of their time counts."""
        work = Work().add(self.kernels)
        for (group, kind, nbytes), calls in self.collectives.items():
            work.exchange(
                self._speed, _PART_OF_GROUP.get(group, "context_parallel"), kind, nbytes, groups[group], calls
            )
        return work
