"""What happens to weights and gradients around a segment: with FSDP2's buffers, or on a rank that holds them whole.

`Sharded` allocates and frees in the order of torch's `fully_shard`. The tests hold it to a full trace of that.
"""

import collections
from collections.abc import Iterable, Sequence

import torch

from hp_census._inputs.job import Job
from hp_census._schedule.ledger import Ledger
from hp_census._schedule.profile import Segment
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Category

GATHERED, GRADIENT, TEMPORARY = Category.GATHERED, Category.GRADIENT, Category.TEMPORARY


class Whole:
    """A rank without FSDP. A later micro-batch adds each gradient to the first one's. Replicas sum theirs in place."""

    def __init__(self, job: Job, ledger: Ledger) -> None:
        self._job, self._ledger = job, ledger
        self._with_gradient: set[str] = set()

    def start_pass(self, segments: Sequence[Segment], phase: str, *, is_last: bool) -> None:
        """`segments` are those of the stage, and `is_last` says that no backward of the step follows this one."""

    def enter(self, segment: Segment) -> None: ...

    def leave(self, segment: Segment) -> None: ...

    def end_pass(self) -> None: ...

    def end_step(self) -> None: ...

    def gradient_bytes(self, updated: Sequence[Weight]) -> int:
        return sum(weight.shard_numel(self._job) * weight.updated_itemsize(self._job) for weight in updated)

    def receive_gradient(self, weight: Weight) -> None:
        if weight.name not in self._with_gradient:
            self._with_gradient.add(weight.name)
            rounded, itemsize = self._job.device.rounded, weight.updated_itemsize(self._job)
            self._ledger.add(GRADIENT, rounded(weight.numel * itemsize))
            if itemsize != weight.itemsize:
                self._ledger.touch((weight.name, "main gradient"), rounded(weight.numel * weight.itemsize))


class Unit:
    """The weights that FSDP gathers and reduces together, with the sizes of its buffers."""

    def __init__(self, name: str, weights: list[Weight], updated: frozenset[str], job: Job) -> None:
        rounded, trained = job.device.rounded, [weight for weight in weights if weight.name in updated]
        self.name, self.shards, self.trained = name, weights[0].shards(job), len(trained)
        self.size, self.is_expert = len(weights), weights[0].is_expert
        self.replicas = job.expert_replicas if self.is_expert else job.replicas
        self.gradient_bytes = sum(weight.numel * weight.itemsize for weight in trained)
        shard_sizes = [weight.shard_numel(job) * weight.itemsize for weight in weights]
        self.gathered = sum(rounded(self.shards * nbytes) for nbytes in shard_sizes)
        self.gather_bytes = self.shards * sum(shard_sizes)
        self.gather_buffer = rounded(self.gather_bytes) if self.shards > 1 else 0
        is_copied = job.precision == "mixed" or "parameters" in job.offload
        self.gather_input = rounded(sum(shard_sizes)) if is_copied else 0
        reduced_itemsize, values = getattr(torch, job.reduced_in).itemsize, sum(w.shard_numel(job) for w in trained)
        self.reduce_bytes = self.shards * values * reduced_itemsize
        self.reduce_input, self.reduce_output = rounded(self.reduce_bytes), rounded(values * reduced_itemsize)
        self.shard_gradient = rounded(sum(weight.shard_numel(job) * weight.updated_itemsize(job) for weight in trained))
        self.summed_gradient = sum(rounded(weight.numel * reduced_itemsize) for weight in trained)
        self.sums_in_place = all(weight.itemsize == reduced_itemsize for weight in trained)

        self.is_gathered = self.is_prefetched = self.is_summing = self.is_reduced = False
        self.new_gradients: list[int] = []  # The sizes of this backward's unsharded gradients.


def make_units(weights: Iterable[Weight], updated: frozenset[str], job: Job) -> dict[str, Unit]:
    """The unit of each weight, by the weight's name. Under EP, a layer's experts are a unit of their own."""
    groups = collections.defaultdict(list)
    for weight in weights:
        groups[weight.name.rpartition(".")[0] if weight.is_expert and job.ep > 1 else weight.unit].append(weight)
    units = {name: Unit(name, members, updated, job) for name, members in groups.items()}
    return {weight.name: units[name] for name, members in groups.items() for weight in members}


class Sharded(Whole):
    """A rank under FSDP. A unit inside a layer is taken to be gathered from the start of the layer's pass."""

    def __init__(self, job: Job, ledger: Ledger, segments: Sequence[Segment], updated: frozenset[str]) -> None:
        super().__init__(job, ledger)
        self._unit_of = make_units((weight for segment in segments for weight in segment.weights), updated, job)
        self._units_in = {
            id(segment): list(dict.fromkeys(self._unit_of[weight.name] for weight in segment.weights))
            for segment in segments
        }
        self._on_cpu = job.device.type == "cpu"  # There, Gloo works on a copy of a collective's larger side.
        self._gather_buffer = self._reduce_input = self._all_reduced = 0  # What FSDP holds for work in flight.

    def start_pass(self, segments: Sequence[Segment], phase: str, *, is_last: bool) -> None:
        self._is_forward, self._is_last = phase == "forward", is_last
        ordered = segments if self._is_forward else [each for each in reversed(segments) if each.backward]
        units = dict.fromkeys(unit for segment in ordered for unit in self._units_in[id(segment)])
        self._upcoming = collections.deque(unit for unit in units if unit.name)
        self._root = next((unit for unit in units if not unit.name), None)
        if self._root is not None:
            self._gather(self._root)
        self._prefetch()

    def enter(self, segment: Segment) -> None:
        for unit in self._units_in[id(segment)]:
            if unit.name and (self._is_forward or segment.backward):
                self._gather(unit)
                if self._upcoming and self._upcoming[0] is unit:
                    self._upcoming.popleft()
                self._prefetch()

    def leave(self, segment: Segment) -> None:
        for unit in reversed(self._units_in[id(segment)]):
            if unit.name and not self._is_forward:
                self._finish_backward(unit)
            elif unit.name and self._job.reshard_after_forward:
                self._reshard(unit)

    def end_pass(self) -> None:
        if not self._is_forward:
            for unit in dict.fromkeys(self._unit_of.values()):
                if unit.new_gradients or unit is self._root:
                    self._finish_backward(unit)
        self._release()

    def end_step(self) -> None:
        """A pipeline reduces its gradients only now."""
        for unit in dict.fromkeys(self._unit_of.values()):
            self._reshard(unit)
            if unit.is_summing:
                self._reduce(unit)
        self._release()

    def receive_gradient(self, weight: Weight) -> None:
        unit = self._unit_of[weight.name]
        is_added = unit.is_summing and unit.sums_in_place
        unit.new_gradients.append(0 if is_added else self._job.device.rounded(weight.numel * weight.itemsize))
        self._ledger.add(GRADIENT, unit.new_gradients[-1])
        # A unit that is only a part of its segment does not wait for the rest of the segment's backward.
        if unit.name and unit.name != weight.layer and len(unit.new_gradients) == unit.trained:
            self._finish_backward(unit)

    def _prefetch(self) -> None:
        """The forward's default is to overlap with no more than the buffer that `_gather` keeps for a while."""
        depth = self._job.prefetch - self._is_forward
        for position in range(min(depth, len(self._upcoming))):
            self._all_gather(self._upcoming[position])

    def _all_gather(self, unit: Unit) -> None:
        if not unit.is_gathered and not unit.is_prefetched:
            unit.is_prefetched = True
            self._ledger.add(TEMPORARY, unit.gather_buffer)
            scratch = max(unit.gather_input, unit.gather_buffer * self._on_cpu)
            self._ledger.touch((unit.name, "all_gather"), scratch)

    def _gather(self, unit: Unit) -> None:
        if unit.is_gathered:
            return
        self._all_gather(unit)
        unit.is_gathered, unit.is_prefetched = True, False
        self._ledger.add(TEMPORARY, -self._gather_buffer)
        self._ledger.add(GATHERED, unit.gathered)
        self._ledger.touch((unit.name, "all_gather"))
        # The forward frees a buffer only once the next one is in use. The backward frees it at once.
        self._gather_buffer = unit.gather_buffer if self._is_forward else 0
        self._ledger.add(TEMPORARY, self._gather_buffer - unit.gather_buffer)

    def _reshard(self, unit: Unit) -> None:
        self._ledger.add(GATHERED, -unit.gathered * unit.is_gathered)
        unit.is_gathered = False

    def _finish_backward(self, unit: Unit) -> None:
        ends_step = self._is_last and self._job.pp == 1
        if ends_step or not self._job.stays_gathered:
            self._reshard(unit)
        if not unit.new_gradients:
            return
        if ends_step or not self._job.defers_reduction:
            self._reduce(unit)
            return
        new_bytes = sum(unit.new_gradients)
        if not unit.is_summing:  # The first gradients become the sums, by a cast if the dtypes differ.
            self._ledger.add(GRADIENT, unit.summed_gradient - new_bytes)
            self._ledger.touch((unit.name, "accumulate"), 0 if unit.sums_in_place else max(unit.new_gradients))
        else:  # A CPU widens each new gradient before it adds that to an fp32 sum.
            self._ledger.touch((unit.name, "accumulate"), 2 * max(unit.new_gradients) * self._on_cpu)
            self._ledger.add(GRADIENT, -new_bytes)
        unit.is_summing, unit.new_gradients = True, []

    def _reduce(self, unit: Unit) -> None:
        ledger, site = self._ledger, (unit.name, "reduce_scatter")
        if unit.is_summing:
            ledger.add(GRADIENT, -sum(unit.new_gradients))
        unsharded = unit.summed_gradient if unit.is_summing else sum(unit.new_gradients)
        unit.is_summing, unit.new_gradients = False, []
        # One unit's input is kept until the next unit's is made.
        ledger.add(TEMPORARY, unit.reduce_input - self._reduce_input)
        self._reduce_input = unit.reduce_input
        ledger.touch(site)
        ledger.add(GRADIENT, -unsharded)
        is_cast = unit.shard_gradient != unit.reduce_output
        copied = unit.reduce_input if self._on_cpu and unit.shards > 1 else 0
        ledger.touch(site, unit.reduce_output + max(copied, unit.shard_gradient * is_cast))
        is_kept = not unit.is_reduced and "parameters" not in self._job.offload
        ledger.add(GRADIENT, unit.shard_gradient * is_kept)
        if unit.replicas > 1 and (is_cast or not is_kept):  # What replicas have summed is held to the backward's end.
            self._all_reduced += unit.reduce_output
            ledger.add(TEMPORARY, unit.reduce_output)
        unit.is_reduced = True

    def _release(self) -> None:
        self._ledger.add(TEMPORARY, -self._gather_buffer - self._reduce_input - self._all_reduced)
        self._gather_buffer = self._reduce_input = self._all_reduced = 0
