"""Cuts the trace of one micro-batch into segments, which a schedule can repeat and deal out to pipeline stages."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hp_census._schedule.imbalance import most_routed_in_a_layer, routed
from hp_census._setup.axes.expert import Routing
from hp_census._setup.device_map import Placement
from hp_census._setup.weights import Weight
from hp_census._trace.costs import Cost
from hp_census._trace.memory import Allocation, Category
from hp_census._trace.step import StepTrace

_SMALLEST_SWAPPED = 1 << 20  # HyperParallel's attention swap leaves smaller tensors on the device.


class Span(NamedTuple):
    """Consecutive ticks of the trace, with the activations' bytes at each.

    The bytes are counted from those alive when the segment's forward began, so they hold wherever the segment runs.
    """

    start: int
    levels: Sequence[int]
    peak: int
    after: int  # The level that it leaves behind.
    finished: tuple[Weight, ...] = ()  # The weights whose gradients are complete at the end, and leave `levels`.
    is_loss: bool = False  # Whether it lies between the output head's forward and its backward.


@dataclass(eq=False)
class Segment:
    """One layer's part of the step, or the part before the first layer or after the last."""

    layer: str | None
    number: int | None  # The layer's index, if it is one of the decoder's.
    forward: list[Span]
    backward: list[Span]
    growth: int  # How many more bytes are alive after its forward than before.
    waiting: int  # The level at which its backward starts.
    input_bytes: int  # The size of the hidden states that it is given.
    saves_input: bool
    weights: list[Weight] = field(default_factory=list)
    saved: list[Allocation] = field(default_factory=list)
    costs: dict[str, list[Cost]] = field(default_factory=dict)  # The launches of its "forward" and its "backward".
    routed_saved: int = 0  # The bytes of `saved` that grow with the rows that its experts are sent.

    def offloaded(self, offload: Sequence[str]) -> int:
        """The saved bytes that wait on the host between the passes. Only what passes a saved-tensor hook can move."""
        if self.layer is None or not {"activations", "attention"} & set(offload):
            return 0
        movable = [each for each in self.saved if each.category is Category.SAVED and not each.constant]
        return sum(
            each.nbytes
            for each in movable
            if each.saved_by is not None
            if "activations" in offload or (".self_attn" in each.saved_by.module and each.nbytes >= _SMALLEST_SWAPPED)
        )


@dataclass
class Profile:
    """One micro-batch of the whole model on one rank, without FSDP and without the optimizer."""

    step: StepTrace
    segments: list[Segment]
    idle: list[Weight]  # The weights of layers that were not called, such as a vision encoder's.
    updated: frozenset[str]  # The names of the weights that get a gradient.
    resident: int  # The bytes of buffers, inputs and caches.
    unpriced: frozenset[str] = frozenset()  # What the set-up could not apply.
    routed_peak: int = 0  # The most such bytes in one layer, saved or not.
    routing: Routing | None = None
    placement: Placement | None = None
    teacher: Sequence[Weight] = ()
    generation_bytes: int = 0  # The peak of the model's own generation, less its weights.
    scoring_bytes: int = 0  # The same for the passes that score a batch before its first update.
    model_flops: float = 0  # Of the micro-batch in the whole model, with nothing repeated. MFU counts these.

    @property
    def depth(self) -> int:
        return 1 + max((segment.number for segment in self.segments if segment.number is not None), default=0)


def make_profile(
    step: StepTrace,
    weights: list[Weight],
    decoder: Sequence[str],
    rounded: Callable[[int], int],
    costs: Sequence[Cost] = (),
) -> Profile:
    """`decoder` names the decoder's layers, and `rounded` gives the bytes that the allocator takes for a request."""
    levels, finishing = _activation_levels(step, weights, rounded)
    loss_ticks = step.cuts.loss_ticks if len(step.cuts.loss_ticks) == 2 else [0, 0]  # The head may not run just once.
    ends = sorted({*finishing, *loss_ticks})
    cuts, numbers = step.cuts.all, {name: number for number, name in enumerate(decoder)}
    starts = [step.forward_start, *(cut.forward for cut in cuts[1:]), step.backward_start]
    # The backward passes through the segments in reverse, and skips those that need no gradient.
    entries = sorted((cut.backward, index) for index, cut in enumerate(cuts) if cut.backward is not None)
    edges = [step.backward_start, *(tick for tick, _ in entries[1:]), step.optimizer_start]
    backward_ticks = {index: ticks for (_, index), ticks in zip(entries, itertools.pairwise(edges), strict=True)}

    def span(start: int, stop: int, base: int) -> Span:
        relative = [level - base for level in levels[start : max(stop, start + 1)]]
        finished = tuple(finishing.get(stop, ())) if start >= step.backward_start else ()
        # The tick `stop` may allocate. What is left before it is no more than the level at either side.
        after, is_loss = min(relative[-1], levels[stop] - base), loss_ticks[0] <= start < loss_ticks[1]
        return Span(start, relative, max(relative), after, finished, is_loss)

    def spans(start: int, stop: int, base: int) -> list[Span]:
        inner = ends[bisect.bisect_right(ends, start) : bisect.bisect_left(ends, stop)]
        return [span(*ticks, base) for ticks in itertools.pairwise([start, *inner, stop])]

    def launched(start: int, stop: int) -> list[Cost]:
        first, last = (bisect.bisect_right(costs, tick, key=lambda cost: cost.tick) for tick in (start, stop))
        return list(costs[first:last])

    segments = []
    for index, (cut, (start, stop)) in enumerate(zip(cuts, itertools.pairwise(starts), strict=True)):
        base = levels[start]
        backward = spans(*backward_ticks[index], base) if index in backward_ticks else []
        growth = levels[stop] - base
        waiting = backward[0].levels[0] if backward else growth
        nbytes, is_saved = (cut.input.nbytes, cut.input.category is Category.SAVED) if cut.input else (0, False)
        number = numbers.get(cut.layer or "")
        segments.append(
            Segment(cut.layer, number, spans(start, stop, base), backward, growth, waiting, nbytes, is_saved)
        )
        segments[-1].costs = {
            "forward": launched(start, stop),
            "backward": launched(*backward_ticks.get(index, (0, 0))),
        }
    idle = _deal_out(segments, weights, step)
    resident = sum(rounded(each.nbytes) for each in step.memory.alive_at(step.forward_start) if _is_resident(each))
    for segment in segments:
        segment.routed_saved = sum(each.nbytes for each in routed(segment.saved, segment.weights))
    routed_peak = most_routed_in_a_layer(step.memory, weights)
    return Profile(step, segments, idle, frozenset(step.gradients), resident, routed_peak=routed_peak)


def _is_resident(allocation: Allocation) -> bool:
    return allocation.category is Category.OTHER


def _activation_levels(
    step: StepTrace, weights: list[Weight], rounded: Callable[[int], int]
) -> tuple[list[int], dict[int, list[Weight]]]:
    """The bytes alive at each tick, less each gradient once it is complete. Also the weights by that tick."""
    totals = step.memory.totals(rounded)
    changes = [0] * (len(totals) + 1)
    finishing: dict[int, list[Weight]] = {}
    for gradient in set(step.gradients.values()):
        changes[step.finish_of(gradient)] -= rounded(gradient.nbytes)
    for weight in weights:
        if weight.name in step.gradients:
            finishing.setdefault(step.finish_of(step.gradients[weight.name]), []).append(weight)
    return list(map(int.__add__, totals, itertools.accumulate(changes))), finishing


def _deal_out(segments: list[Segment], weights: list[Weight], step: StepTrace) -> list[Weight]:
    """Give each segment its weights and its saved tensors. Returns the weights of the layers that were not called."""
    by_layer = {segment.layer: segment for segment in reversed(segments) if segment.layer is not None}
    idle, outside_layers = [], segments[0]
    for weight in weights:
        if weight.layer in by_layer:
            by_layer[weight.layer].weights.append(weight)
            outside_layers = segments[-1]
        elif weight.layer is not None:
            idle.append(weight)
        else:  # A model lists its embedding before its layers, and its final norm and its head after them.
            outside_layers.weights.append(weight)
    for each in step.saved:
        prefixes = itertools.accumulate((each.saved_by or each.made_by).module.split("."), "{}.{}".format)
        owner = next((by_layer[prefix] for prefix in prefixes if prefix in by_layer), None)
        (owner or segments[-1 if each.start >= segments[-1].forward[0].start else 0]).saved.append(each)
    return idle
