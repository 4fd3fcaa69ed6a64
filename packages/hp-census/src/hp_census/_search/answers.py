"""The questions that are answered by searching layouts: --search, --fit devices, and how to make a job fit."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.job import Job
from hp_census._inputs.layout import MOST_RANKS
from hp_census._report import Report
from hp_census._search.activation_budget import with_budget, without_budget
from hp_census._search.changes import describe_layout
from hp_census._search.layouts import Budget, PricedLayout, Search
from hp_census._search.offers import Offers
from hp_census._search.profiles import Pricer, SharingPricer
from hp_census._search.space import DEGREES, SEARCHED, SYNCING, Space
from hp_census._setup.axes import AXES
from hp_census._write.sharding import Sharding

_LISTED, _SLOWEST_LISTED = 5, 2  # How many layouts are listed, and at most how many times slower than the best.
_REDUCING_MEMORY = {"recompute", "recompute_layers", "batch_size", "fsdp", "expert_fsdp", "pp_split", *SYNCING}
_BRIEF = Budget(traces=4, layouts=8)
_BRIEFEST = Budget(traces=2, layouts=4)  # A job that needs more devices is told how many, and then has --search.
_ONE_NODE = 8


class _Found(NamedTuple):
    search: Search
    layout: PricedLayout


class Answer(NamedTuple):
    job: Job  # The one that the report describes.
    report: Report
    remedy: PricedLayout | None = None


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


class _Ways:
    """A search for each way in which the job's trainer can run it. A job with no trainer has one way."""

    def __init__(self, pricer: SharingPricer, offers: Offers, free: Collection[str], only_reduces_memory: bool) -> None:
        self.pricer, self.offers, self.free, self._only_reduces = pricer, offers, free, only_reduces_memory
        self._searches: dict[Hashable, Search] = {}

    @property
    def searches(self) -> list[Search]:
        return list(self._searches.values())

    def of(self, job: Job) -> Search:
        """A way keeps its search, and so its traces, from one number of ranks to the next."""
        as_read = self.offers.as_read if job.trainer is not None and job.trainer.is_data_parallel else None
        space = Space(job, self.free, self.pricer.outline(job), only_reduces_memory=self._only_reduces, as_read=as_read)
        key = Sharding.of(job, {}), job.plan, job.loss_chunk
        search = self._searches.setdefault(key, Search(self.pricer, space))
        search.space = space
        return search

    def each(self, jobs: Sequence[Job], find: Callable[[Search], list[PricedLayout]]) -> list[_Found]:
        """What `find` gives in all of these ways, the fastest first. Of equal ones, the earlier way comes first."""
        found, errors = list[tuple[float, int, _Found]](), []
        # A way that shards comes first, since its trace may show that DDP needs none.
        for index, job in sorted(enumerate(jobs), key=lambda each: not (each[1].zero or each[1].uses_fsdp)):
            if len(jobs) > 1 and not self.pricer.may_hold(job):
                continue
            search = self.of(job)
            try:
                found += [(layout.per_sequence, index, _Found(search, layout)) for layout in find(search)]
            except CensusError as error:
                errors.append(error)
            except KeyboardInterrupt:
                if not found or self._only_reduces:
                    raise
                search.interrupted = True
            if search.interrupted:
                break
        if errors and len(errors) == len(jobs):
            raise errors[0]
        standing = (each for *_, each in sorted(found, key=lambda each: each[:2]))
        return [each for each in standing if self.offers.stands(each.layout.job)]

    def fastest(self, jobs: Sequence[Job], size: int, budget: Budget) -> _Found | None:
        found = self.each(jobs, lambda search: list(filter(None, [_first_size(search, [size], budget)])))
        return next(iter(found), None)

    def on_more_ranks(self, job: Job, size: int, budget: Budget) -> _Found | None:
        """With the job's global batch or, if nothing fits, with the next that gives each rank a share."""
        share = job.batch_size * max(size // (job.tp * job.cp * job.pp), 1)
        for total in dict.fromkeys([job.global_batch, job.global_batch and -(-job.global_batch // share) * share]):
            ways = self.offers.ways(dataclasses.replace(job, global_batch=total), size, shards_most=True)
            if found := self.fastest(ways, size, budget):
                return found
        return None

    def with_budget(self, found: _Found) -> tuple[PricedLayout, Report | None]:
        layout, report = with_budget(
            self.pricer, found.search, self.offers.own, found.layout, is_launched=self.offers.is_named
        )
        return (layout, report) if layout is found.layout or self.offers.stands(layout.job) else (found.layout, None)


def _with_global_batch(job: Job, ranks: int) -> Job:
    return dataclasses.replace(job, global_batch=job.global_batch or ranks * job.batch_size * (job.accumulation or 1))


def search_layouts(pricer: SharingPricer, offers: Offers) -> Answer:
    """The best layout with its report, which lists the runners-up. If none fits, the one that needs the least."""
    own, depth = offers.own, offers.depth
    if own.capacity is None:
        raise CensusError("--search needs --memory, since this device's memory is not known")
    if "pp" in offers.given:
        own.stage_layers(depth)  # It names the cause if the model has too few layers.
    # Layouts can be compared only on the same work, so each gets the global batch that plain FSDP would have.
    job = _with_global_batch(without_budget(own), own.ranks)
    ways = _Ways(pricer, offers, _free(SEARCHED, offers.given), only_reduces_memory=False)
    listed, report = _fastest_layouts(ways, offers.ways(job, job.ranks))
    if not listed:
        listed, report = _fastest_layouts(ways, offers.ways(job, job.ranks, fused=True))
    tried, remedy = [layout for search in ways.searches for layout in search.tried.values()], None
    interrupted = any(search.interrupted for search in ways.searches)
    if listed:
        budgeted = sorted(map(ways.with_budget, listed), key=lambda each: each[0].seconds)
        layouts, best = [layout for layout, _ in budgeted], budgeted[0][0].job
        tried += [layout for layout, priced in budgeted if priced is not None]
        report = budgeted[0][1] or (report if best == listed[0].layout.job else None)
        report = report or pricer.price(best, "the fastest layout")
        layouts[0] = layouts[0]._replace(peak=report.peak_bytes)
    else:
        layouts, best = [], _smallest(ways, job)
        report = pricer.price(best, "the layout that needs the least")
        sizes = _sizes(job, ways.of(job).space.free, job.ranks)
        larger = (ways.on_more_ranks(_with_global_batch(without_budget(own), size), size, _BRIEF) for size in sizes)
        try:
            remedy = next((ways.with_budget(found)[0] for found in larger if found), None)
        except KeyboardInterrupt:
            interrupted = True
    interrupted |= any(search.interrupted for search in ways.searches)
    notes = ["the search was interrupted, so these are the best layouts so far"] if interrupted else []
    if own.global_batch is None and own.accumulation is None:
        notes.append(f"the search is for a global batch of {job.global_batch:,} (--global-batch sets it)")
    if own.trainer is None:
        notes.append("--trainer NAME searches only what that trainer can run, and --write FILE then writes the job")
    found = dataclasses.replace(
        report,
        search=[offers.describe(layout, names_trainers=not interrupted) for layout in layouts],
        tried=[offers.outline(layout) for layout in tried],
        notes=[*notes, *report.notes],
    )
    return Answer(best, found, remedy)


def _fastest_layouts(ways: _Ways, jobs: Sequence[Job]) -> tuple[list[_Found], Report | None]:
    """The layouts to list, and the report of the first if that has been made."""
    depth = ways.offers.depth
    # A shallow model is quick to trace and to compose, so more of its layouts are tried.
    budget = Budget(traces=max(8 if len(jobs) < 3 else 4, 300 // depth), layouts=max(16, 800 // depth))
    wanted = _LISTED if len(jobs) < 3 else 2
    found = ways.each(jobs, lambda search: search.run(search.space.job.ranks, wanted, budget))
    found = [each for each in found if each.layout.seconds <= _SLOWEST_LISTED * found[0].layout.seconds]
    confirmed: list[_Found] = []
    first = None
    for search in dict.fromkeys(each.search for each in found[: _LISTED + 3]):
        own = [each.layout for each in found[: _LISTED + 3] if each.search is search]
        layouts, report = search.confirm(own, _LISTED, with_report=not confirmed)
        first = first or (report and (layouts[0].job, report))
        confirmed += [_Found(search, layout) for layout in layouts]
    confirmed = sorted(confirmed, key=lambda each: each.layout.per_sequence)[:_LISTED]
    return confirmed, first[1] if first and first[0] == confirmed[0].layout.job else None


def _smallest(ways: _Ways, job: Job) -> Job:
    """Of a search in vain, the layout that needs about the least memory, in the way that shards most."""
    searches = [each for each in ways.searches if each.space.job.plan == job.plan]
    searches.sort(key=lambda each: -(each.space.job.zero or 2.5 * each.space.job.uses_fsdp))
    for search in searches:
        tried = sorted(search.tried.values(), key=lambda layout: layout.peak)
        if smallest := next(filter(None, [search.smallest, *(layout.job for layout in tried)]), None):
            if "recompute" in search.space.free:
                return dataclasses.replace(smallest, recompute="full", recompute_layers=None)
            return smallest
    raise LayoutError(
        f"--search: no layout of {job.ranks:,} ranks divides the model and --global-batch, {job.global_batch:,}"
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


def find_remedy(pricer: SharingPricer, offers: Offers, report: Report) -> PricedLayout | None:
    """The change that makes a job fit at the least cost: on its own ranks if any does, and else on the fewest more.

    On its own ranks, the job's own sharding comes first, then its trainer's others, and then hp-fuse. Among the changes
    of one kind, it is the fastest. TP and PP stay, and so does CP but for ms-swift's.
    """
    own, job = offers.own, without_budget(offers.own)
    assert own.capacity is not None
    if report.phase_peak_bytes.get("optimizer", 0) > own.device.safe_peak(own.capacity):
        has_kernels = own.trainer is None or own.trainer.name == "torchrun"
        may_fuse = own.optimizer == "adamw" and own.update_kernel != "fused" and has_kernels
        job = dataclasses.replace(job, optimizer_kernel="fused") if may_fuse else job
    free = _REDUCING_MEMORY - ({"recompute"} if (own.recompute, own.recompute_layers) == ("full", None) else set())
    free |= {"cp"} if own.trainer is not None and own.trainer.is_data_parallel else set()
    same_work = dataclasses.replace(job, global_batch=own.micro_batches * own.batch_size * own.dp)
    ways = _Ways(pricer, offers, free, only_reduces_memory=True)

    def candidates() -> Iterator[_Found | None]:
        first, *others = offers.ways(same_work, own.ranks)
        for jobs in ([first], others, offers.ways(same_work, own.ranks, fused=True)):
            with contextlib.suppress(CensusError):  # One way may have no modelled time, as with offload.
                yield ways.fastest(jobs, own.ranks, _BRIEF if len(jobs) == 1 else _BRIEFEST)
        ways.free = free | {"ep"}
        for doublings in range(1, (MOST_RANKS // own.ranks).bit_length()):
            yield ways.on_more_ranks(job, own.ranks << doublings, _BRIEFEST)

    try:
        if (found := next(filter(None, candidates()), None)) is None:
            return None
        if job.optimizer_kernel != own.optimizer_kernel:  # With the other changes, the job's own may fit too.
            layout = found.search.with_changes(found.layout, optimizer_kernel=own.optimizer_kernel)
            found = found._replace(layout=layout or found.layout)
        return (
            ways.with_budget(found)[0] if found.layout.job.ranks == own.ranks or own.activation_budget else found.layout
        )
    except CensusError:  # The job's own report stands, whatever another layout fails with.
        return None
