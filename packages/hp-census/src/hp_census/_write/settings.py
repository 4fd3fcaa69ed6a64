"""Compares a job with the settings that it should have, and spells settings as flags."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hp_census._inputs.job import Job, Plan
from hp_census._report.wording import runs
from hp_census._write.launch import size_text


def in_effect(job: Job) -> dict[str, Any]:
    """The job's fields, with the defaults worked out, and with None for each that has no effect in it."""
    values = {field.name: getattr(job, field.name) for field in dataclasses.fields(job) if field.compare}
    accumulates = job.uses_fsdp and job.micro_batches > 1
    values |= {"world_size": job.ranks, "global_batch": job.micro_batches * job.batch_size * job.dp}
    values |= {"plan": job.plan.path.resolve() if job.plan.path else job.plan.name, "accumulation": None}
    values |= {
        "reduce_dtype": job.reduced_in,
        "optimizer_kernel": job.update_kernel,
        "ep_overlap": job.overlaps_dispatch,
    }
    values |= {"grad_sync": job.defers_reduction, "reshard_after_backward": job.stays_gathered, "pp_chunks": job.chunks}
    values |= {"expert_fsdp": job.expert_shards, "ulysses_degree": job.head_groups, "dpo": None}
    values |= {"activation_budget": job.activation_budget or None, "head": job.head or "llamafactory"}
    for has_effect, names in (
        (accumulates or job.pp > 1, ("grad_sync", "reshard_after_backward")),
        (job.uses_fsdp, ("reshard_after_forward", "comm_fusion", "prefetch")),
        (job.cp > 1, ("cp_scheme",)),
        (job.ep > 1, ("ep_by_node", "ep_overlap")),
        (job.tp > 1, ("sequence_parallel", "loss_parallel", "regather")),
        (job.pp > 1, ("pp_schedule", "pp_split", "pp_buffers", "pp_micro_batches")),
        (job.recompute != "none", ("recompute_layers",)),
        (job.objective != "sft" or job.head == "trl", ("head",)),
    ):
        values |= {} if has_effect else dict.fromkeys(names)
    return values


def unmet(job: Job, settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that the job does not have."""
    wanted: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
    }
    if wanted.get("optimizer_kernel") == "auto":
        del wanted["optimizer_kernel"]
    own = in_effect(job)
    degrees = [name for name in ("world_size", "tp", "cp", "pp") if wanted.get(name, own[name]) != own[name]]
    if degrees:  # The other settings cannot be worked out with degrees that may not divide.
        return degrees
    theirs = in_effect(dataclasses.replace(job, **wanted))
    missed = [name for name in wanted if theirs[name] != own[name]]
    return [name for name in missed if own[name] is not None and theirs[name] is not None] or missed


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", as_text(name, value)]
    return flags


def as_text(name: str, value: Any) -> str:
    """A flag's value."""
    if name == "activation_budget" and value:
        return size_text(value)
    if not isinstance(value, list | tuple):
        return value.name if isinstance(value, Plan) else str(value)
    if name != "recompute_layers":
        return ",".join(map(str, value)) or "none"
    if list(value) == list(range(len(value))):
        return str(len(value))
    return f"{value[0]}," if len(value) == 1 else runs(list(value)).replace(" ", "")  # A lone number would be a count.
