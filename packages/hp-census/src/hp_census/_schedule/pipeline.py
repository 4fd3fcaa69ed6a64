"""Deals a profile's segments out to the pipeline's ranks, and gives the order in which a rank runs its passes."""

from typing import NamedTuple

from hp_census._inputs.layout import Layout
from hp_census._schedule.profile import Profile, Segment


class Stage(NamedTuple):
    layers: range
    segments: list[Segment]
    is_first: bool
    is_last: bool
    output_bytes: int  # The size of the hidden states that it sends on, which is 0 for the last stage.

    @property
    def input_bytes(self) -> int:
        return 0 if self.is_first else self.segments[0].input_bytes


class Pass(NamedTuple):
    """The forward or the backward of one micro-batch through one of a rank's stages."""

    phase: str
    chunk: int


def stages_by_rank(profile: Profile, layout: Layout) -> list[list[Stage]]:
    """Without a pipeline, there is one rank with one stage."""
    layers = layout.stage_layers(profile.depth)
    stage_of = {number: index for index, numbers in enumerate(layers) for number in numbers}
    groups: list[list[Segment]] = [[] for _ in layers]
    index = 0
    for segment in profile.segments:
        index = index if segment.number is None else stage_of[segment.number]
        groups[index].append(segment)
    sent = [*(group[0].input_bytes for group in groups[1:]), 0]
    stages = [Stage(layers[i], group, i == 0, i == len(groups) - 1, sent[i]) for i, group in enumerate(groups)]
    return [stages[rank :: layout.pp] for rank in range(layout.pp)]


def order_of_passes(layout: Layout, rank: int, micro_batches: int) -> list[Pass]:
    """As torch's schedules: some forwards to warm up, then a forward and a backward in turn, then the rest."""
    chunks, later_ranks = layout.chunks, layout.pp - 1 - rank
    total, per_round = micro_batches * chunks, micro_batches // max(1, micro_batches // layout.pp)
    if layout.pp == 1:
        warm_up = 0
    elif layout.pp_schedule == "interleaved":
        warm_up = min((chunks - 1) * per_round + 2 * later_ranks, total)
    else:
        warm_up = total if layout.pp_schedule == "gpipe" else min(later_ranks, total)
    forwards = [Pass("forward", step // per_round % chunks) for step in range(total)]
    backwards = [Pass("backward", chunks - 1 - each.chunk) for each in forwards]
    in_turn = [each for pair in zip(forwards[warm_up:], backwards, strict=False) for each in pair]
    return [*forwards[:warm_up], *in_turn, *backwards[total - warm_up :]]


def enough_micro_batches(layout: Layout, rank: int, micro_batches: int) -> int:
    """The fewest micro-batches that reach the same peak as these. A longer step only repeats its steady state."""
    if layout.pp == 1:
        return min(micro_batches, 3)
    if layout.pp_schedule == "gpipe":
        return micro_batches
    if layout.pp_schedule == "1f1b":
        return min(micro_batches, layout.pp - rank + 2)
    return micro_batches if micro_batches % layout.pp else min(micro_batches, 4 * layout.pp)
