"""Writes a script that runs our own example, docs/examples/fsdp2.py, and a copy of the example beside it."""

from pathlib import Path
from typing import Any, ClassVar

from hp_census._errors import CensusError
from hp_census._inputs.job import STOCK, Job
from hp_census._write.edits import FILL_IN, REMOVED
from hp_census._write.launch import Nodes
from hp_census._write.settings import as_text
from hp_census._write.writer import Changes, Model, Settings, Writer

# The flags that the example has, with the values that it takes if not all.
_FLAGS: dict[str, tuple[str, ...]] = {"dtype": ("bfloat16", "float32"), "precision": ("mixed", "pure")}
_FLAGS |= dict.fromkeys(
    (
        *("seq_len", "batch_size", "global_batch", "fsdp", "ep", "expert_fsdp", "cp", "cp_scheme", "grad_sync"),
        *("reshard_after_forward", "reshard_after_backward", "recompute", "recompute_layers", "activation_budget"),
        *("optimizer_kernel", "backend"),
    ),
    (),
)


class Example(Writer):
    name, title, model_key = "torchrun", "our example script", "model"
    endings = ()
    blanks: ClassVar = {"text": "a UTF-8 text file to train on", "steps": "how many to train. This is a guess"}
    guesses = ("steps",)

    def new_job(self, model: Model, settings: Settings, job: Job) -> dict[str, Any]:
        keys = {"model": model.name, "steps": 1000, "output": "output", "text": FILL_IN}
        if job.plan == STOCK:  # The example's default could not even be read without hp-modules.
            keys["plan"] = "none"
        return keys | {"seq-len": job.seq_len, "dtype": "bfloat16", "fsdp": 1}

    def change(self, changes: Changes, settings: Settings, job: Job) -> None:
        for name, value in settings.items():
            if name in _FLAGS and value != getattr(job, name) and value in (_FLAGS[name] or [value]):
                changes.set({name: value if isinstance(value, bool) else as_text(name, value)})
        if "plan" in settings and settings["plan"] != job.plan and settings["plan"].path is None:
            changes.set({"plan": "none" if settings["plan"] == STOCK else REMOVED})
        if changes.peek("world_size") is not None and "world_size" in settings:
            changes.set({"world_size": settings["world_size"]})
        elif "fsdp" in settings and settings["fsdp"] != settings.get("world_size", job.ranks):
            changes.set({"fsdp": settings["fsdp"]})  # Its default is all the ranks.

    def adjust(self, changes: Changes, settings: Settings, job: Job) -> None:
        if job.plan == STOCK and job.cp > 1:
            raise CensusError("our example script splits the context of a fused model only")

    def command(self, changes: Changes, job: Job, nodes: Nodes) -> tuple[dict[str, object], list[object]]:
        raise AssertionError("its jobs are scripts")

    def program(self, changes: Changes, settings: Settings) -> list[object] | None:
        example = (Path(__file__).parent / "templates" / "fsdp2.py.txt").read_bytes()
        return ["torchrun", "--nproc_per_node", 1, changes.beside("fsdp2.py", example)]
