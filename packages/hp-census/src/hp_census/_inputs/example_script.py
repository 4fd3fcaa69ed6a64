"""Reads the flags of our own example, docs/examples/fsdp2.py. Those of its layout are the census's own."""

from hp_census._inputs.job import SETTINGS
from hp_census._inputs.job_file import JobFile

_HARMLESS = ("text", "steps", "lr", "output", "save", "resume")


def read_example(file: JobFile) -> None:
    file.ignore(*_HARMLESS)
    file.model = file.find_model("model") or "HuggingFaceTB/SmolLM2-135M-Instruct"
    file.settings["seq_len"] = 128
    for name in SETTINGS:
        file.read(name, name)
    settings = {**file.settings, **file.overridden}
    if file.peek("world_size") is None and "fsdp" not in settings:
        file.settings["fsdp"] = settings.get("world_size") or 1
    if "recompute" not in settings and settings.get("recompute_layers"):
        file.settings["recompute"] = "full"
