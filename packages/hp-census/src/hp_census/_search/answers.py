"""The questions that are answered by searching layouts: --search, --fit devices, and how to make a job fit."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.layout import MOST_RANKS
from hp_census._report import Report
from hp_census._search.activation_budget import with_budget, without_budget
from hp_census._search.changes import describe_layout
from hp_census._search.layouts import Budget, PricedLayout, Search
from hp_census._search.profiles import Pricer
from hp_census._search.space import DEGREES, SEARCHED, SYNCING, Space
from hp_census._setup.axes import AXES

_LISTED, _SLOWEST_LISTED = 5, 2  # How many layouts are listed, and at most how many times slower than the best.
_REDUCING_MEMORY = {"recompute", "recompute_layers", "batch_size", "fsdp", "expert_fsdp", "pp_split", *SYNCING}
_BRIEF = Budget(traces=4, layouts=8)
_BRIEFEST = Budget(traces=2, layouts=4)  # A job that needs more devices is told how many, and then has --search.
_ONE_NODE = 8


def _free(settings: Collection[str], given: Collection[str]) -> set[str]:
    """The settings that no flag fixes. Either flag of recomputation fixes both."""
    pair = {"recompute", "recompute_layers"}
    fixed = {*given, *(pair if pair & set(given) else ())}
    return set(settings) - fixed - ({"pp"} if "pp_split" in given else set())


def _sizes(job: Job, free: Collection[str], above: int, most: int = MOST_RANKS) -> list[int]:
    """Clusters come in powers of two, or three times those. Each size is a multiple of what the fixed degrees need."""
    degrees = {name: 1 for name in ("fsdp", "expert_fsdp", *(axis.name for axis in AXES)) if name in free}
    least = dataclasses.replace(job, world_size=None, **degrees).ranks  # type: ignore[arg-type]
    sizes = {math.lcm(least, factor << power) for factor in (1, 3) for power in range(15)}
    return sorted(size for size in sizes if above < size <= most)


def _first_size(search: Search, sizes: Iterable[int], budget: Budget = _BRIEF) -> PricedLayout | None:
    """The fastest layout on the first of these numbers of ranks on which one fits."""
    for size in sizes:
        layouts = search.confirm(search.run(size, 1, budget), 1, with_report=False)[0]
        if search.interrupted:  # Only the list of --search is of use when it is cut short.
            raise KeyboardInterrupt
        if layouts:
            return layouts[0]
    return None


def _on_more_ranks(search: Search, job: Job, size: int, budget: Budget = _BRIEF) -> PricedLayout | None:
    """The fastest layout with the job's global batch or, if none fits, with the next that gives each rank a share."""
    share = job.batch_size * max(size // (job.tp * job.cp * job.pp), 1)
    for global_batch in dict.fromkeys([job.global_batch, job.global_batch and -(-job.global_batch // share) * share]):
        search.space.job = dataclasses.replace(job, global_batch=global_batch)
        if found := _first_size(search, [size], budget):
            return found
    return None


def _with_global_batch(job: Job, ranks: int) -> Job:
    return dataclasses.replace(job, global_batch=job.global_batch or ranks * job.batch_size * (job.accumulation or 1))


def search_layouts(pricer: Pricer, own: Job, given: Collection[str]) -> tuple[Job, Report]:
    """The best layout with its report, which lists the runners-up. If none fits, the one that needs the least memory.

    `given` names the settings that flags fix.
    """
    if own.capacity is None:
        raise CensusError("--search needs --memory, since this device's memory is not known")
    outline = pricer.outline(own)
    if "pp" in given:
        own.stage_layers(max(outline.depth, 1))  # It names the cause if the model has too few layers.
    # Layouts can be compared only on the same work, so each gets the global batch that plain FSDP would have.
    job = _with_global_batch(without_budget(own), own.ranks)
    search, depth = Search(pricer, Space(job, _free(SEARCHED, given), outline)), max(outline.depth, 1)
    # A shallow model is quick to trace and to compose, so more of its layouts are tried.
    layouts = search.run(job.ranks, _LISTED, Budget(traces=max(8, 300 // depth), layouts=max(16, 800 // depth)))
    layouts = [layout for layout in layouts if layout.seconds <= _SLOWEST_LISTED * layouts[0].seconds]
    listed, report = search.confirm(layouts, _LISTED, with_report=True)
    tried, remedy = list(search.tried.values()), None
    if report is not None:
        fastest = listed[0].job
        offers = sorted((with_budget(pricer, search, own, each) for each in listed), key=lambda each: each[0].seconds)
        listed, best = [layout for layout, _ in offers], offers[0][0].job
        tried += [layout for layout, priced in offers if priced is not None]
        report = offers[0][1] or (report if best == fastest else pricer.price(best, "the fastest layout"))
    else:
        candidates = [search.smallest, *(layout.job for layout in sorted(tried, key=lambda layout: layout.peak))]
        if (smallest := next(filter(None, candidates), None)) is None:
            raise LayoutError(
                f"--search: no layout of {job.ranks:,} ranks divides the model and --global-batch, {job.global_batch:,}"
            )
        best = smallest
        if "recompute" in search.space.free:
            best = dataclasses.replace(best, recompute="full", recompute_layers=None)
        report = pricer.price(best, "the layout that needs the least")
        sizes = _sizes(job, search.space.free, job.ranks)
        larger = (_on_more_ranks(search, _with_global_batch(without_budget(own), size), size) for size in sizes)
        try:
            budgeted = (with_budget(pricer, search, own, found)[0] for found in larger if found)
            remedy = next((describe_layout(own, found, depth) for found in budgeted), None)
        except KeyboardInterrupt:
            search.interrupted = True
    notes = ["the search was interrupted, so these are the best layouts so far"] if search.interrupted else []
    if own.global_batch is None and own.accumulation is None:
        notes.append(f"the search is for a global batch of {job.global_batch:,} (--global-batch sets it)")
    return best, dataclasses.replace(
        report,
        search=[describe_layout(own, layout, depth) for layout in listed],
        tried=[describe_layout(own, layout, depth) for layout in tried],
        remedy=remedy,
        notes=[*notes, *report.notes],
    )


def fewer_devices(pricer: Pricer, own: Job, given: Collection[str], report: Report) -> tuple[Job, Report] | None:
    """A layout with other degrees that needs fewer devices than `report`, which raised FSDP alone, or else None."""
    assert report.fit is not None
    most = (report.fit["value"] or MOST_RANKS + 1) - 1
    if most < _ONE_NODE:  # No other degree is worth its traffic to save a part of one node.
        return None
    free, outline = _free(DEGREES, {*given} - {"fsdp"}), pricer.outline(own)
    search = Search(pricer, Space(without_budget(own), free, outline), fills_memory=own.memory is not None)
    if not search.space.free:
        return None
    try:
        layout = _first_size(search, _sizes(own, search.space.free, 1, most))
    except CensusError:  # The model can be priced as it is, but not timed or split.
        return None
    if layout is None:
        return None
    if own.activation_budget is not None:
        layout = with_budget(pricer, search, own, layout)[0]
    described = describe_layout(own, layout, max(outline.depth, 1))
    fit = {**report.fit, "value": layout.job.ranks, "flags": described["flags"], "keys": described["keys"]}
    return layout.job, dataclasses.replace(pricer.price(layout.job, "the layout that was found"), fit=fit)


def find_remedy(pricer: Pricer, own: Job, report: Report) -> dict[str, Any] | None:
    """The change that makes a job fit at the least cost: on its own ranks if any does, and else on the fewest more.

    Among those, it is the fastest. TP, CP and PP stay, which --search would vary too.
    """
    assert own.capacity is not None
    outline, job = pricer.outline(own), without_budget(own)
    if report.phase_peak_bytes.get("optimizer", 0) > own.device.safe_peak(own.capacity):
        may_fuse = own.optimizer == "adamw" and own.update_kernel != "fused" and own.trainer is None
        job = dataclasses.replace(job, optimizer_kernel="fused") if may_fuse else job
    free = _REDUCING_MEMORY - ({"recompute"} if (own.recompute, own.recompute_layers) == ("full", None) else set())
    same_work = dataclasses.replace(job, global_batch=own.micro_batches * own.batch_size * own.dp)
    search = Search(pricer, Space(same_work, free, outline, only_reduces_memory=True))
    try:
        if (found := _first_size(search, [own.ranks])) is None:
            search.space = Space(job, free | {"ep"}, outline, only_reduces_memory=True)
            doublings = range(1, (MOST_RANKS // own.ranks).bit_length())
            larger = (_on_more_ranks(search, job, own.ranks << each, _BRIEFEST) for each in doublings)
            found = next(filter(None, larger), None)
        # With the other changes, the job's own optimizer may fit too.
        if found is not None and job.optimizer_kernel != own.optimizer_kernel:
            found = search.with_changes(found, optimizer_kernel=own.optimizer_kernel) or found
        if found is not None and (found.job.ranks == own.ranks or own.activation_budget):
            found = with_budget(pricer, search, own, found)[0]
    except CensusError:  # The job's own report stands, whatever another layout fails with.
        return None
    return None if found is None else describe_layout(own, found, max(outline.depth, 1))
