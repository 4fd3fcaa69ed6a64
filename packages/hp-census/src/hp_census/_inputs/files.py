"""Reads JSON and YAML files as editors save them, and quickly refuses those that cannot be a configuration.

hp-modules has a YAML reader too, which hp-census cannot import because it works alone. The two must accept and refuse
the same files, and tests-integration/test_plan_verdicts.py holds them to that.
"""

import collections
import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import yaml

from hp_census._errors import CensusError

_MOST_BYTES = 8 << 20
_MOST_VALUES = 200_000
_MOST_LEVELS = 64
_drafts: ContextVar[Mapping[str, bytes] | None] = ContextVar("drafts", default=None)


@contextlib.contextmanager
def as_if_written(drafts: Mapping[Path, bytes]) -> Iterator[None]:
    """Inside the block, `read_bytes` and `is_file` find these files, so a job can be read before it is saved."""
    token = _drafts.set({os.path.abspath(path): content for path, content in drafts.items()})
    try:
        yield
    finally:
        _drafts.reset(token)


def is_file(path: str | Path) -> bool:
    return os.path.abspath(path) in (_drafts.get() or ()) or os.path.isfile(path)


def read_bytes(path: Path) -> bytes:
    """Raises OSError, or ValueError for a file that is too large."""
    if (draft := (_drafts.get() or {}).get(os.path.abspath(path))) is not None:
        return draft
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB, which no configuration file is")
    return content


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A safe loader that gives the line of a value that does not match its type, such as the date 2026-13-45."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # PyYAML does not turn these into errors of its own.
            if not isinstance(node, yaml.ScalarNode):
                raise
            kind, line = node.tag.rpartition(":")[2], node.start_mark.line + 1
            raise ValueError(f"{node.value[:60]!r} is not a valid {kind} at line {line}") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """The keys and values of a file, which is JSON if its name says so and YAML otherwise."""
    try:
        content = read_bytes(path)
        # Bytes of a legacy code page, as in a comment, are replaced. Some Windows tools end a file with Ctrl-Z.
        text = content.decode(json.detect_encoding(content), errors="replace").removesuffix("\x1a")
        document = json.loads(text) if path.suffix.lower() == ".json" else parse_yaml(text)
    except json.JSONDecodeError as error:
        raise CensusError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}") from None
    except RecursionError:
        raise CensusError(f"{path} is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise CensusError(f"{path} cannot be read: {getattr(error, 'strerror', error)}") from None
    if not isinstance(document, dict):
        found = "is empty" if document is None else f"holds a {type(document).__name__}"
        raise CensusError(f"{path} must hold keys and values, but it {found}")
    return document


def parse_yaml(text: str) -> Any:
    """Parse one YAML document. Raises ValueError, with a reason of one line."""
    try:
        _check_events(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


def _check_events(text: str) -> None:
    """Before any value is built, refuse a document that is too large or too deep, or that gives a key twice."""
    total = 0  # The number of values so far, with every alias written out.
    sizes: dict[str | None, int] = {}  # The number of values that each anchor names.
    # For each open list or mapping: the event that began it, `total` before it, and the text of its scalar items.
    stack: list[tuple[Any, int, list[str | None]]] = [(None, 0, [])]
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.NodeEvent):
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            stack[-1][2].append(getattr(event, "value", None))
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event, total - 1, []))
            sizes[event.anchor] = _MOST_VALUES  # An alias inside the value that it names would never end.
        elif isinstance(event, yaml.CollectionEndEvent):
            start, before, items = stack.pop()
            sizes[start.anchor] = total - before
            for key, times in collections.Counter(items[::2]).items():
                if times > 1 and key is not None and key != "<<" and isinstance(event, yaml.MappingEndEvent):
                    raise ValueError(f"the key {key[:60]!r} is given twice")
        if total > _MOST_VALUES:
            raise ValueError(f"with its aliases written out it has more than {_MOST_VALUES:,} values")
        if len(stack) - 1 > _MOST_LEVELS:
            raise ValueError(f"it is nested more than {_MOST_LEVELS} levels deep")


def with_keys(document: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the document in which the dotted keys have these values."""
    result = dict(document)
    for key, value in values.items():
        *path, last = key.split(".", _MOST_LEVELS)
        section = result
        for name in path:
            section[name] = dict(section[name]) if isinstance(section.get(name), Mapping) else {}
            section = section[name]
        section[last] = value
    return result
