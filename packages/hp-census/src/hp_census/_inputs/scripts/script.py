"""What a shell script says of its job, and where it says it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError


class Span(NamedTuple):
    """A slice of `Script.text`."""

    start: int
    end: int


class Unknown(str):
    """A value that only running the script could give. The text is the value as far as it is known."""

    cause: str  # Such as "$(nproc) on line 3".

    def __new__(cls, text: str, cause: str = "") -> "Unknown":
        value = super().__new__(cls, text)
        value.cause = cause
        return value


def known(value: Any, name: str) -> Any:
    """Raise CensusError for a value that is `Unknown`. `name` is what the error calls it."""
    if isinstance(value, Unknown):
        raise CensusError(f"{name} depends on {value.cause}, which only running the script could give")
    return value


class Argument(NamedTuple):
    """Where a key is given. A span is None if that text is part of a longer value, as in `swift sft $ARGS`."""

    whole: Span | None  # The key with its value.
    value: Span | None  # The value as it is written, with its quotes. None for a bare switch, too.


@dataclass(frozen=True)
class Script:
    """The one training command of a script."""

    path: Path
    text: str  # As the file has it, with its byte order mark and its line ends.
    encoding: str  # `text.encode(encoding, "surrogateescape")` gives the file's bytes.

    trainer: str  # ms-swift, megatron-swift, llamafactory, trl, verl, hyperparallel, or torchrun for our example.
    task: str  # The subcommand, such as sft or rlhf. For verl it is the module, such as main_ppo.
    document: dict[str, Any]  # What the job's YAML would hold: the keys of `job_file`, and over them the arguments.
    job_file: Path | None  # The YAML or JSON that the command names.
    flags: Mapping[str, Any]  # The flags of hp-census that stand for the launchers, such as `world_size` and `plan`.
    accelerate: str | None  # The config that `accelerate launch` names.
    accelerate_keys: Mapping[str, Any]  # What its flags change in that config.
    unpriced: tuple[str, ...]

    command: Span  # Without its assignments. One more, or a launcher, can go at its start, and an argument at its end.
    key_format: str  # How the command takes a key: "--{key} {value}", "--{key}={value}" or "{key}={value}".
    arguments: Mapping[str, Argument] = field(default_factory=dict)  # By the dotted key of `document`.
    launcher_arguments: Mapping[str, Argument] = field(default_factory=dict)  # Such as nproc_per_node or config_file.
    variables: Mapping[str, Argument] = field(default_factory=dict)  # The last assignment before the command.
    program: Span | None = None  # The first word after wrappers such as `nohup`, unless it is part of a variable.
    folder: str = ""  # To which the script changes before the command.

    @property
    def places(self) -> tuple[Path, ...]:
        """The files beside which a relative path may start."""
        return (*places_of(self.path, self.folder), *filter(None, [self.job_file]))


def places_of(script: Path, folder: str) -> tuple[Path, ...]:
    return (script.parent / os.path.expanduser(folder) / script.name, script) if folder else (script,)
