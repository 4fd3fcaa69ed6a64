"""The calls of attention that one row's queries from `start` to `stop` take. Tokens count from the row's start."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple


class Call(NamedTuple):
    """In a causal call the last query stands at the last key. Queries with no keys get zeros."""

    queries: slice
    keys: slice
    boundaries: list[int] | None = None  # from the first of its tokens
    is_masked: bool = True
    is_causal: bool = True


def packed_calls(
    start: int, stop: int, boundaries: Sequence[int] | None, offset: int, window: int | None
) -> list[Call]:
    """The first sample may have earlier keys. Those after it have none, and share a call.

    `boundaries` count through all rows, and have this one's start at `offset`.
    """
    first, inner = 0, []
    if boundaries is not None:
        after = bisect_right(boundaries, offset + start)
        first = boundaries[after - 1] - offset
        inner = [each - offset for each in boundaries[after : bisect_left(boundaries, offset + stop)]]
    if not inner:
        return [_causal(start, stop, first, window)]
    rest = slice(inner[0], stop)
    return [_causal(start, rest.start, first, window), Call(rest, rest, [each - rest.start for each in (*inner, stop)])]


def padded_calls(start: int, stop: int, first: int, end: int, window: int | None) -> list[Call]:
    """The row's keys from `first` to `end` are seen, and all others are padding.

    Padding after them sees them all, or with a window, the last few for a while. Only those few need the mask.
    """
    blind = end if first == end else stop if window is None else end + window - 1
    before, real, after = (min(max(each, start), stop) for each in (first, end, blind))
    if window is None:
        tail = Call(slice(real, after), slice(first, end), is_masked=False, is_causal=False)
    else:
        tail = _causal(real, after, first, window)
    calls = [
        Call(slice(start, before), slice(start, start)),
        _causal(before, real, first, window)._replace(is_masked=False),
        tail,
        Call(slice(after, stop), slice(start, start)),
    ]
    return [call for call in calls if call.queries.start < call.queries.stop]


def _causal(start: int, stop: int, first: int, window: int | None) -> Call:
    return Call(slice(start, stop), slice(first if window is None else max(first, start - window + 1), stop))
