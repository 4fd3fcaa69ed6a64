"""Chooses the strategy that lists a rank's events."""

from collections.abc import Sequence

from hp_census._inputs.job import Job
from hp_census._schedule.fsdp import Fsdp
from hp_census._schedule.megatron import Megatron
from hp_census._schedule.pipeline import Stage
from hp_census._schedule.replicas import Replicas
from hp_census._schedule.zero import Zero
from hp_census._setup.weights import Weight


def strategy_of(job: Job, stages: Sequence[Stage], updated: frozenset[str], idle: Sequence[Weight] = ()) -> Replicas:
    if job.megatron is not None:
        return Megatron(job, stages, updated, idle)
    strategy = Zero if job.zero else Fsdp if job.uses_fsdp else Replicas
    return strategy(job, stages, updated, idle)
