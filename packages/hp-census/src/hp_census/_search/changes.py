"""Says how to get from a job to one of its layouts: as flags, and as keys of the trainer's file."""

import dataclasses
from typing import Any

from hp_census._inputs.job import Job
from hp_census._inputs.layout import AXIS_NAMES
from hp_census._search.layouts import PricedLayout
from hp_census._search.space import SYNCING
from hp_census._write.settings import as_flags

_DEGREES = ("fsdp", *AXIS_NAMES)
_PLAIN = (*_DEGREES, "zero", "sequence_parallel", "loss_parallel", "loss_chunk", "batch_size", "seq_len", "plan")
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
    same_steps = dataclasses.replace(job, global_batch=own.global_batch, accumulation=own.accumulation)
    if has_grown or job.micro_batches != same_steps.micro_batches:
        changes["global_batch"] = job.global_batch
    is_trainers = own.trainer is not None and own.trainer.is_data_parallel  # It settles the rest of FSDP itself.
    changes |= differing(*(("reshard_after_forward",) if is_trainers else _DETAILS), "recompute")
    if own.offload and not job.offload:
        changes["offload"] = ()
    if (job.activation_budget or 0) != (own.activation_budget or 0):
        changes["activation_budget"] = job.activation_budget or 0
    if job.recompute != "none" and job.recompute_layers != own.recompute_layers:
        changes["recompute_layers"] = list(job.recompute_layers or range(depth))
    return changes


def describe_layout(own: Job, priced: PricedLayout, depth: int) -> dict[str, Any]:
    """An entry of the JSON's `search` or `tried`, or its `remedy`."""
    job = priced.job
    changes = changed_settings(own, job, depth)
    layout = {name: getattr(job, name) for name in (*_DEGREES, "zero", "batch_size", "recompute")}
    recomputed = depth if job.recompute_layers is None else len(job.recompute_layers)
    keys = None
    if own.trainer is not None:
        known = {name: value for name, value in changes.items() if own.trainer.keys.get(name)}
        if "accumulation" in own.trainer.keys and job.micro_batches != own.micro_batches:
            known["accumulation"] = job.micro_batches
        keys = {own.trainer.keys[name]: own.trainer.spell(name, value) for name, value in known.items()}
    return {
        "flags": as_flags(changes),
        "keys": keys,
        "trainers": None,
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
