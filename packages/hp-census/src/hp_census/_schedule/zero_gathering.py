"""Which weights ZeRO-3 holds whole, as it fetches each module's, fetches ahead, and keeps those that it soon needs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hp_census._inputs.job import Job
from hp_census._schedule.profile import Segment
from hp_census._setup.weights import Weight


class Gathering(NamedTuple):
    """The bytes of whole weights during one segment's pass and at its end, and the bytes of each of its gathers."""

    most: int
    after: int
    on_demand: list[int]
    prefetched: list[int]


class _Call(NamedTuple):
    key: tuple[Segment, str]  # With the phase.
    weights: list[Weight]  # The module's own. A module that only holds others has none, but fetches ahead too.


def persistent_weights(weights: Sequence[Weight], job: Job, width: int) -> list[Weight]:
    """The small weights, which are always whole."""
    threshold = job.zero_config.param_persistence_threshold
    return [weight for weight in weights if weight.numel <= (10 * width if threshold is None else threshold)]


def gathered_by_segment(segments: Sequence[Segment], job: Job, width: int) -> dict[tuple[Segment, str], Gathering]:
    """By the segment and the phase. `width` is the model's, from which Transformers sets an "auto" size."""
    config, calls = job.zero_config, list(_calls(segments, job))
    ahead = int(0.9 * width**2) if config.prefetch_bucket_size is None else config.prefetch_bucket_size
    uses = [(number, weight) for number, call in enumerate(calls) for weight in call.weights]
    passed = list(itertools.accumulate((sum(weight.numel for weight in call.weights) for call in calls), initial=0))
    next_use, upcoming = {}, dict[str, int]()
    for number, weight in reversed(uses):
        next_use[number, weight.name], upcoming[weight.name] = upcoming.get(weight.name), number
    persistent = set(persistent_weights([weight for _, weight in uses], job, width))
    whole = {weight.name for weight in persistent}
    elements, nbytes = sum(each.numel for each in persistent), sum(each.numel * each.itemsize for each in persistent)

    def move(weight: Weight, direction: int) -> int:
        """Gather the weight, or with a direction of -1 release it. Returns the elements that this took."""
        nonlocal elements, nbytes
        if (weight.name in whole) == (direction > 0):
            return 0
        whole.symmetric_difference_update([weight.name])
        elements, nbytes = elements + direction * weight.numel, nbytes + direction * weight.numel * weight.itemsize
        return weight.numel

    found: dict[tuple[Segment, str], Gathering] = {}
    queued = 0  # The first use that nothing has been fetched for.
    for number, call in enumerate(calls):
        while queued < len(uses) and uses[queued][0] <= number:
            queued += 1
        so_far, before = found.get(call.key, Gathering(0, 0, [], [])), nbytes
        for weight in call.weights:
            move(weight, 1)
        if nbytes > before:
            so_far.on_demand.append(nbytes - before)
        before = nbytes
        budget = min(config.max_live_parameters - elements, ahead)
        while queued < len(uses) and budget > 0:
            budget -= move(uses[queued][1], 1)
            queued += 1
        if nbytes > before:
            so_far.prefetched.append(nbytes - before)
        most = max(nbytes, so_far.most)
        for weight in call.weights:
            later = next_use[number, weight.name]
            is_soon = later is not None and passed[later] - passed[number + 1] < config.max_reuse_distance
            is_fetched = later is not None and later <= uses[queued - 1][0]
            if weight not in persistent and not is_soon and not is_fetched:
                move(weight, -1)
        found[call.key] = so_far._replace(most=most, after=nbytes)
    return found


def _calls(segments: Sequence[Segment], job: Job) -> Iterator[_Call]:
    """The modules of one micro-batch, in the order in which they run."""
    weights = [weight for segment in segments for weight in segment.weights]
    modules = {segment: _modules([w for w in segment.weights if not w.is_embedding]) for segment in segments}
    # The embedding runs just before the decoder's first layer. A head that is tied to it runs last.
    first = next((index for index, segment in enumerate(segments) if segment.number is not None), 1)
    modules[segments[max(first - 1, 0)]] += [[weight] for weight in weights if weight.is_embedding]
    modules[segments[-1]] += [[weight] for weight in weights if weight.is_embedding and weight.is_head]
    for segment in segments:
        yield from (_Call((segment, "forward"), own) for own in modules[segment])
    for segment in (segment for segment in reversed(segments) if segment.backward):
        again = modules[segment] if segment.layer and job.recomputes(segment.number) else []
        yield from (_Call((segment, "backward"), own) for own in (*again, *reversed(modules[segment])))


def _modules(weights: list[Weight]) -> list[list[Weight]]:
    """The weights of each module, with every parent before its children."""
    modules: dict[str, list[Weight]] = {}
    for weight in weights:
        *path, _ = weight.name.split(".")
        for depth in range((weight.layer or "").count(".") + 1, len(path)):
            modules.setdefault(".".join(path[:depth]), [])
        modules.setdefault(".".join(path), []).append(weight)
    return list(modules.values())
