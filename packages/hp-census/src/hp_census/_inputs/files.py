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
    """Refuses a key that would silently override another, and names a value that is not of its type."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML lets Python's own errors through
            if not isinstance(node, yaml.ScalarNode):
                raise
            kind, line = node.tag.rpartition(":")[2], node.start_mark.line + 1
            raise ValueError(f"{node.value[:60]!r} is no {kind} at line {line}") from None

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
    if _is_too_deep(document):
        raise CensusError(f"{path} is nested too deeply")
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


def _is_too_deep(document: Any) -> bool:
    """Python reads deeper files than it can copy."""
    level = [document]
    for _ in range(_MOST_LEVELS):
        parts = (value.values() if isinstance(value, dict) else value for value in level)
        level = [item for part in parts for item in part if isinstance(item, dict | list)]
    return bool(level)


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
