"""Works out the settings that follow from a job's objective, and refuses flags that it has no use for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs.job import OBJECTIVES, Job
from hp_census._inputs.options import flag_of
from hp_census._inputs.unpriced import Adds


def objective_in(given: Mapping[str, Any], default: str) -> str:
    """The objective that --objective or --dpo asks for. `default` is that of a file."""
    name: str = given.get("objective", "dpo" if given.get("dpo") else default)
    if given.get("dpo") in (None, name == "dpo"):
        return name
    if "objective" in given:
        raise CensusError(f"{'--dpo' if given['dpo'] else '--no-dpo'} contradicts --objective {name}")
    return "sft"


def with_objective(job: Job, given: Mapping[str, Any]) -> Job:
    """In the result, `head` is None for the model's own loss, and `rollout` is None if nothing is generated."""
    name = objective_in(given, job.objective)
    traits = OBJECTIVES[name]
    head = job.head or traits.heads[0]
    if head not in traits.heads:
        raise CensusError(f"{head} has no trainer for {name}: --head must be {' or '.join(traits.heads)}")
    rollout = (job.rollout or "model") if traits.generates and job.rollout != "none" else None
    job = replace(job, objective=name, dpo=name == "dpo", rollout=rollout)
    job = replace(job, head=None if name == "sft" and head not in ("trl", "verl") else head)
    job = replace(job, reference=job.reference and traits.frozen == "reference")
    _refuse_unused(job, given)
    if traits.frozen == "teacher" and job.teacher is None:
        raise CensusError(f"--objective {name} needs --teacher MODEL")
    if job.head is not None and given.get("completion_len", 1) >= job.seq_len:
        raise CensusError(f"--seq-len, {job.seq_len:,}, must hold a prompt and the completion (--completion-len)")
    if rollout and job.completion_len is None:
        job = replace(job, notes=(*job.notes, "half of a sequence is taken to be the prompt (--completion-len)"))
    if rollout == "colocate" and job.rollout_share is None:
        job = replace(job, unpriced=(*job.unpriced, Adds("the rollout engine's share of the device (--rollout-share)")))
    if head == "trl" and job.trainer is None:  # Its samples differ in length.
        job = replace(job, padded_from=None if name == "sft" else 2)
    return job


def _refuse_unused(job: Job, given: Mapping[str, Any]) -> None:
    traits, objective = OBJECTIVES[job.objective], f"--objective {job.objective}"
    rollout = f"--rollout {job.rollout or 'none'}" if traits.generates else objective
    for name, is_used, cause in (
        ("reference", traits.frozen == "reference", objective),
        ("teacher", traits.frozen == "teacher", objective),
        ("completion_len", job.head is not None, "the model's own loss"),
        ("rollout", traits.generates, objective),
        ("rollout_batch", job.rollout == "model", rollout),
        ("rollout_share", job.rollout == "colocate", rollout),
        ("rollout_sleeps", job.rollout == "colocate", rollout),
    ):
        if given.get(name) not in (None, False, "none") and not is_used:
            raise CensusError(f"{flag_of(name)} has no effect with {cause}")
