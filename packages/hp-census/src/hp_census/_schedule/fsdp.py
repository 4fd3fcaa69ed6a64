"""FSDP2's events, in the order of torch's `fully_shard`. The tests hold them to a full trace of that."""

import collections
from collections.abc import Sequence

from hp_census._schedule.events import Collective, Event, HostCopy, Kernels, Overlap
from hp_census._schedule.profile import Segment, Span
from hp_census._schedule.replicas import Replicas, Unit
from hp_census._setup.objectives import objective_of
from hp_census._setup.weights import Weight
from hp_census._trace.memory import Category

GATHERED, GRADIENT, TEMPORARY = Category.GATHERED, Category.GRADIENT, Category.TEMPORARY


class Fsdp(Replicas):
    """A unit inside a layer is taken to be gathered from the start of the layer's pass."""

    _gather_buffer = _reduce_input = _all_reduced = 0  # What FSDP holds for work in flight.

    @property
    def reduces_once(self) -> bool:
        return self.job.defers_reduction

    @property
    def _on_cpu(self) -> bool:
        """There, Gloo works on a copy of a collective's larger side."""
        return self.job.device.type == "cpu"

    def start_pass(self, segments: Sequence[Segment]) -> None:
        ordered = segments if self.is_forward else [each for each in reversed(segments) if each.backward]
        units = dict.fromkeys(unit for segment in ordered for unit in self.units_in[segment])
        self._upcoming = collections.deque(unit for unit in units if unit.name)
        self._prefetched: set[Unit] = set()
        self._in_loss = False
        self._new_gradients: dict[Unit, list[int]] = {}  # The sizes of this backward's unsharded gradients.
        self._root = next((unit for unit in units if not unit.name), None)
        if self.is_forward or self._root is None or not self._waits_for_loss(self._root, segments[-1].backward):
            self._call(self._root)

    def enter(self, segment: Segment) -> None:
        spans = segment.forward if self.is_forward else segment.backward
        for unit in self.units_in[segment]:
            if unit.name and spans and not self._waits_for_loss(unit, spans):
                self._call(unit)

    def start_span(self, segment: Segment, span: Span) -> None:
        was_loss, self._in_loss = self._in_loss, span.is_loss
        for unit in filter(self._is_freed_for_loss, self.units_in[segment]) if was_loss != span.is_loss else ():
            if self.is_forward and self.job.reshard_after_forward:
                self._reshard(unit)
            elif not self.is_forward and was_loss:
                self._call(unit)

    def receive_gradient(self, weight: Weight) -> None:
        unit = self.unit_of[weight.name]
        is_added = unit.name in self.summed and unit.sums_in_place
        new = self._new_gradients.setdefault(unit, [])
        new.append(0 if is_added else self.rounded(weight.numel * weight.itemsize))
        self.allocate(GRADIENT, new[-1])
        # A unit that is only a part of its segment does not wait for the rest of the segment's backward.
        if unit.name and unit.name != weight.layer and len(new) == unit.trained:
            self._finish_backward(unit)

    def leave(self, segment: Segment) -> None:
        for unit in reversed(self.units_in[segment]):
            if unit.name and not self.is_forward:
                self._finish_backward(unit)
            elif unit.name and self.job.reshard_after_forward:
                self._reshard(unit)
        super().leave(segment)

    def end_pass(self, units: list[Unit]) -> None:
        if not self.is_forward:
            for unit in units:
                if unit in self._new_gradients or unit is self._root:
                    self._finish_backward(unit)
        else:  # An objective's passes without gradients have no segments of their own.
            for unit in units * objective_of(self.job).frozen_forwards:
                if unit.name:
                    self._fetch(unit)
        if self.is_forward and self._root is not None and self.job.reshards_root and self.job.reshard_after_forward:
            self._reshard(self._root)
        self._release()
        super().end_pass(units)

    def end_flush(self, *, is_last: bool) -> None:
        """Each run of torch's pipeline schedule ends with the weights and the gradients sharded."""
        for unit in self.units:
            self._reshard(unit)
            if unit.name in self.summed:
                self._reduce(unit, [])
                self.send_gradients([unit], None)
        self._release()

    def reduction(self, unit: Unit, overlap: Overlap) -> list[Event]:
        calls = 1 if self.job.comm_fusion else unit.trained
        events = [
            Collective("reduce_scatter", unit.reduce_bytes, f"{unit.prefix}shards", calls, overlap),
            *super().reduction(unit, overlap),
            Kernels("data_parallel", unit.gradient_bytes + unit.reduce_bytes),  # The copy into FSDP's buffer.
        ]
        return [*events, HostCopy(unit.shard_gradient, overlap)] if "parameters" in self.job.offload else events

    def _fetch(self, unit: Unit) -> None:
        """The transfers of a gather, and its copies into and out of FSDP's buffer."""
        overlap: Overlap = "previous" if unit.name else None
        calls = 1 if self.job.comm_fusion else unit.size
        self.events.append(Collective("all_gather", unit.gather_bytes, f"{unit.prefix}shards", calls, overlap))
        self.events.append(Kernels("data_parallel", 2 * unit.gather_bytes + unit.gather_input, 2))
        if "parameters" in self.job.offload:
            self.events.append(HostCopy(unit.gather_input, overlap))

    def _is_freed_for_loss(self, unit: Unit) -> bool:
        """The loss runs after the head's forward, and an objective's own loss after the root's too."""
        if unit.name:
            return unit.is_head
        return self.job.reshards_root and self.job.head is not None

    def _waits_for_loss(self, unit: Unit, spans: list[Span]) -> bool:
        return bool(spans) and spans[0].is_loss and self._is_freed_for_loss(unit)

    def _call(self, unit: Unit | None) -> None:
        if unit is not None:
            self._gather(unit)
            if unit in self._upcoming:
                self._upcoming.remove(unit)
        self._prefetch()

    def _prefetch(self) -> None:
        """The forward's default is to overlap with no more than the buffer that `_gather` keeps for a while."""
        depth = self.job.prefetch - 1 if self.is_forward else self.job.prefetch
        for position in range(min(depth, len(self._upcoming))):
            self._start_gather(self._upcoming[position])

    def _start_gather(self, unit: Unit) -> None:
        if unit.name not in self.gathered and unit not in self._prefetched:
            self._prefetched.add(unit)
            self.allocate(TEMPORARY, unit.gather_buffer)
            self.scratch(unit.name, "all_gather", max(unit.gather_input, unit.gather_buffer if self._on_cpu else 0))

    def _gather(self, unit: Unit) -> None:
        if unit.name in self.gathered:
            return
        self._start_gather(unit)
        self._prefetched.remove(unit)
        self._fetch(unit)
        self.gathered[unit.name] = unit.gathered
        self.allocate(TEMPORARY, -self._gather_buffer)
        self.allocate(GATHERED, unit.gathered)
        self.scratch(unit.name, "all_gather")
        # The forward frees a buffer only once the next one is in use. The backward frees it at once.
        self._gather_buffer = unit.gather_buffer if self.is_forward else 0
        self.allocate(TEMPORARY, self._gather_buffer - unit.gather_buffer)

    def _reshard(self, unit: Unit) -> None:
        self.allocate(GATHERED, -self.gathered.pop(unit.name, 0))

    def _finish_backward(self, unit: Unit) -> None:
        if self.is_last or not self.job.stays_gathered:
            self._reshard(unit)
        if not (new := self._new_gradients.pop(unit, None)):
            return
        if self.reduces:
            self._reduce(unit, new)
        elif unit.name in self.summed:  # A CPU widens each new gradient before it adds that to an fp32 sum.
            self.scratch(unit.name, "accumulate", 2 * max(new) if self._on_cpu else 0)
            self.allocate(GRADIENT, -sum(new))
        else:  # The first gradients become the sums, by a cast if the dtypes differ.
            self.summed[unit.name] = unit.summed_gradient
            self.allocate(GRADIENT, unit.summed_gradient - sum(new))
            self.scratch(unit.name, "accumulate", 0 if unit.sums_in_place else max(new))

    def _reduce(self, unit: Unit, new_gradients: list[int]) -> None:
        unsharded = sum(new_gradients)
        if unit.name in self.summed:
            self.allocate(GRADIENT, -unsharded)
            unsharded = self.summed.pop(unit.name)
        # One unit's input is kept until the next unit's is made.
        self.allocate(TEMPORARY, unit.reduce_input - self._reduce_input)
        self._reduce_input = unit.reduce_input
        self.scratch(unit.name, "reduce_scatter")
        self.allocate(GRADIENT, -unsharded)
        cast = 0 if unit.shard_gradient == unit.reduce_output else unit.shard_gradient
        copied = unit.reduce_input if self._on_cpu and unit.shards > 1 else 0
        self.scratch(unit.name, "reduce_scatter", unit.reduce_output + max(copied, cast))
        is_kept = unit.name not in self.reduced and "parameters" not in self.job.offload
        if is_kept:
            self.reduced[unit.name] = unit.shard_gradient
            self.allocate(GRADIENT, unit.shard_gradient)
        if unit.replicas > 1 and (cast or not is_kept):  # What replicas have summed is held to the backward's end.
            self._all_reduced += unit.reduce_output
            self.allocate(TEMPORARY, unit.reduce_output)

    def _release(self) -> None:
        self.allocate(TEMPORARY, -self._gather_buffer - self._reduce_input - self._all_reduced)
        self._gather_buffer = self._reduce_input = self._all_reduced = 0
