"""Reads JSON and YAML files as editors save them, and refuses quickly those that are no configuration."""

import collections
import json
from pathlib import Path
from typing import Any

import yaml

from hp_census._errors import CensusError

MOST_BYTES = 8 << 20
_MOST_VALUES = 200_000
_MOST_LEVELS = 64


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a key that would silently override another."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not hasattr(node, "checked"):  # flattening adds the keys that `<<` merges in
            node.checked = True  # type: ignore[attr-defined]
            keys = collections.Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            for key, times in keys.items():
                if times > 1 and key != "<<":
                    raise ValueError(f"the key {key[:60]!r} is given twice")
        super().flatten_mapping(node)


def read_mapping(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        document = json.loads(text) if path.suffix.lower() == ".json" else parse_yaml(text)
    except json.JSONDecodeError as error:
        raise CensusError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}") from None
    except RecursionError:
        raise CensusError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise CensusError(f"{path} cannot be read: {error}") from None
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds a {type(document).__name__}"
        raise CensusError(f"{path} must hold keys and values, but it {found}")
    return document


def parse_yaml(text: str) -> Any:
    """Raises ValueError, with a reason of one line."""
    try:
        _measure(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise CensusError(f"{path} cannot be read: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise CensusError(f"{path} is larger than {MOST_BYTES >> 20} MiB, so it is no configuration file")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        if not encoding.startswith("utf-8"):
            raise CensusError(f"{path} is not a text file") from None
        text = content.decode(encoding, errors="replace")  # a legacy code page, in a comment or a description
    return text.removesuffix("\x1a")


def _measure(text: str) -> None:
    """Count the values that the document would have with its aliases written out, before any is built."""
    total = 0
    named: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            named[event.anchor] = _MOST_VALUES  # an alias inside what it names has no end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            named[anchor] = total - before
        total += named.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > _MOST_VALUES:
            raise ValueError(f"with its aliases written out it has more than {_MOST_VALUES:,} values")
        if len(open_collections) > _MOST_LEVELS:
            raise ValueError(f"it is nested more than {_MOST_LEVELS} levels deep")
