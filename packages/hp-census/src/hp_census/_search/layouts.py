"""Finds the fastest layouts that fit, with few traces.

Estimates put the layouts in order. The most promising are traced and composed, and each new trace corrects the
estimates. Those that are to be listed are then confirmed.
"""

import collections
import contextlib
import dataclasses
import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from hp_census._cost.step import StepTimer
from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.job import Job
from hp_census._report import Report
from hp_census._report.cost import rates
from hp_census._schedule.compose import compose, needs_composing
from hp_census._schedule.profile import Profile
from hp_census._search import stages
from hp_census._search.estimate import Estimator, ProfileSummary
from hp_census._search.profiles import Pricer, Profiles
from hp_census._search.space import Space
from hp_census._setup.axes import AXES

# A layout is passed over only if its estimate is this much slower than those found, or this much over the memory.
_TIME_MARGIN, _MEMORY_MARGIN = 1.25, 1.05
_FAR = 0.01  # Estimates are hopeful, so one counts as this much slower for each unit of its distance from a trace.
_SPLICE_MARGIN = 0.001  # A spliced profile's peak is off by far less than this share.
_SHARDINGS_TRIED = 3  # Of one mesh of a deep model, so that the budget reaches other meshes.
_SHALLOW = 12  # With at most this many layers, composing is cheap enough to try more variants of each layout.


class PricedLayout(NamedTuple):
    """A layout that has been composed and timed."""

    job: Job
    peak: int
    rates: dict[str, float]
    fits: bool

    @property
    def seconds(self) -> float:
        return self.rates["step_seconds"]

    @property
    def per_sequence(self) -> float:
        """The seconds by which layouts are ranked. Without a global batch, their steps differ in size."""
        return self.seconds / _sequences(self.job)


class Budget(NamedTuple):
    """Limits on a search's effort. They count work and not seconds, so a search gives the same answer everywhere."""

    traces: int
    layouts: int


class Search:
    def __init__(self, pricer: Pricer, space: Space, *, fills_memory: bool = False) -> None:
        """With `fills_memory`, a layout need not leave room for the allocator's reserve."""
        self.space, self._pricer, self._fills_memory = space, pricer, fills_memory
        self._recomputes, self._is_shallow = "recompute" in space.free, space.outline.depth <= _SHALLOW
        self._timer, self._profiles = StepTimer(space.job.speeds), Profiles(pricer, space.outline.is_tied)
        self._estimator = Estimator(space.outline.experts, self._recomputes)
        self._summarized: set[Hashable] = set()
        self._evaluated: set[Job] = set()
        self._best: dict[Hashable, PricedLayout] = {}  # The fastest that fits, for each mesh.
        self.tried: dict[Job, PricedLayout] = {}
        self.smallest: Job | None = None  # Of the last run's layouts, the one that is estimated to need least memory.
        self.interrupted = False

    def run(self, world_size: int, wanted: int, budget: Budget) -> list[PricedLayout]:
        """The fastest layouts that fit, with one for each mesh. After Ctrl-C, those found so far."""
        meshes = list(self.space.meshes(world_size))
        if self._recomputes:
            meshes = [dataclasses.replace(mesh, recompute="none", recompute_layers=None) for mesh in meshes]
        self._best, self.smallest, self._profiles.traces_left = {}, None, budget.traces
        if not meshes:
            return []
        try:
            self._start(meshes)
            for job in itertools.islice(self._by_time(meshes, wanted), budget.layouts):
                self._evaluate(job)
            # If the fast layouts have used the budget up in vain, the roomiest ones may still fit.
            self._profiles.traces_left = budget.traces // 2
            for job in itertools.islice(self._by_memory(meshes), budget.layouts // 4):
                self._evaluate(job)
        except KeyboardInterrupt:
            if not self._best:
                raise
            self.interrupted = True
        return sorted(self._best.values(), key=lambda layout: layout.per_sequence)

    def confirm(
        self, layouts: list[PricedLayout], wanted: int, *, with_report: bool
    ) -> tuple[list[PricedLayout], Report | None]:
        """The first layouts that still fit when they are priced as a census would, and the report of the very first.

        A job that a census composes has been priced so already, but for the splice, which matters in a toy model only.
        """
        confirmed: list[PricedLayout] = []
        first, waiting = None, layouts[: wanted + 3]
        while waiting and len(confirmed) < wanted:
            layout = waiting.pop(0)
            job = layout.job
            is_priced = needs_composing(job) and (self._profiles.has(job) or not self._is_shallow)
            if (is_priced or self.interrupted) and (confirmed or not with_report):
                confirmed.append(layout)
                continue
            try:
                report = self._pricer.price(
                    job, f"checking layout {len(confirmed) + 1}", timed=with_report and not confirmed
                )
            except KeyboardInterrupt:
                if not confirmed:
                    raise
                self.interrupted = True
                break
            self.tried[job] = checked = layout._replace(
                peak=report.peak_bytes, fits=report.peak_bytes + report.imbalance_bytes <= self.limit(job)
            )
            if checked.fits:
                confirmed.append(checked)
                first = first or report
            elif job.recompute_layers and self._recomputes:  # It is over by a hair, so one more layer will do.
                plain = dataclasses.replace(job, recompute="none", recompute_layers=None)
                again = self._recomputing(plain, self.limit(job) - 2 * (checked.peak - layout.peak))
                if again.fits and again.job != job:
                    waiting = sorted([*waiting, again], key=lambda each: each.per_sequence)
        return confirmed, first

    def with_changes(self, layout: PricedLayout, **changes: Any) -> PricedLayout | None:
        """The layout with other settings that need no new profile, if it fits with them too."""
        job = dataclasses.replace(_with_mode(layout.job, "none") if self._recomputes else layout.job, **changes)
        changed = self._recomputing(job, self.limit(job))
        return next(iter(self.confirm([changed], 1, with_report=False)[0]), None) if changed.fits else None

    def limit(self, job: Job) -> int:
        assert job.capacity is not None
        if not self._fills_memory:
            return job.device.safe_peak(job.capacity)
        return job.capacity if job.device.type == "cpu" else job.capacity - 1  # No caching allocator fills a device.

    def _start(self, meshes: list[Job]) -> None:
        """The estimates need one trace to scale. The plainest layout scales best, but for experts held whole."""
        own = self.space.job
        plainest = sorted(meshes, key=lambda job: (job.tp, job.cp, job.batch_size, -job.ep, job.pp))
        if self.space.only_reduces_memory:
            plainest.insert(0, own)
        failure = None
        for mesh in [] if self._summarized else plainest:
            if not self._profiles.is_unsupported(mesh) and (mesh.recompute == "none" or not self._recomputes):
                try:
                    self._learn(mesh)
                    return
                except CensusError as error:
                    failure = error
                    if self._profiles.traces_left <= 0:
                        break
        if failure is not None:
            raise failure

    def _learn(self, job: Job) -> Profile:
        profile = self._profiles.of(job, self._label())
        if (key := self._profiles.key(job)) not in self._summarized:
            self._summarized.add(key)
            self._estimator.learn(ProfileSummary(job, profile, self._timer))
        return profile

    def _label(self) -> str:
        best = min((layout.seconds for layout in self._best.values()), default=None)
        tried = f"{len(self._evaluated)} layout{'' if len(self._evaluated) == 1 else 's'} tried"
        return tried + (f", the best takes {best:.3g} s a step" if best else "")

    def _can_try(self, job: Job) -> bool:
        affordable = self._profiles.has(job) or self._profiles.traces_left >= (2 if self._recomputes else 1)
        return affordable and not self._profiles.is_unsupported(job)

    def _by_time(self, meshes: list[Job], wanted: int) -> Iterator[Job]:
        """The layouts that may be among the fastest, the most promising first. A mesh is opened when its turn comes."""
        scale, order = self.space.job.speeds.scale, itertools.count()
        queue: list[tuple[float, int, bool, Job]] = []
        summaries, limits = 0, {id(mesh): self.limit(mesh) for mesh in meshes}

        def add(job: Job, *, is_mesh: bool) -> None:
            limit = limits.get(id(job)) or self.limit(job)
            seconds, peak, distance = self._estimator.estimate(job, limit, with_sharding=not is_mesh)
            # A mesh is sharded as widely as possible, but FSDP's buffers can make that the larger choice.
            if peak / job.device_map <= limit * _MEMORY_MARGIN * (1.25 if is_mesh else 1):
                per_sequence = seconds * scale * (1 + _FAR * distance) / _sequences(job)
                heapq.heappush(queue, (per_sequence, next(order), is_mesh, job))

        margin, tries = _TIME_MARGIN if self._is_shallow else 1, collections.Counter[Hashable]()
        while True:
            if summaries != len(self._summarized):
                summaries, queue = len(self._summarized), []
                for mesh in filter(self._can_try, meshes):
                    add(mesh, is_mesh=True)
            if not queue:
                return
            per_sequence, _, is_mesh, job = heapq.heappop(queue)
            found = sorted(layout.per_sequence for layout in self._best.values())
            if len(found) >= wanted and per_sequence > max(_TIME_MARGIN * found[0], found[wanted - 1]):
                return
            rival = self._best.get(_mesh_of(job))
            if job in self._evaluated and not is_mesh:
                continue
            if not self._can_try(job) or (rival is not None and per_sequence > margin * rival.per_sequence):
                continue
            if rival is not None and not self._is_shallow and tries[_mesh_of(job)] >= _SHARDINGS_TRIED:
                continue
            if is_mesh:
                for sharded in self.space.shardings(job):
                    add(sharded, is_mesh=False)
            elif self._profiles.has(job) or not self._best:
                tries[_mesh_of(job)] += 1
                yield job
            else:  # With its own trace, the layout may fall behind others, and so never need a second trace.
                self._pricer.progress(self._label())
                with contextlib.suppress(CensusError):
                    self._learn(job)

    def _by_memory(self, meshes: list[Job]) -> Iterator[Job]:
        while not self._best:
            peaks = {job: self._estimator.estimate(job, 0, with_sharding=False).least_peak for job in meshes}
            usable = [job for job in sorted(meshes, key=peaks.__getitem__) if not self._profiles.is_unsupported(job)]
            self.smallest = next(iter(usable), None)
            untried = (job for job in usable if job not in self._evaluated and self._can_try(job))
            if (job := next(untried, None)) is None or peaks[job] > self.limit(job) * _MEMORY_MARGIN:
                return
            yield job

    def _evaluate(self, job: Job) -> None:
        """Find the layout's best pipeline cut and recomputation, and keep the result if it fits."""
        self._pricer.progress(self._label())
        self._evaluated.add(job)
        with contextlib.suppress(CensusError):  # `Profiles` remembers the layouts in which the model fails.
            profile, limit = self._learn(job), self.limit(job)
            recuts = job.pp > 1 and "pp_split" in self.space.free
            splits = stages.likely_splits(profile, job, self._timer) if recuts else [job.pp_split]
            layouts = []
            for split in splits if self.space.only_reduces_memory else reversed(splits):
                layouts.append(self._recomputing(dataclasses.replace(job, pp_split=split), limit))
                if layouts[-1].fits and (self.space.only_reduces_memory or not self._is_shallow):
                    break
            if recuts and not any(layout.fits for layout in layouts):
                least = self._profiles.of(_with_mode(job, "full"), self._label()) if self._recomputes else profile
                if fitting := stages.fitting_split(least, job, limit):
                    layouts.append(self._recomputing(dataclasses.replace(job, pp_split=fitting), limit))
            rivals = [*filter(None, [self._best.get(_mesh_of(job))]), *(layout for layout in layouts if layout.fits)]
            if rivals:
                self._best[_mesh_of(job)] = min(rivals, key=lambda layout: layout.seconds)

    def _recomputing(self, job: Job, limit: int) -> PricedLayout:
        """The job with the least recomputation that fits, or else with the most."""
        plain = self._profiles.of(job, self._label())
        plain_peaks = [stages.peak_of(plain, job, rank) for rank in range(job.pp)]
        layout = self._price(job, plain, limit, max(plain_peaks))
        if layout.fits or not self._recomputes:
            return layout
        everything = _with_mode(job, "full")
        recomputing = self._profiles.of(everything, self._label())
        if "recompute_layers" not in self.space.free:
            layout, lighter = self._price(everything, recomputing, limit), _with_mode(job, "alternate")
            has_lighter = job.trainer is None or not job.trainer.is_data_parallel
            if layout.fits and has_lighter and (self._profiles.traces_left > 0 or self._profiles.has(lighter)):
                other = self._price(lighter, self._profiles.of(lighter, self._label()), limit)
                return other if other.fits and other.seconds < layout.seconds else layout
            return layout
        if len(plain.segments) != len(recomputing.segments):
            raise LayoutError("the model calls other layers when it recomputes")
        layers, peaks = [], []
        within = int(limit * (1 - _SPLICE_MARGIN))
        for rank, plain_peak in enumerate(plain_peaks):
            own, peak = stages.fewest_layers(plain, recomputing, job, rank, plain_peak, within)
            if peak > limit:
                return self._price(everything, recomputing, limit)
            layers += own
            peaks.append(peak)
        if len(layers) == plain.depth:
            return self._price(everything, recomputing, limit)
        some = dataclasses.replace(everything, recompute_layers=tuple(sorted(layers)))
        return self._price(some, stages.splice(plain, recomputing, set(layers)), limit, max(peaks))

    def _price(self, job: Job, profile: Profile, limit: int, peak: int | None = None) -> PricedLayout:
        peak = peak or max(stages.peak_of(profile, job, rank) for rank in range(job.pp))
        fits = peak <= limit
        if job.ep > 1:  # The margin for uneven routing is no part of the figure.
            peak = max(rank.peak for rank in compose(profile, job))
        self.tried[job] = layout = PricedLayout(job, peak, rates(job, profile, self._timer.time(profile, job)), fits)
        return layout


def _with_mode(job: Job, recompute: str) -> Job:
    return dataclasses.replace(job, recompute=recompute, recompute_layers=None)


def _sequences(job: Job) -> int:
    return job.micro_batches * job.batch_size * job.dp


def _mesh_of(job: Job) -> Hashable:
    return *(getattr(job, axis.name) for axis in AXES), job.batch_size
