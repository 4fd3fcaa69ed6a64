"""The result of a trace: every allocation, and when it was made and freed.

Time is counted in ticks. The clock advances by one tick for each allocation, since only an allocation can set a peak.
"""

import enum
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

NEVER = sys.maxsize


class Category(enum.Enum):
    """What an allocation holds. The values are the keys of `peak.bytes` in the JSON."""

    PARAMETER = "parameters"
    OPTIMIZER = "optimizer_state"
    GRADIENT = "gradients"
    SAVED = "saved_activations"
    GATHERED = "gathered_parameters"
    TEMPORARY = "temporaries"
    OTHER = "buffers_and_inputs"

    __hash__ = object.__hash__  # An enum's own hash is Python code, and a search takes it millions of times.


class CallSite(NamedTuple):
    """An operator, and the qualified name of the module that called it."""

    module: str
    operator: str


@dataclass(slots=True, eq=False)
class Allocation:
    """One storage. It is alive at the ticks `start <= tick < end`."""

    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    made_by: CallSite
    start: int
    end: int = NEVER
    category: Category = Category.TEMPORARY
    saved_by: CallSite | None = None  # The first operator that saved it for the backward.
    constant: bool = False  # Whether it depends on no weight and no input, as a causal mask does.
    finished: int | None = None  # For a gradient, the tick at which autograd hands it to its parameter.

    def alive_at(self, tick: int) -> bool:
        return self.start <= tick < self.end


@dataclass
class LayerMemory:
    """The allocations that are both made and freed inside one recorded layer.

    Their ticks are the layer's own: its forward runs from 0, and its backward from `backward_start` to `length`.
    """

    layer: str
    allocations: list[Allocation]
    backward_start: int
    length: int


@dataclass
class ReplayedLayer:
    """One layer of the step, which allocates as the recorded layer did.

    `forward` and `backward` are the ticks of the step at which this layer's two passes begin.
    """

    recorded: LayerMemory
    layer: str
    forward: int
    backward: int | None = None

    def rename(self, site: CallSite) -> CallSite:
        """Turn a call site in the recorded layer into the same site in this layer."""
        inside = f"{site.module}.".startswith(f"{self.recorded.layer}.")
        return CallSite(self.layer + site.module[len(self.recorded.layer) :], site.operator) if inside else site

    def local_tick(self, tick: int) -> int | None:
        """Convert a tick of the step to a tick of the recorded layer. Returns None between the layer's two passes."""
        if tick < self.forward + self.recorded.backward_start:
            return tick - self.forward
        if self.backward is None or tick < self.backward:
            return None
        return tick - self.backward + self.recorded.backward_start

    def alive_at(self, tick: int) -> Iterator[Allocation]:
        """The layer's live allocations at a tick of the step. Between its passes, those are the saved tensors."""
        local = self.local_tick(tick)
        if local is not None and not 0 <= local < self.recorded.length:
            return
        for each in self.recorded.allocations:
            if each.category is Category.SAVED if local is None else each.alive_at(local):
                saved_by = each.saved_by and self.rename(each.saved_by)
                yield replace(each, made_by=self.rename(each.made_by), saved_by=saved_by)


@dataclass
class MemoryTrace:
    """The allocations that were traced one by one, and the layers that were replayed from a recording."""

    clock: int = 0
    allocations: list[Allocation] = field(default_factory=list)
    replayed: list[ReplayedLayer] = field(default_factory=list)
    _backdated: dict[Allocation, int] = field(default_factory=dict)

    def allocate(self, nbytes: int, shape: tuple[int, ...], dtype: torch.dtype, made_by: CallSite) -> Allocation:
        self.allocations.append(allocation := Allocation(nbytes, shape, dtype, made_by, self.advance(1)))
        return allocation

    def free(self, allocation: Allocation) -> None:
        allocation.end = min(allocation.end, self._backdated.pop(allocation, self.clock))

    def advance(self, ticks: int) -> int:
        """Advance the clock, and return its earlier value."""
        self._backdated.clear()
        self.clock += ticks
        return self.clock - ticks

    def backdate_free(self, allocation: Allocation, tick: int) -> None:
        """If the allocation is freed before the clock next advances, record it as freed at the earlier `tick`.

        This serves where the trace holds a tensor longer than a real run would. If the tensor is not freed in time,
        something else refers to it, and the real run would have kept it too.
        """
        self._backdated[allocation] = max(tick, allocation.start)

    def alive_at(self, tick: int) -> Iterator[Allocation]:
        yield from (each for each in self.allocations if each.alive_at(tick))
        for layer in self.replayed:
            yield from layer.alive_at(tick)

    def call_site_at(self, tick: int) -> CallSite | None:
        """The operator that allocates at this tick."""
        for layer in self.replayed:
            local = layer.local_tick(tick)
            if local is not None and 0 <= local < layer.recorded.length:
                for each in layer.recorded.allocations:
                    if each.start == local:
                        return layer.rename(each.made_by)
        return next((each.made_by for each in reversed(self.allocations) if each.start == tick), None)

    def totals(self, rounded: Callable[[int], int]) -> list[int]:
        """The bytes alive at each tick, with each allocation's size passed through `rounded`."""
        changes = _changes(self.allocations, self.clock, rounded)
        by_recording: dict[int, list[int]] = {}
        for layer in self.replayed:
            recorded, split = layer.recorded, layer.recorded.backward_start
            if id(recorded) not in by_recording:
                by_recording[id(recorded)] = _changes(recorded.allocations, recorded.length, rounded)
            inner = by_recording[id(recorded)]
            # In the recording, the end of the forward and the start of the backward are one tick. In the step they are
            # far apart, and the temporaries that the forward freed last must not count in between.
            temporaries = (each for each in recorded.allocations if each.category is not Category.SAVED)
            last_freed = sum(rounded(each.nbytes) for each in temporaries if each.end == split)
            _add(changes, layer.forward, [*inner[:split], -last_freed])
            if layer.backward is not None:
                _add(changes, layer.backward, [inner[split] + last_freed, *inner[split + 1 :]])
        return list(itertools.accumulate(changes[:-1]))


def _changes(allocations: list[Allocation], length: int, rounded: Callable[[int], int]) -> list[int]:
    """The bytes allocated, less the bytes freed, at each tick."""
    changes = [0] * (length + 1)
    for each in allocations:
        size = rounded(each.nbytes)
        changes[each.start] += size
        changes[min(each.end, length)] -= size
    return changes


def _add(changes: list[int], start: int, more: list[int]) -> None:
    stop = start + len(more)
    changes[start:stop] = map(int.__add__, changes[start:stop], more)
