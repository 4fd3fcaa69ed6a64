"""Puts a rank's memory through one pass on the modelled clock."""

import collections
import itertools
from collections.abc import Iterable, Sequence

from hp_census._cost.work import kernel_seconds
from hp_census._inputs.speeds import Speed
from hp_census._schedule.ledger import Moment
from hp_census._trace.costs import Cost

_POINTS = 200


def seconds_by_tick(speed: Speed, costs: Iterable[Cost]) -> dict[int, float]:
    """A launch runs after the last allocation before it, which is usually that of its result."""
    seconds: dict[int, float] = collections.defaultdict(float)
    for cost in costs:
        seconds[cost.tick - 1] += kernel_seconds(speed, cost)[0]
    return seconds


def levels_in_time(moments: Sequence[Moment], seconds: dict[int, float]) -> list[int]:
    """The most bytes alive in each of some equal stretches of a pass's time."""
    levels: list[int] = []
    durations: list[float] = []
    for total, span in moments:
        levels += [total + level for level in span.levels] if span else [total]
        durations += [seconds.get(span.start + tick, 0.0) for tick in range(len(span.levels))] if span else [0.0]
    if not (whole := sum(durations)):
        return [max(levels)]
    edges = [min(int(_POINTS * end / whole), _POINTS - 1) for end in itertools.accumulate(durations, initial=0.0)]
    points = [0] * _POINTS
    for level, (first, last) in zip(levels, itertools.pairwise(edges), strict=True):
        for index in range(first, last + 1):
            points[index] = max(points[index], level)
    return points
