"""What a trainer's writer provides, and the changes that it fills in."""

import abc
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from hp_census._inputs.job import Job
from hp_census._inputs.launch_files import find_file
from hp_census._inputs.scripts.script import Script
from hp_census._write.edits import REMOVED, Edits, applied, spelling
from hp_census._write.launch import Nodes, as_argument

Settings = Mapping[str, Any]  # Values of `Job`'s fields, as flags give them.


class Model(NamedTuple):
    name: str  # As the job is to name it.
    family: str  # The config's `model_type`.


@dataclass
class Changes:
    """What is to change in one job, as far as that has been worked out."""

    target: Path
    original: Mapping[str, Any]  # The job's keys as they were.
    config: Mapping[str, Any]  # The model's config.
    is_new: bool
    script: Script | None = None
    accelerate: str | None = None  # The config with which `accelerate launch` starts the job.
    nodes: Nodes | None = None  # Those on which the job is to run, if they change.
    keys: Edits = field(default_factory=dict)
    files: dict[Path, bytes] = field(default_factory=dict)  # Those beside the job's own.

    @property
    def is_script(self) -> bool:
        return self.script is not None

    def peek(self, key: str) -> Any:
        """A key's value with the changes so far."""
        return _value(applied(self.original, self.keys), key)

    def set(self, keys: Edits) -> None:
        """A key that has its value already is left alone."""
        for key, value in keys.items():
            old = _value(self.original, key)
            is_so = value is REMOVED if old is None else str(old).lower() == str(value).lower()
            if is_so:
                self.keys.pop(key, None)
            else:
                self.keys[key] = value

    def beside(self, ending: str, content: bytes) -> str:
        """Add a file that is named after the job's. Returns its path."""
        path = self.target.with_name(f"{self.target.stem}.{ending}")
        self.files[path] = content
        return self.name_of(path)

    def json_beside(self, ending: str, document: Mapping[str, Any]) -> str:
        return self.beside(ending, f"{json.dumps(document, indent=2, default=str)}\n".encode())

    def name_of(self, path: Path) -> str:
        """How the job names a file. A relative path lets the folder move to a cluster, so it is kept where it holds.

        It does not after a script's `cd`. And from another folder, the census looks only in those above the job.
        """
        has_moved = self.script and re.search(r"\b(cd|pushd)\s", self.script.text[: self.script.command.start])
        is_above = Path.cwd() in Path(os.path.abspath(self.target)).parents
        return as_argument(path) if is_above and not has_moved else os.path.abspath(path)

    def find(self, name: object) -> Path | None:
        """The file that the job names, if that is one."""
        places = self.script.places if self.script else ()
        return find_file(name, *places, self.target) if isinstance(name, str) else None


def _value(document: Any, key: str) -> Any:
    for part in key.split("."):
        document = document.get(spelling(document, part)) if isinstance(document, Mapping) else None
    return document


class Writer(abc.ABC):
    """A writer need not know what its trainer cannot run: the reader then finds another job, which is refused."""

    name: str
    title: str
    model_key: str
    other_model_keys: tuple[str, ...] = ()
    endings: tuple[str, ...] = (".yaml", ".yml")  # Those of the files that the trainer loads.
    variables_key: str | None = None  # The section for the environment, in which a JSON file holds the record.
    uses_hp_fuse = False
    blanks: ClassVar[Mapping[str, str]]  # What goes in each key that a new job leaves to the user.
    guesses: tuple[str, ...] = ()  # Those of them that get a value which may do.

    @abc.abstractmethod
    def new_job(self, model: Model, settings: Settings, job: Job) -> dict[str, Any]:
        """The keys of a job with the trainer's defaults. `job` is the same one with the census's."""

    @abc.abstractmethod
    def change(self, changes: Changes, settings: Settings, job: Job) -> None:
        """Give the job these settings. `job` is what it is read as so far."""

    def adjust(self, changes: Changes, settings: Settings, job: Job) -> None:  # noqa: B027
        """Change what depends on the other keys, once those have been read. Raises CensusError at a known limit."""

    def set_ranks(self, changes: Changes, nodes: Nodes) -> bool:
        """Returns whether the job's own keys hold the number of ranks."""
        return False

    @abc.abstractmethod
    def command(self, changes: Changes, job: Job, nodes: Nodes) -> tuple[dict[str, object], list[object]]:
        """The variables and the words that launch the job's file, without `hp-fuse`."""

    def program(self, changes: Changes, settings: Settings) -> list[object] | None:
        """The words before the keys in a new script, or None if the trainer needs a file."""
        return None

    def unkeyed(self, settings: Settings) -> tuple[str, ...]:
        """The settings that describe the job, but for which this trainer has no key."""
        return ()

    def notes(self, changes: Changes, job: Job) -> list[str]:
        """What the launch needs besides."""
        return []
