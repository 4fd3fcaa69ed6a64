"""Reading the value of `activation_budget`."""

import re
from decimal import Decimal
from typing import Literal

Limit = int | Literal["auto"]

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([KMGT])(?:i?B)?|(B))?", re.IGNORECASE | re.ASCII)
_FEWEST_BYTES = 4096  # A smaller number without a unit was surely meant to have one.


def parse_limit(value: object) -> Limit | None:
    """Bytes, "auto" or None. As on a device's data sheet, "20G" and "20GB" mean "20GiB"."""
    if value is None:
        return None
    advice = f"activation_budget must be a number of bytes, a size such as '20GiB', or 'auto', not {value!r}"
    if isinstance(value, bool) or not isinstance(value, (int, float, str)):
        raise TypeError(advice)
    text = str(value).strip()
    if text.lower() == "auto":
        return "auto"
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(advice)
    number, prefix, unit = Decimal(match[1]), match[2], match[3]
    if not prefix and not unit and 0 < number < _FEWEST_BYTES:
        raise ValueError(f"activation_budget of {value!r} would be so many bytes: give a unit, as in '{text}GiB'")
    return int(number * 1024 ** " KMGT".index((prefix or " ").upper()))
