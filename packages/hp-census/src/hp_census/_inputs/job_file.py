"""Reads a trainer's file so that no key is overlooked: each is priced, known to be harmless, or listed as unpriced."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hp_census._errors import CensusError
from hp_census._inputs import parsing
from hp_census._inputs.job import read_setting
from hp_census._inputs.redaction import variable_value, without_secrets
from hp_census._inputs.scripts.script import Script, Unknown, known

OFF = ("false", "off", "none", "0")
# These keys name a model or data, and a reader needs to know no more than that they are given.
_NAMES = re.compile(r"(.*[._])?(model|path|datasets?|dataset_name|files|dir|adapters|from_checkpoint)")


class Launch(NamedTuple):
    """The files that --deepspeed and --accelerate name."""

    deepspeed: str | None = None
    accelerate: str | None = None
    accelerate_keys: Mapping[str, Any] | None = None  # What a script's `accelerate launch` changes in that config.


NO_FILES = Launch()


class Checkpoint(NamedTuple):
    """What the model's config says that a trainer's defaults depend on."""

    dtype: str = "bfloat16"
    has_vision: bool = False
    has_audio: bool = False
    model_type: str = ""
    has_experts: bool = False
    layers: int = 0  # These numbers are 0 where the config does not give them.
    heads: int = 0
    key_heads: int = 0
    vocabulary: int = 0
    has_router_loss: bool = False  # Whether it gives the routers' balancing loss a weight.
    is_hybrid: bool = False  # Whether some layers are of another kind than full or sliding attention.


@dataclass
class JobFile:
    """A document whose keys are ticked off as they are read. Keys are dotted paths, in any letter case.

    A reader calls `read` or `take` for what it prices and `ignore` for what cannot change memory. `finish` then lists
    every other key in `unpriced`, so a key that a later release of the trainer adds is never passed over.
    """

    path: Path
    document: Mapping[str, Any]
    overridden: Mapping[str, Any]  # The settings that flags give. The file's values for those are ticked off unread.
    launch: Launch = NO_FILES
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    script: Script | None = None  # The shell script from which the document comes.

    def __post_init__(self) -> None:
        self.model: str | None = None
        self.config_changes: dict[str, Any] = {}  # What --set would be given, with None for no change.
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []
        self.unpriced: list[str] = []
        self.savings: list[str] = []
        self.search_keys: dict[str, str] = {}  # The key of each setting that a search may change.
        self._handled: list[str] = []

    @property
    def places(self) -> tuple[Path, ...]:
        """The files beside which a relative path may start."""
        return (self.path,) if self.script is None else self.script.places

    def peek(self, key: str) -> Any:
        """The key's value, or None if it is missing. The key is not ticked off."""
        value: Any = self.document
        parts = key.split(".")
        for depth, part in enumerate(parts):
            if value is None:
                return None
            if not isinstance(value, Mapping):
                section = ".".join(parts[:depth])
                raise CensusError(f"{self.path}: {section} must hold keys such as {part}, not {parsing.shown(value)}")
            value = value.get(part, next((item for name, item in value.items() if str(name).lower() == part), None))
        if isinstance(value, Unknown):
            return value if _NAMES.fullmatch(key) else known(value, f"{self.path}: {key}")
        return value.strip() if isinstance(value, str) else value

    def take(self, *keys: str) -> Any:
        """Tick off several spellings of one key, and return the value of the first that the file has."""
        self.ignore(*keys)
        return next((value for value in map(self.peek, keys) if value is not None), None)

    def parse(self, setting: str, *keys: str) -> Any:
        """Like `take`, but checks the value as that of one of `Job`'s fields. "auto" counts as missing."""
        self.ignore(*keys)
        for key in keys:
            value = self.peek(key)
            if value is not None and str(value).lower() != "auto":
                return read_setting(setting, value, f"{self.path}: {key}")
        return None

    def read(self, setting: str, *keys: str) -> None:
        """Give one of `Job`'s fields the value of the first of the keys that the file has."""
        self.ignore(*keys)
        if setting not in self.overridden and (value := self.parse(setting, *keys)) is not None:
            self.settings[setting] = value

    def is_on(self, key: str) -> bool:
        """Tick off a switch, and say whether it is on."""
        value = self.take(key)
        return value is not None and parsing.boolean(f"{self.path}: {key}", value)

    def switch(self, key: str) -> bool | None:
        """Like `is_on`, but None for a switch that is missing or "auto"."""
        value = self.take(key)
        return None if value is None or str(value).lower() == "auto" else self.is_on(key)

    def ignore(self, *patterns: str) -> None:
        """Tick off the keys that match a glob, with all keys below them."""
        self._handled += patterns

    def assume(self, key: str, values: Collection[str] = OFF) -> None:
        """Tick off a key only if it has one of the values that the census prices."""
        if str(self.peek(key)).lower() in values:
            self.ignore(key)

    def read_model(self, *keys: str) -> None:
        self.model = self.find_model(*keys) or self.model

    def find_model(self, *keys: str) -> str | None:
        """Like `take`, for a model's name. A relative path is looked for beside the file first."""
        if not isinstance(name := self.take(*keys), str) or not name:
            return None
        if isinstance(name, Unknown):
            return name
        beside = (place.parent / os.path.expanduser(name.replace("\\", "/")) for place in self.places)
        return next((str(path) for path in beside if os.path.exists(path)), name)

    def leaves(self, section: str = "") -> Iterator[tuple[str, Any]]:
        """Each key under `section` that has a value and is not ticked off yet, as the file spells it."""
        for key, value in _leaves(self.document, ""):
            name = f"{key.lower()}."
            is_handled = any(fnmatch.fnmatchcase(name, f"{pattern}.*") for pattern in self._handled)
            if not is_handled and (not section or name.startswith(f"{section}.")):
                yield key, value

    def finish(self) -> dict[str, Any]:
        """The fields of `Job` that the file gives."""
        items = [*self.unpriced, *(f"{key}: {_written(key, value)}" for key, value in self.leaves())]
        items += self.script.unpriced if self.script else ()
        unpriced = (type(item)(without_secrets(item)) for item in items)
        return {
            **self.settings,
            "notes": tuple(self.notes),
            "unpriced": tuple(unpriced),
            "savings": tuple(self.savings),
        }


def _leaves(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """A section with `enabled: false` has no effect, whatever else it holds."""
    if prefix and any(str(section.get(switch, True)).lower() in OFF for switch in ("enabled", "enable")):
        return
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value not in (None, [], ""):
            yield f"{prefix}{name}", value


def _written(key: str, value: object) -> str:
    if key.lower().startswith("env."):
        return variable_value(value)
    if isinstance(value, list) and len(value) == 1:  # A command line cannot tell a list of one from its item.
        return _written(key, value[0])
    return str(value).lower() if isinstance(value, bool) else parsing.shown(value).strip("'")
