"""Many executions of one block at once. A lane is one program, at one trip of each loop around the block."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

# A numpy scalar if every lane has the same number, or else an array with one for each lane.
Number = Any
Place = tuple[str | None, int, int]


@dataclass(slots=True)
class View:
    """A memref. `offset` counts elements from the buffer's address, and `start` to `stop` may be touched."""

    buffer: str
    space: str | None
    bits: int
    start: Number
    stop: Number
    offset: Number
    sizes: tuple[Number, ...]
    strides: tuple[Number, ...]
    # The planned buffers that it may be a view of, by address space, address and bytes. An argument has none.
    places: frozenset[Place] = frozenset()


Value = Number | View


def combine(function: Callable[..., Number], *values: Value) -> Value:
    """Apply a function to numbers, or to the corresponding numbers of views."""
    first = values[0]
    if not isinstance(first, View):
        return function(*values)
    return replace(
        first,
        start=function(*(view.start for view in values)),
        stop=function(*(view.stop for view in values)),
        offset=function(*(view.offset for view in values)),
        sizes=tuple(map(function, *(view.sizes for view in values))),
        strides=tuple(map(function, *(view.strides for view in values))),
        places=first.places.union(*(view.places for view in values)),
    )


def varies(number: Number) -> bool:
    return isinstance(number, np.ndarray)


def choose(condition: Number, if_true: Value, if_false: Value) -> Value:
    if not varies(condition):
        return if_true if condition else if_false
    return combine(lambda a, b: a if _same(a, b) else np.where(condition, a, b), if_true, if_false)


def _same(a: Number, b: Number) -> bool:
    return a is b or (not varies(a) and not varies(b) and a == b)


@dataclass(slots=True)
class Lanes:
    programs: Number  # of each lane
    parent: "Lanes | None" = None
    picks: Number = None  # each lane's place among the parent's
    values: dict[str, Value] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.programs)

    def __getitem__(self, name: str) -> Any:
        """A value by its name, or the integer that is written in a name's place."""
        if name not in self.values:
            if not name.startswith("%"):
                return np.int64(name)
            if self.parent is None:
                raise KeyError(name)
            self.values[name] = self.inherit(self.parent[name])
        return self.values[name]

    def child(self, picks: Number) -> "Lanes":
        return Lanes(self.programs[picks], self, picks)

    def inherit(self, value: Value) -> Value:
        """A value of the parent's, in these lanes."""
        return combine(lambda number: number[self.picks] if varies(number) else number, value)

    def hand_back(self, value: Value, others: Value | None) -> Value:
        """A value of the parent's that is `value` in these lanes, and `others` in the rest, if that is given."""

        def merged(new: Number, old: Number) -> Number:
            if not varies(new) and (others is None or _same(new, old)):
                return new
            assert self.parent is not None
            result = np.full(len(self.parent), 0 if others is None else old, np.result_type(new))
            result[self.picks] = new
            return result

        return combine(merged, value, value if others is None else others)
