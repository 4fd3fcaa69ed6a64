"""Sums launches up as seconds and counts."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hp_census._cost.links import collective_seconds, exposed
from hp_census._inputs.speeds import Speed
from hp_census._setup.axes import Ranks
from hp_census._trace.costs import Cost

# The parts into which a step's time is split. They are the keys of `cost.seconds` in the JSON.
PARTS = (
    *("matmul", "attention", "memory_bound", "launch_bound", "recompute", "optimizer"),
    *("data_parallel", "tensor_parallel", "expert_parallel", "context_parallel", "pipeline", "offload"),
)
_PART_OF_GROUP = {"tp": "tensor_parallel", "tp again": "tensor_parallel", "ep": "expert_parallel"}


def _sums() -> collections.defaultdict[str, float]:
    return collections.defaultdict(int)


@dataclass
class Work:
    """What some stretch of a step takes."""

    seconds: collections.defaultdict[str, float] = field(default_factory=_sums)  # By the names in `PARTS`.
    counts: collections.defaultdict[str, float] = field(default_factory=_sums)  # launches, host_syncs, matmul_flops.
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

    def transfer(self, speed: Speed, part: str, kind: str, nbytes: float, group: Ranks, calls: int = 1) -> None:
        """Add the part of a collective that runs on the links."""
        self.seconds[part] += calls * collective_seconds(speed, kind, nbytes, group)
        self.sent[kind] += calls * nbytes

    def start_collectives(self, speed: Speed, part: str, calls: int) -> None:
        self.seconds[part] += calls * speed.collective_us * 1e-6
        self.counts["launches"] += calls


def kernel_seconds(speed: Speed, cost: Cost) -> tuple[float, str]:
    """A launch takes as long as its FLOPs, bytes, work on the cores or launching need. Also returns its part."""
    if cost.is_wait:
        return speed.wait_us * 1e-6, "launch_bound"
    matmuls = sum(flops / speed.flops_per_second(precision) for precision, flops in cost.matmul_flops.items())
    if cost.is_fused:
        matmuls *= speed.matmul_efficiency / speed.attention_efficiency
    busy = max(matmuls, cost.bytes_moved / speed.bytes_per_second)
    if (work := cost.core_work) is not None:
        steps, copies = work.vector_steps * speed.vector_step_us * 1e-6, work.copied_bytes / (speed.copy_gbps * 1e9)
        busy = max(busy, steps, copies, work.waits * speed.core_wait_us * 1e-6)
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
            counts["matmul_flops"] += sum(cost.matmul_flops.values())

    def among(self, groups: Mapping[str, Ranks], is_paired: bool = False) -> Work:
        """The model waits for its collectives, but for those that a trainer starts beside other kernels.

        A TP block's input is gathered again beside the backward's matmuls. If the pass `is_paired`, the experts'
        all-to-alls run beside another micro-batch's kernels, which are taken to last as long as these.
        """
        work, speed = Work().add(self.kernels), self._speed
        for (group, kind, nbytes), calls in self.collectives.items():
            if groups[group].size == 1 or not nbytes:
                continue
            part = _PART_OF_GROUP.get(group, "context_parallel")
            seconds = calls * collective_seconds(speed, kind, nbytes, groups[group])
            if group == "tp again":
                seconds = exposed(speed, seconds, self.kernels.total)
            work.seconds[part] += seconds
            work.sent[kind] += calls * nbytes
            work.start_collectives(speed, part, calls)
        if is_paired and "expert_parallel" in work.seconds:
            work.seconds["expert_parallel"] = exposed(speed, work.seconds["expert_parallel"], self.kernels.total)
        return work
