"""What is to change in a job's file, whatever its format."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

FILL_IN = "FILL_IN"  # The value of a key that only the user can give.


class Removal(enum.Enum):
    REMOVED = "removed"


REMOVED = Removal.REMOVED


class Appended(NamedTuple):
    """Items for the end of a list."""

    items: list[Any]


Edits = dict[str, Any]  # By dotted key: its new value, `REMOVED` or `Appended`.


def applied(document: Mapping[str, Any], edits: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the document with the edits. A key keeps the letter case in which the document has it."""
    result = dict(document)
    for path, value in edits.items():
        first, _, rest = path.partition(".")
        key = spelling(result, first)
        if value is REMOVED and not rest:
            result.pop(key, None)
        elif rest and (value is not REMOVED or result.get(key)):
            result[key] = applied(result.get(key) or {}, {rest: value})
        elif not rest:
            result[key] = [*(result.get(key) or ()), *value.items] if isinstance(value, Appended) else value
    return result


def spelling(keys: Iterable[Any], key: str) -> str:
    """The key as it stands among `keys`."""
    known = list(keys)
    return key if key in known else next((each for each in known if str(each).lower() == key.lower()), key)


def spliced(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """The text with each span, from a start to an end, replaced. Insertions at one place keep their order."""
    parts, done = [], 0
    for start, end, new in sorted(changes, key=lambda change: change[:2]):
        parts += [text[done:start], new]
        done = end
    return "".join(parts) + text[done:]


def line_end(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\r" if "\r" in text and "\n" not in text else "\n"
