"""Says how to get from a job to one of its layouts: as flags, and as keys of the trainer's file."""

import dataclasses
from typing import Any

from hp_census._inputs.job import Job
from hp_census._inputs.layout import AXIS_NAMES
from hp_census._report.wording import runs
from hp_census._search.layouts import PricedLayout
from hp_census._search.space import SYNCING

_DEGREES = ("fsdp", *AXIS_NAMES)
_PLAIN = (*_DEGREES, "sequence_parallel", "loss_parallel", "batch_size")
_DETAILS = (*SYNCING, "optimizer_kernel")


def changed_settings(own: Job, job: Job, depth: int) -> dict[str, Any]:
    """The settings that turn `own` into `job`. One is left out if its default would come to the same."""

    def inheriting(name: str) -> Job:
        return dataclasses.replace(job, **{name: getattr(own, name)})

    def differing(*names: str) -> dict[str, Any]:
        return {name: getattr(job, name) for name in names if getattr(job, name) != getattr(own, name)}

    states_ranks = job.ranks != own.ranks or job.ranks != inheriting("world_size").ranks
    changes: dict[str, Any] = ({"world_size": job.ranks} if states_ranks else {}) | differing(*_PLAIN)
    if job.ep > 1 and job.expert_shards != inheriting("expert_fsdp").expert_shards:
        changes["expert_fsdp"] = job.expert_shards
    if job.cp > 1:
        changes |= differing("cp_scheme")
    inherited = dataclasses.replace(job, pp_split=own.pp_split if own.pp == job.pp else ())
    if (stages := job.stage_layers(depth)) != inherited.stage_layers(depth):
        changes["pp_split"] = [layers.start for layers in stages[1:]]
    has_grown = own.global_batch is not None and job.global_batch != own.global_batch and job.ranks != own.ranks
    if has_grown or job.micro_batches != inheriting("global_batch").micro_batches:
        changes["global_batch"] = job.global_batch
    changes |= differing(*_DETAILS, "recompute")
    if (job.activation_budget or 0) != (own.activation_budget or 0):
        changes["activation_budget"] = job.activation_budget or 0
    if job.recompute != "none" and job.recompute_layers != own.recompute_layers:
        changes["recompute_layers"] = list(job.recompute_layers or range(depth))
    return changes


def as_flags(changes: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in changes.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", _written(name, value)]
    return flags


def _written(name: str, value: Any) -> str:
    if name != "recompute_layers":
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if value == list(range(len(value))):
        return str(len(value))
    return f"{value[0]}," if len(value) == 1 else runs(value).replace(" ", "")  # A lone number would be a count.


def describe_layout(own: Job, priced: PricedLayout, depth: int) -> dict[str, Any]:
    """An entry of the JSON's `search` or `tried`, or its `remedy`."""
    job = priced.job
    changes = changed_settings(own, job, depth)
    layout = {name: getattr(job, name) for name in (*_DEGREES, "batch_size", "recompute")}
    recomputed = depth if job.recompute_layers is None else len(job.recompute_layers)
    keys = None
    if own.trainer is not None:
        known = {name: value for name, value in changes.items() if name in own.trainer.keys}
        if "accumulation" in own.trainer.keys and job.micro_batches != own.micro_batches:
            known["accumulation"] = job.micro_batches
        keys = {own.trainer.keys[name]: own.trainer.spell(name, value) for name, value in known.items()}
    return {
        "flags": as_flags(changes),
        "keys": keys,
        "layout": {
            "world_size": job.ranks,
            **layout,
            "activation_budget": job.activation_budget,
            "recomputed_layers": 0 if job.recompute == "none" else recomputed,
        },
        "peak_bytes": priced.peak,
        "headroom_bytes": (job.capacity or 0) - priced.peak,
        "fits": priced.fits,
        **priced.rates,
    }
