"""Reading a YAML file that may be anything: too large, too deep, or an alias bomb."""

import json
import os
from typing import Any

import yaml

MAX_BYTES = 8 << 20
MAX_VALUES = 200_000  # counted as if every alias were written out
MAX_DEPTH = 64

_ADVICE = {
    "alias": "A pattern that starts with * must be in quotes.",
    "cannot start any token": "Indent with spaces, not tabs, and put a value that starts with a symbol in quotes.",
}
# These often come along when a plan is copied from a web page.
_PASTED = {
    "\N{NO-BREAK SPACE}": "It holds a no-break space, which YAML does not take for a space.",
    "```": "Remove the Markdown fence (```) around it.",
}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    """The file's one document, in plain Python types. hp-census's reader must accept and refuse the same files."""
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    # Bytes of a legacy code page, as in a comment, are replaced. Some Windows tools end a file with Ctrl-Z.
    text = content.decode(json.detect_encoding(content), errors="replace").removesuffix("\x1a")
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        _check_events(text)
        return yaml.load(text, _Loader)
    except (LookupError, AttributeError) as error:  # PyYAML raises these for a value such as `!!bool maybe`.
        raise ValueError(f"{os.fspath(path)} cannot be read as YAML: a value does not match its !! tag") from error
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).replace('in "<unicode string>", ', "at ")
        if isinstance(error, yaml.YAMLError):
            causes = [advice for pasted, advice in _PASTED.items() if pasted in text]
            causes += [advice for symptom, advice in _ADVICE.items() if symptom in reason]
            reason = "\n".join([reason, *causes])
        raise ValueError(f"{os.fspath(path)} cannot be read as YAML: {reason}") from error


def _check_events(text: str) -> None:
    """Measure the document before anything is built from it, and refuse a key that would silently override another."""
    values = 0
    sizes: dict[str, int] = {}
    stack: list[_Collection] = []
    for event in yaml.parse(text, _Loader):
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.NodeEvent) and stack:
            stack[-1].add(event, line)
        if isinstance(event, yaml.AliasEvent):
            if any(collection.anchor == event.anchor for collection in stack):
                raise ValueError(f"the alias at line {line} is inside the value that it names")
            values += sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Collection(event, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            if closed.anchor is not None:
                sizes[closed.anchor] = values - closed.values_before
        if values > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values once its aliases are written out")
        if len(stack) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep at line {line}")


class _Collection:
    """A mapping or a list that the parser has opened and not yet closed."""

    def __init__(self, start: yaml.CollectionStartEvent, values_before: int) -> None:
        self.anchor, self.values_before = start.anchor, values_before
        self._is_mapping = isinstance(start, yaml.MappingStartEvent)
        self._items = 0
        self._keys: set[str] = set()

    def add(self, event: yaml.NodeEvent, line: int) -> None:
        if self._is_mapping and self._items % 2 == 0 and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
            if event.value in self._keys:
                raise ValueError(f"the key {event.value!r} is given twice, the second time at line {line}")
            self._keys.add(event.value)
        self._items += 1
