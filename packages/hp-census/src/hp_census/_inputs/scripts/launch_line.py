"""Reads the command that a written YAML keeps in a comment."""

import fnmatch
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.files import as_if_written, read_mapping
from hp_census._inputs.job import OBJECTIVES
from hp_census._inputs.launch_files import HARMLESS_IN_ACCELERATE
from hp_census._inputs.scripts.commands import read_script
from hp_census._inputs.scripts.script import Script


def launch_flags(path: Path, command: str) -> dict[str, Any]:
    """The flags that stand for `command`. Its job is the file at `path`, which may have been renamed since."""
    name, own = Path(f"{path}'s launch"), read_mapping(path)
    with as_if_written({name: command.encode()}):
        script = read_script(name, job_file=path)
    flags = dict(script.flags)
    if script.accelerate is not None:
        flags["accelerate"] = script.accelerate
    if script.trainer == "trl" and script.task in OBJECTIVES:
        flags["objective"] = script.task
    elif script.task == "rlhf":
        if not any(str(key).lower() == "rlhf_type" for key in own):
            flags["objective"] = "dpo"
        own.setdefault("rlhf_type", "dpo")  # That is the command's default, and no change to the job.
    if others := _without_a_flag(script, own):
        raise CensusError(
            f"{name} has {parsing.shown(others[0])}, but a comment can hold only the launcher and hp-fuse: "
            "move it into the job, or give the census a script with that command"
        )
    return flags


def _without_a_flag(script: Script, own: dict[str, Any]) -> list[str]:
    """The keys and variables that the command changes in the job `own`, and that no flag of the census holds."""
    keys, variables = dict(script.document), own.get("ENV") or {}
    given = keys.pop("ENV", None) or {}
    changed = [key for key, value in keys.items() if value != own.get(key)]
    changed += [name for name, value in given.items() if value is not None and value != variables.get(name)]
    changed += script.accelerate_keys
    return [*(key for key in changed if not _is_harmless(key)), *script.unpriced]


def _is_harmless(key: str) -> bool:
    """Whether a launcher's key leaves memory alone, as the addresses of the nodes do."""
    patterns = ("node_rank", "master_*", *HARMLESS_IN_ACCELERATE)
    return any(fnmatch.fnmatchcase(key.lower(), pattern) for pattern in patterns)
