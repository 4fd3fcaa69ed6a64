"""Reads the flags of our own example, docs/examples/fsdp2.py. Those of its layout are the census's own."""

from hp_census._inputs.job import SETTINGS, Job, Trainer
from hp_census._inputs.job_file import JobFile

_HARMLESS = ("text", "steps", "lr", "output", "save", "resume")
_SEARCHED = (
    *("fsdp", "expert_fsdp", "ep", "cp", "cp_scheme", "grad_sync", "reshard_after_forward", "reshard_after_backward"),
    *("batch_size", "global_batch", "recompute", "recompute_layers"),
)


def read_example(file: JobFile) -> None:
    file.ignore(*_HARMLESS)
    file.model = file.find_model("model") or "HuggingFaceTB/SmolLM2-135M-Instruct"
    file.settings |= {"seq_len": 128, "ep_by_node": False}
    file.settings["trainer"] = Trainer({name: name for name in _SEARCHED}, lambda name, value: value, "torchrun")
    if file.overridden.get("device", Job.device).type == "cpu":
        file.settings["dtype"] = "float32"
    for name in SETTINGS:
        file.read(name, name)
    settings = {**file.settings, **file.overridden}
    if file.peek("world_size") is None and "fsdp" not in settings:
        file.settings["fsdp"] = settings.get("world_size") or 1
    if "recompute" not in settings and (settings.get("recompute_layers") or settings.get("activation_budget")):
        file.settings["recompute"] = "full"
