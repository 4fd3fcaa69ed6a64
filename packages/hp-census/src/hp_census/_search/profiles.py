"""The traces that a search has made, and how many more it may make."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Protocol

from hp_census._errors import CensusError, LayoutError
from hp_census._inputs.job import Job
from hp_census._report import Report
from hp_census._schedule.profile import Profile
from hp_census._setup.axes import axes_of, traced_degrees
from hp_census._setup.structure import Outline

_ONLY_COMPOSED = (
    *("world_size", "global_batch", "accumulation", "zero_config", "ddp_buckets", "comm_fusion", "reshards_root"),
    *("grad_sync", "reshard_after_forward", "reshard_after_backward", "reduce_dtype", "optimizer_kernel"),
)


class Pricer(Protocol):
    """What a search needs of `Runner`."""

    progress: Callable[[str], None]

    def price(self, job: Job, label: str, *, timed: bool = True) -> Report: ...

    def profile(self, job: Job, label: str) -> Profile: ...

    def outline(self, job: Job) -> Outline: ...


class SharingPricer:
    """Keeps each profile, for the jobs that differ from its own only in how a step is composed of it."""

    def __init__(self, pricer: Pricer) -> None:
        self.progress, self._pricer, self._known = pricer.progress, pricer, dict[Hashable, Profile]()

    def price(self, job: Job, label: str, *, timed: bool = True) -> Report:
        return self._pricer.price(job, label, timed=timed)

    def outline(self, job: Job) -> Outline:
        return self._pricer.outline(job)

    def may_hold(self, job: Job) -> bool:
        """False if a profile shows that a job without sharding cannot even hold its weights, which saves its trace."""
        if job.zero or job.uses_fsdp or job.offload or job.optimizer != "adamw" or job.ranks != job.dp * job.cp:
            return True
        profile = next(iter(self._known.values()), None)
        weights = (weight for segment in (profile.segments if profile else ()) for weight in segment.weights)
        trained = sum(weight.numel for weight in weights if profile and weight.name in profile.updated)
        return job.capacity is None or 4 * trained * (2 if job.precision == "pure" else 4) < job.capacity

    def profile(self, job: Job, label: str) -> Profile:
        traced = job
        if job.rollout is None:  # What generation holds depends on the sharding and on the whole batch.
            usual = {name: getattr(Job(), name) for name in _ONLY_COMPOSED}
            traced = dataclasses.replace(job, fsdp=min(job.fsdp, 2), zero=job.zero and max(job.zero, 2), **usual)
        key = traced, None if job.trainer is None or job.trainer.name == "torchrun" else job.trainer.name
        if key not in self._known:
            self._known[key] = self._pricer.profile(job, label)
        return self._known[key]


class Profiles:
    """Layouts that differ only in FSDP, replication or the pipeline share a trace."""

    def __init__(self, pricer: Pricer, is_tied: bool) -> None:
        self.traces_left = 0
        self._pricer, self._is_tied = pricer, is_tied
        self._known: dict[Hashable, Profile | CensusError] = {}
        self._working: set[str] = set()  # The kinds of parallelism that some trace has had.
        self._failing: list[set[str]] = []
        self._unpriced: frozenset[str] | None = None  # That of the first trace, which no layout is to blame for.

    def key(self, job: Job) -> Hashable:
        splits = (*traced_degrees(job), job.sequence_parallel, job.loss_parallel, job.head_groups, job.batch_size)
        splits += (job.generated_at_once,)
        return *splits, job.recompute, job.recompute_layers, job.autocasts, self._is_tied and job.pp > 1

    def has(self, job: Job) -> bool:
        return self.key(job) in self._known

    def is_unsupported(self, job: Job) -> bool:
        """Whether the model has failed under the job's kinds of parallelism, as one without a TP style does."""
        failed = isinstance(self._known.get(self.key(job)), CensusError)
        return failed or any(kinds <= _kinds(job) for kinds in self._failing)

    def of(self, job: Job, label: str) -> Profile:
        """Raises CensusError if the model cannot be priced in this layout."""
        key = self.key(job)
        if key not in self._known:
            self.traces_left -= 1
            try:
                self._known[key] = self._trace(job, label)
                self._working |= _kinds(job)
            except CensusError as error:
                self._known[key] = error
                self._failing += filter(None, [_kinds(job) - self._working])
        if isinstance(found := self._known[key], CensusError):
            raise found
        return found

    def _trace(self, job: Job, label: str) -> Profile:
        profile = self._pricer.profile(job, label)
        self._unpriced = profile.unpriced if self._unpriced is None else self._unpriced
        if unpriced := profile.unpriced - self._unpriced:
            raise LayoutError(f"{min(unpriced)} is not priced")
        return profile


def _kinds(job: Job) -> set[str]:
    return {axis.name for axis in axes_of(job)} | ({"sequence_parallel"} if job.sequence_parallel else set())
