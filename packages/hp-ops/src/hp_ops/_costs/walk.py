"""Counts how often a kernel executes each statement, over all its programs and all trips of its loops."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from hp_ops._costs.tile import Tile, as_tile


class Walk:
    """One pass through a kernel's code that stands for a whole launch.

    A loop's body runs once, with the loop's variable as an array over all trips. Each nested loop adds an axis in
    front, and the last axis is the program. A branch, or a loop whose trips differ in number, adds a boolean array that
    says where its body is executed.
    """

    def __init__(self, programs: int, contents: Mapping[str, Any]) -> None:
        self.programs = programs
        self.contents = contents  # The flat values of the integer arguments that are known or assumed, by name.
        self.flops: collections.Counter[str] = collections.Counter()
        # The elements that are loaded and stored, masked lanes included, by the argument's name.
        self.loaded: dict[str, float] = collections.defaultdict(int)
        self.stored: dict[str, float] = collections.defaultdict(int)
        self._shape: tuple[int, ...] = (programs,)
        self._conditions: list[Any] = []
        self.executions: float = programs  # Of the current statement. It is infinite where unknown data decides.

    def loop(self, *bounds: Any, **_: Any) -> Iterator[Tile]:
        """Stands for `range`."""
        tiles = [as_tile(bound) for bound in ((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3])]
        known = [tile.values() for tile in tiles if tile.values is not None]
        if len(known) < 3:
            with self._within(None):
                yield Tile((), torch.int32)
            return
        start, stop, step = known
        trips = -((start - stop) // step)
        trip = np.arange(max(int(trips.max()), 1)).reshape(-1, *[1] * len(self._shape))
        outer, self._shape = self._shape, (len(trip), *self._shape)
        with self._within(trip < trips):
            yield Tile((), torch.int32, functools.cache(lambda: start + trip * step))
        self._shape = outer

    def branches(self, condition: Any) -> Iterator[bool]:
        """The sides of an `if` to go through: one for a compile-time condition, and both for a run-time one."""
        if not isinstance(condition, Tile):
            yield bool(condition)
            return
        for side in (True, False):
            with self._within(None if condition.values is None else (condition.values() != 0) == side):
                yield side

    @contextmanager
    def _within(self, condition: Any) -> Iterator[None]:
        """Restrict the count to where `condition` holds. None is a condition that depends on unknown data."""
        outer = self.executions, self._conditions
        if condition is None or self.executions == math.inf:
            self.executions = math.inf if self.executions else 0
        elif self.executions:
            self._conditions = self._conditions if condition.all() else [*self._conditions, condition]
            active = functools.reduce(np.logical_and, self._conditions, np.asarray(True))
            self.executions = int(active.sum()) * (math.prod(self._shape) // active.size)
        yield
        self.executions, self._conditions = outer
