"""The lines in which a job's file records what its trainer has no key for, such as `--device 910b4`.

In YAML and in a script they are comments. JSON has none, so there the flags are a variable of the job's environment.
A YAML keeps its launch as the command itself, so that there is no second copy to fall out of step with it.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.files import is_file, read_bytes
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.options import flag_of
from hp_census._inputs.scripts.script import known

PREFIX, LAUNCH_PREFIX, VARIABLE = "# hp-census: ", "# hp-census launch: ", "HP_CENSUS"
# These describe the machine or the data.
FACTS = ("device", "memory", "cann", "node_size", "speed", "images", "ep_imbalance")
# A launch command gives these.
LAUNCH = ("world_size", "accelerate", "plan", "backend", "activation_budget", "objective")
_NAMES = {flag_of(name): name for name in (*FACTS, *LAUNCH, "set", "config")}
_NAMES |= {flag_of(name): name for name in ("seq_len", "completion_len", "image_pixels")}
# A flag that is given also cancels the recorded ones that would contradict it.
_CANCELS = {
    "fsdp": ("world_size",),
    "zero": ("accelerate",),
    "deepspeed": ("accelerate",),
    "dpo": ("objective",),
    "device": ("memory", "node_size", "speed", "cann"),
}


def read_record(model: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that MODEL records, if it is such a file, less those that the `given` ones override."""
    path, record = Path(os.path.expanduser(model)), dict[str, Any]()
    line, command = _lines(path)
    if command:
        from hp_census._inputs.scripts.launch_line import launch_flags  # Only a command needs the shell's parser.

        record = launch_flags(path, command)
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise CensusError(f"{path}: its line for hp-census cannot be read: {error}") from None
    for flag, value in zip(words[::2], [*words[1::2], None], strict=False):
        if flag not in _NAMES or value is None:
            raise CensusError(f"{path}: its line for hp-census cannot hold {parsing.shown(flag)} as it stands")
        if flag == "--set":
            record.setdefault("set", {}).update([value.partition("=")[::2]])
        elif flag == "--speed":
            record.setdefault("speed", []).append(value)
        elif flag == "--config" and os.path.isabs(value) and not os.path.exists(value):
            continue  # The file has moved to the cluster, where its own model is.
        else:
            record[_NAMES[flag]] = value
    for name in ("accelerate", "plan"):
        if record.get(name) not in (None, "fused", "vendor", "none") and (found := find_file(record[name], path)):
            record[name] = str(found)
    cancelled = {name for flag in given for name in _CANCELS.get(flag, ())}
    if str(given.get("plan", "")).lower() in ("none", "vendor"):
        cancelled |= {"activation_budget", "backend"}
    if str(given.get("device")).lower() == record.get("device", "910b3"):
        cancelled -= set(_CANCELS["device"])
    return {
        name: known(value, f"{path}: {flag_of(name)}")
        for name, value in record.items()
        if name not in cancelled and (name not in given or name == "set")
    }


def as_line(record: Mapping[str, Any]) -> str:
    """The flags for `read_record`. A mapping or a list gives its flag once for each item."""
    words = []
    for name, value in record.items():
        if isinstance(value, Mapping):
            value = [
                f"{key}={each if isinstance(each, str) else json.dumps(each, default=str)}"
                for key, each in value.items()
            ]
        words += [
            word for each in (value if isinstance(value, list) else [value]) for word in (flag_of(name), str(each))
        ]
    return shlex.join(words)


def _lines(path: Path) -> tuple[str, str]:
    """The flags and the command."""
    try:
        content = read_bytes(path) if is_file(path) else b""
        text = content.decode(json.detect_encoding(content), errors="replace")
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            variables = re.findall(rf'"{VARIABLE}"\s*:\s*("(?:[^"\\]|\\.)*")', text)
            return str(json.loads(variables[0])) if variables else "", ""
    except (OSError, ValueError):  # The file's own reader says what is wrong with it.
        return "", ""
    lines = text.splitlines()
    flags = next((line.removeprefix(PREFIX) for line in lines if line.startswith(f"{PREFIX}--")), "")
    return flags, next((line.removeprefix(LAUNCH_PREFIX) for line in lines if line.startswith(LAUNCH_PREFIX)), "")
