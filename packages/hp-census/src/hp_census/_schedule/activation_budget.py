"""What each layer keeps under --activation-budget. hp-modules decides, from the sizes in a trace that keeps nothing."""

import dataclasses
from collections.abc import Iterable, Sequence

from hp_census._inputs.job import Job, KeptLayer
from hp_census._schedule.compose import compose
from hp_census._schedule.profile import Profile, Span
from hp_census._schedule.rank_memory import RankMemory
from hp_census._setup import hp_packages

_ROUNDING = 0.001  # hp-modules counts tensors' own bytes, which the allocator rounds up by less than this share.


def budgets_of(job: Job, profile: Profile) -> tuple[list[int], list[RankMemory]]:
    """The bytes of each of the pipeline's ranks, and the rank's memory. `profile` keeps nothing."""
    ranks = [rank.describe() for rank in compose(profile, job)]
    if isinstance(job.activation_budget, int):
        return [job.activation_budget] * len(ranks), ranks
    return [int(max(spare_of(job, rank), 0) * (1 - _ROUNDING)) for rank in ranks], ranks


def spare_of(job: Job, rank: RankMemory) -> int:
    """How far the passes' peak may rise while the verdict is Fits. Nothing is kept during the update."""
    passes = max(max(rank.timeline[phase], default=0) for phase in ("forward", "backward"))
    return job.device.safe_peak(job.capacity or 0) - passes - rank.imbalance_bytes


def decide(job: Job, sizes: Sequence[tuple[int, int]], budgets: Sequence[int], ranks: Sequence[RankMemory]) -> Job:
    """The job with each layer's decision. `sizes` has the bytes of each layer's attention, and of the rest of it."""
    kept = [KeptLayer()] * len(sizes)
    for budget, rank in zip(budgets, ranks, strict=True):
        numbers = [number for layers in rank.layers for number in layers if number < len(sizes)]
        own, alive = [sizes[number] for number in numbers], rank.micro_batches_alive
        shares = hp_packages.share_budget(own, int(budget / max(alive, 1)))
        # In a pipeline, the micro-batches' shares are not equal, and together they can use what equal ones leave over.
        left = min(budget, alive * sum(map(sum, own))) - alive * sum(nbytes for _, nbytes, _ in shares)
        for number, (keeps, nbytes, passing) in zip(numbers, shares, strict=True):
            kept[number] = KeptLayer(keeps, nbytes, *((int(left), int(left)) if alive > 1 else (passing, 0)))
    return dataclasses.replace(job, kept=tuple(kept))


def narrowed(job: Job, ranks: Sequence[RankMemory], budgets: Sequence[int], spares: Iterable[int]) -> list[int]:
    """Smaller budgets for the ranks that have less than nothing to spare with the job's decision."""
    found = []
    for rank, budget, spare in zip(ranks, budgets, spares, strict=True):
        used = rank.micro_batches_alive * sum(job.kept[number].bytes for layers in rank.layers for number in layers)
        found.append(budget if spare >= 0 else max(int(used) + spare, 0))
    return found


def add_passing(profile: Profile, job: Job) -> None:
    """Count what is held while a layer runs and given up later, which a trace of the final decision lacks."""
    for segment in profile.segments if job.kept else ():
        if segment.number is not None:
            layer = job.kept[segment.number]
            segment.forward = [_raised(span, layer.passing_forward) for span in segment.forward]
            segment.backward = [_raised(span, layer.passing_backward) for span in segment.backward]


def _raised(span: Span, nbytes: int) -> Span:
    return span._replace(levels=[level + nbytes for level in span.levels], peak=span.peak + nbytes) if nbytes else span
