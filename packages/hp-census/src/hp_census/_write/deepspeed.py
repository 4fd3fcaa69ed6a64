"""Writes a job's DeepSpeed config. Other jobs may use the user's file, so a change goes into a copy."""

from collections.abc import Mapping
from typing import Any

from hp_census._inputs.files import read_mapping
from hp_census._write.sharding import Sharding
from hp_census._write.writer import Changes

_BATCH = ("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps")
_USUAL = {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}}


def own_config(changes: Changes) -> Mapping[str, Any]:
    """The one that the job or its accelerate config names. It is empty for a preset."""
    own = changes.peek("deepspeed")
    if own is None and (path := changes.find(changes.accelerate)):
        section = read_mapping(path).get("deepspeed_config")
        own = section.get("deepspeed_config_file") if isinstance(section, Mapping) else None
    if isinstance(own, Mapping):
        return own
    return read_mapping(path) if (path := changes.find(own)) else {}


def new_config(changes: Changes, sharding: Sharding, own: Mapping[str, Any]) -> str:
    """The path of a config that has all of `own` but its ZeRO and its batch. `Trainer` fills in each "auto"."""
    zero: dict[str, Any] = {"stage": sharding.zero, "reduce_bucket_size": "auto"}
    if sharding.zero == 3:
        zero |= dict.fromkeys(("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"), "auto")
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if {"optimizer", "parameters"} & set(sharding.offload):
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if "parameters" in sharding.offload:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    document = {**(own or _USUAL), **dict.fromkeys(_BATCH, "auto"), "zero_optimization": zero}
    return changes.json_beside("deepspeed.json", document)


def free_the_batch(changes: Changes) -> None:
    """Let the job's own keys set the batch, where its config fixes that."""
    name = changes.peek("deepspeed")
    if name is None or name in list(map(changes.name_of, changes.files)):
        return
    own = own_config(changes)
    freed = {key: "auto" for key in _BATCH if own.get(key, "auto") != "auto"}
    if freed and isinstance(name, Mapping):
        changes.set({f"deepspeed.{key}": value for key, value in freed.items()})
    elif freed:
        changes.set({"deepspeed": changes.json_beside("deepspeed.json", {**own, **freed})})
