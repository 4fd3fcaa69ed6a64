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
        # How often the current statement is executed, in all and by the busiest program, if each loop that unknown
        # data steers makes one trip and each such branch takes both sides.
        self.total, self.busiest, self._is_steered_by_data = programs, 1, False
        self.busiest_elements = self.total_bytes = self.busiest_products = 0  # See `Extent`.

    @property
    def executions(self) -> float:
        """Of the current statement. It is infinite where unknown data decides."""
        return math.inf if self._is_steered_by_data and self.total else self.total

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
        outer = self.total, self.busiest, self._is_steered_by_data, self._conditions
        if condition is None:
            self._is_steered_by_data = True
        elif self.total:
            self._conditions = self._conditions if condition.all() else [*self._conditions, condition]
            active = functools.reduce(np.logical_and, self._conditions, np.ones(1, bool))
            by_program = active.reshape(-1, active.shape[-1]).sum(0)  # It has one entry if all programs agree.
            self.total = int(by_program.sum()) * (math.prod(self._shape) // active.size)
            self.busiest = int(by_program.max()) * (math.prod(self._shape[:-1]) * len(by_program) // active.size)
        yield
        self.total, self.busiest, self._is_steered_by_data, self._conditions = outer
