"""Chooses what needs no trace of its own: where a pipeline is cut, and which layers each stage recomputes."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

from hp_census._cost.step import StepTimer
from hp_census._inputs.job import Job
from hp_census._schedule.compose import RankStep, compose
from hp_census._schedule.pipeline import stages_by_rank
from hp_census._schedule.profile import Profile, Segment

_FEW_SPLITS = 10


def splice(plain: Profile, recomputing: Profile, layers: Collection[int]) -> Profile:
    """The profile in which only these layers are recomputed. A segment holds wherever it runs, so it can be swapped."""
    pairs = zip(plain.segments, recomputing.segments, strict=True)

    def is_recomputed(segment: Segment) -> bool:  # An encoder's layers are recomputed whenever any layer is.
        return segment.layer is not None and (segment.number is None or segment.number in layers)

    return dataclasses.replace(plain, segments=[other if is_recomputed(own) else own for own, other in pairs])


def peak_of(profile: Profile, job: Job, rank: int) -> int:
    """What must be within the limit: the peak with the margin for uneven routing."""
    if profile.placement is not None:  # The rank has several devices, of which the fullest counts.
        return max(device.peak for device in compose(profile, job))
    return RankStep(profile, job, rank, stages_by_rank(profile, job)[rank]).unbalanced_peak


def fewest_layers(
    plain: Profile, recomputing: Profile, job: Job, rank: int, plain_peak: int, limit: int
) -> tuple[list[int], int]:
    """The fewest of a rank's layers to recompute, and its peak then. All of them, if even that is over the limit.

    The first layers are chosen, because their tensors would stay the longest.
    """
    layers = [number for numbers in job.stage_layers(plain.depth)[rank :: job.pp] for number in numbers]
    peaks = {0: plain_peak}

    def fits(count: int) -> bool:
        if count not in peaks:
            peaks[count] = peak_of(splice(plain, recomputing, layers[:count]), job, rank)
        return peaks[count] <= limit

    low, high = 0, len(layers)  # `low` is known not to fit, and `high` to fit.
    if fits(low):
        return [], peaks[low]
    if not fits(high):
        return layers, peaks[high]
    while high - low > 1:  # The peak falls almost linearly, so interpolation takes few steps.
        guess = low + math.ceil((high - low) * (peaks[low] - limit) / (peaks[low] - peaks[high]))
        guess = min(max(guess, low + 1), high - 1) if len(peaks) < 6 else (low + high) // 2
        low, high = (low, guess) if fits(guess) else (guess, high)
    return layers[:high], peaks[high]


def likely_splits(profile: Profile, job: Job, timer: StepTimer) -> list[tuple[int, ...]]:
    """The job's own cut, then the one that evens out the stages' time. A short pipeline gets all its cuts."""
    stages, depth = job.pp * job.chunks, profile.depth
    splits = [tuple(layers.start for layers in job.stage_layers(depth)[1:])]
    if math.comb(depth - 1, stages - 1) <= _FEW_SPLITS:
        return list(dict.fromkeys([*splits, *itertools.combinations(range(1, depth), stages - 1)]))
    seconds, number = [0.0] * depth, 0
    for segment in profile.segments:
        number = number if segment.number is None else segment.number
        seconds[number] += sum(timer.work_of(segment, phase).kernels.total for phase in segment.costs)
    return list(dict.fromkeys([*splits, _balanced(seconds, stages)]))


def _balanced(costs: Sequence[float], stages: int) -> tuple[int, ...]:
    """The cut whose costliest stage is least. The later stages, which hold fewer micro-batches, are filled first."""
    sums = list(itertools.accumulate(costs, initial=0.0))

    def cut(most: float) -> list[int]:
        starts = [len(costs)]
        for stage in reversed(range(stages)):
            starts.append(min(max(bisect.bisect_left(sums, sums[starts[-1]] - most), stage), starts[-1] - 1))
        return starts[::-1]

    low, high = max(costs), sums[-1]
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (low, middle) if cut(middle)[0] == 0 else (middle, high)
    return tuple(cut(high)[1:-1])


def fitting_split(profile: Profile, job: Job, limit: int) -> tuple[int, ...] | None:
    """A cut within the limit, found by moving layers from the fullest stage to the emptiest. None if there is none."""
    sizes = [len(layers) for layers in job.stage_layers(profile.depth)]
    peaks = [peak_of(profile, job, rank) for rank in range(job.pp)]
    while job.chunks == 1 and sum(peaks) <= limit * job.pp:
        most = max(peaks)
        fullest, emptiest = peaks.index(most), peaks.index(min(peaks))
        if most <= limit:
            return tuple(itertools.accumulate(sizes[:-1]))
        if sizes[fullest] == 1:
            break
        sizes[fullest] -= 1
        sizes[emptiest] += 1
        job = dataclasses.replace(job, pp_split=tuple(itertools.accumulate(sizes[:-1])))
        peaks = [peak_of(profile, job, rank) for rank in range(job.pp)]
        if peaks[emptiest] >= most or max(peaks) > most:
            break
    return None
