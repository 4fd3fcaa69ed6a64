"""Parses counts, sizes and choices as people write them. In each function, `name` is what an error calls the value."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

from hp_census._errors import CensusError

_NUMBER = r"\+?(\d{1,3}(?:[,_ ]\d{3}){1,6}|\d{1,20})(\.\d{1,20})?"
_COUNT = re.compile(rf"{_NUMBER} ?([km]?)", re.IGNORECASE)
_SIZE = re.compile(rf"{_NUMBER} ?(?:([kmgt])(i?)(b?)|(b?))", re.IGNORECASE)


def shown(value: object) -> str:
    """The value's repr, cut short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def count(name: str, value: object, *, least: int = 1, most: int) -> int:
    """Parse a whole number: 4096, "4,096", "4k" (k is 1024) or 4096.0."""
    match = _COUNT.fullmatch(str(value).strip())
    number = None if match is None else _decimal(match) * 1024 ** " km".index(match[3].lower() or " ")
    if number is None or number != int(number):
        raise CensusError(f"{name} must be a whole number such as 8 or 32k, not {shown(value)}")
    if not least <= number <= most:
        raise CensusError(f"{name} must be from {least} to {most:,}, not {int(number):,}")
    return int(number)


def number(name: str, value: object, *, least: float, most: float) -> float:
    match = re.fullmatch(_NUMBER, str(value).strip())
    found = literal(str(value)) if match is None else float(_decimal(match))  # Such as 5e-2 or .05.
    if found is None or isinstance(found, bool) or not least <= found <= most:
        raise CensusError(f"{name} must be a number from {least:,} to {most:,}, not {shown(value)}")
    return float(found)


def boolean(name: str, value: object) -> bool:
    aliases = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}
    return choice(name, value, ("true", "false"), aliases) == "true"


def items(value: object) -> list[str]:
    """The items of a list, or of a text in which commas separate them."""
    parts = value if isinstance(value, list | tuple | range) else [value]
    return [item.strip() for part in parts for item in str(part).split(",") if item.strip()]


def size(name: str, value: object) -> int:
    """Parse a size into bytes. "64G" and "64GB" mean "64GiB", as they do on a device's data sheet."""
    match = _SIZE.fullmatch(str(value).strip())
    if match is None:
        raise CensusError(f"{name} must be a size such as 64GiB, not {shown(value)}")
    nbytes = int(_decimal(match) * 1024 ** " kmgt".index((match[3] or " ").lower()))
    if nbytes == 0 or (nbytes < 4096 and not match[3] and not match[6]):
        raise CensusError(f"{name} must be above 0 and have a unit, as in 64GiB, not {shown(value)}")
    return nbytes


def choice(name: str, value: object, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    known, text = list(choices), str(value).strip().lower()
    text = (aliases or {}).get(text, text)
    if text not in known:
        raise CensusError(f"{name} must be one of {', '.join(known)}, not {shown(value)}")
    return text


def literal(text: str) -> bool | int | float | None:
    """The number or the truth value that a text spells, if any."""
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    for kind in (int, float):
        try:
            return kind(text) if math.isfinite(kind(text)) else None
        except (ValueError, OverflowError):
            continue
    return None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to append to an error message, or "" if no known word is close."""
    close = difflib.get_close_matches(word[:100].lower(), list(known), 3, 0.7)
    return f"; did you mean {' or '.join(close)}?" if close else ""


def _decimal(match: re.Match[str]) -> Decimal:
    return Decimal(re.sub(r"\D", "", match[1]) + (match[2] or ""))
