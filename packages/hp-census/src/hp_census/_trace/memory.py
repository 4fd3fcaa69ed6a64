"""The record of a trace. Its clock ticks once for each allocation, since only an allocation can set a peak."""

import enum
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

NEVER = sys.maxsize


class Role(enum.Enum):
    PARAMETER = "parameters"
    OPTIMIZER = "optimizer_state"
    GRADIENT = "gradients"
    SAVED = "saved_activations"
    GATHERED = "gathered_parameters"
    TEMPORARY = "temporaries"
    OTHER = "buffers_and_inputs"


class Place(NamedTuple):
    module: str
    operator: str


@dataclass(slots=True, eq=False)
class Block:
    """One storage, alive at the ticks `born <= tick < died`."""

    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    maker: Place
    born: int
    died: int = NEVER
    role: Role = Role.TEMPORARY
    holder: Place | None = None  # what saved it for backward
    constant: bool = False  # made from no weight and no input

    def alive_at(self, tick: int) -> bool:
        return self.born <= tick < self.died


@dataclass
class Pattern:
    """The blocks that live and die inside one layer. Its backward begins at tick `turn` and ends at `length`."""

    layer: str
    blocks: list[Block]
    turn: int
    length: int


@dataclass
class Repeat:
    """A pattern as played by another layer, with the ticks at which its two passes begin."""

    pattern: Pattern
    layer: str
    forward: int
    backward: int | None = None

    def rename(self, place: Place) -> Place:
        inside = f"{place.module}.".startswith(f"{self.pattern.layer}.")
        return Place(self.layer + place.module[len(self.pattern.layer) :], place.operator) if inside else place

    def local_tick(self, tick: int) -> int | None:
        """The pattern's tick at this tick of the step. Between the passes it is None."""
        if tick < self.forward + self.pattern.turn:
            return tick - self.forward
        if self.backward is None or tick < self.backward:
            return None
        return tick - self.backward + self.pattern.turn

    def alive_at(self, tick: int) -> Iterator[Block]:
        local = self.local_tick(tick)
        if local is not None and not 0 <= local < self.pattern.length:
            return
        for block in self.pattern.blocks:
            if block.role is Role.SAVED if local is None else block.alive_at(local):
                holder = block.holder and self.rename(block.holder)
                yield replace(block, maker=self.rename(block.maker), holder=holder)


@dataclass
class Ledger:
    clock: int = 0
    blocks: list[Block] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)
    _backdated: dict[Block, int] = field(default_factory=dict)

    def open(self, nbytes: int, shape: tuple[int, ...], dtype: torch.dtype, maker: Place) -> Block:
        block = Block(nbytes, shape, dtype, maker, self.advance(1))
        self.blocks.append(block)
        return block

    def close(self, block: Block) -> None:
        block.died = min(block.died, self._backdated.pop(block, self.clock))

    def advance(self, ticks: int) -> int:
        """Move the clock on, and return where it was."""
        self._backdated.clear()
        self.clock += ticks
        return self.clock - ticks

    def backdate(self, block: Block, tick: int) -> None:
        """If the block is freed before anything more is allocated, the real run had freed it by `tick`."""
        self._backdated[block] = max(tick, block.born)

    def alive_at(self, tick: int) -> Iterator[Block]:
        yield from (block for block in self.blocks if block.alive_at(tick))
        for repeat in self.repeats:
            yield from repeat.alive_at(tick)

    def maker_at(self, tick: int) -> Place | None:
        """What allocates at this tick."""
        for repeat in self.repeats:
            local = repeat.local_tick(tick)
            if local is not None and 0 <= local < repeat.pattern.length:
                for block in repeat.pattern.blocks:
                    if block.born == local:
                        return repeat.rename(block.maker)
        return next((block.maker for block in reversed(self.blocks) if block.born == tick), None)

    def totals(self, rounded: Callable[[int], int]) -> list[int]:
        """The bytes alive at each tick."""
        changes = _changes(self.blocks, self.clock, rounded)
        by_pattern: dict[int, list[int]] = {}
        for repeat in self.repeats:
            pattern = repeat.pattern
            if id(pattern) not in by_pattern:
                by_pattern[id(pattern)] = _changes(pattern.blocks, pattern.length, rounded)
            inner = by_pattern[id(pattern)]
            # What the forward frees after its last allocation is gone at once, not when the backward begins.
            late = sum(rounded(b.nbytes) for b in pattern.blocks if b.died == pattern.turn and b.role is not Role.SAVED)
            _add(changes, repeat.forward, [*inner[: pattern.turn], -late])
            if repeat.backward is not None:
                _add(changes, repeat.backward, [inner[pattern.turn] + late, *inner[pattern.turn + 1 :]])
        return list(itertools.accumulate(changes[:-1]))


def _changes(blocks: list[Block], length: int, rounded: Callable[[int], int]) -> list[int]:
    changes = [0] * (length + 1)
    for block in blocks:
        size = rounded(block.nbytes)
        changes[block.born] += size
        changes[min(block.died, length)] -= size
    return changes


def _add(changes: list[int], start: int, more: list[int]) -> None:
    stop = start + len(more)
    changes[start:stop] = map(int.__add__, changes[start:stop], more)
