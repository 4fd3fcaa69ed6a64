"""Finds the trainers that can run a layout of a bare model within its figure."""

import dataclasses
from collections.abc import Callable
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs.job import Job
from hp_census._schedule.compose import compose, needs_composing
from hp_census._search.changes import changed_settings
from hp_census._search.layouts import PricedLayout
from hp_census._search.profiles import Pricer
from hp_census._write.drafts import WRITERS, Drafts, Origin
from hp_census._write.settings import in_effect
from hp_census._write.sharding import Sharding
from hp_census._write.trainer_jobs import TrainerWriter

_MARGIN = 1.01  # A trainer's own details, such as its batch's mask, may add this much.
# The settings for which a trainer has a default of its own. A layout's flags have to state them.
STATED = ("seq_len", "batch_size", "global_batch", "recompute", "precision")
# These change only the time, or nothing that a trainer's job could have otherwise.
_WITHOUT_MEMORY = {"comm_fusion", "ep_by_node", "ep_overlap"}


@dataclasses.dataclass
class Trainers:
    pricer: Pricer
    origin: Origin
    own: Job
    finish: Callable[[Job], Job]
    _drafts: dict[str, Drafts] = dataclasses.field(default_factory=dict)

    def of(self, layout: PricedLayout) -> list[str]:
        return [name for name in WRITERS if self._runs(name, layout)]

    def _runs(self, name: str, layout: PricedLayout) -> bool:
        job, outline = layout.job, self.pricer.outline(self.own)
        if name == "torchrun" and job.ep > 1 and not outline.has_ep_plan:
            return False
        settings = changed_settings(self.own, job, max(outline.depth, 1)) | stated_settings(job) | {"plan": job.plan}
        try:
            if name not in self._drafts:
                self._drafts[name] = Drafts(WRITERS[name], self.origin)
            draft = self._drafts[name].make(settings | {"world_size": job.ranks})
            theirs = self.finish(draft.job)
            if len(theirs.unpriced) > len(job.unpriced) or (theirs.vision, theirs.dtype) != (job.vision, job.dtype):
                return False
            if isinstance(WRITERS[name], TrainerWriter) and not Sharding.of(theirs, {}).runs_on(job.device):
                return False
            differing = {key for key, value in in_effect(theirs).items() if value != in_effect(job)[key]}
            if name == "torchrun" and differing <= _WITHOUT_MEMORY and job.ep == 1:
                return True
            return self._peak(name, theirs) <= _MARGIN * layout.peak
        except CensusError:
            return False

    def _peak(self, name: str, job: Job) -> int:
        if job.activation_budget or not needs_composing(job):
            return self.pricer.price(job, f"checking {name}", timed=False).peak_bytes
        return max(rank.peak for rank in compose(self.pricer.profile(job, f"checking {name}"), job))


def stated_settings(job: Job) -> dict[str, Any]:
    return {name: in_effect(job)[name] for name in STATED}
