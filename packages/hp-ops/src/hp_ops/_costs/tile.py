"""The values that a kernel computes with while its cost is worked out."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Pointer:
    """The type of a pointer into the kernel argument of this name."""

    argument: str
    element_ty: torch.dtype


@dataclass(frozen=True, eq=False)
class Tile:
    """A `tl.tensor` with a shape and a type. Only a scalar that follows from the launch's integers has values.

    `values()` is an array with an axis for each enclosing loop (see `Walk`). A pointer's value is its offset in
    elements. Values are computed on demand, because only those that steer a loop or a branch are ever needed.
    """

    shape: tuple[int, ...]
    dtype: Any
    values: Callable[[], Any] | None = None

    def to(self, dtype: torch.dtype, bitcast: bool = False) -> "Tile":
        keeps_values = not bitcast and not self.dtype.is_floating_point
        return Tile(self.shape, dtype, self.values if keeps_values else None)

    def __getitem__(self, index: Any) -> "Tile":
        return Tile(np.broadcast_to(0, self.shape)[index].shape, self.dtype)

    def __neg__(self) -> "Tile":
        return combine(np.negative, self)

    def __invert__(self) -> "Tile":
        return combine(np.invert, self)

    def __bool__(self) -> bool:
        raise NotImplementedError("a run-time value may steer only a `for` or an `if` statement")


def as_tile(value: Any) -> Tile:
    if isinstance(value, Tile):
        return value
    dtype = torch.bool if isinstance(value, bool) else torch.float32 if isinstance(value, float) else torch.int32
    return Tile((), dtype, lambda: np.asarray(value))


def forget(value: Any) -> Any:
    """The value of a variable that a loop assigns, which differs from trip to trip in ways that are not followed."""
    return replace(as_tile(value), values=None) if isinstance(value, Tile | int | float) else value


def combine(function: Callable[..., Any], *operands: Any, dtype: Any = None) -> Tile:
    """An element-wise operation, with Triton's broadcasting. `function` computes it on numpy arrays."""
    tiles = [as_tile(operand) for operand in operands]
    shape = np.broadcast_shapes(*(tile.shape for tile in tiles))
    sources = [tile.values for tile in tiles if tile.values is not None]
    known = len(sources) == len(tiles)
    values = functools.cache(lambda: function(*(source() for source in sources))) if known else None
    return Tile(shape, dtype or promote(*operands), values)


def promote(*operands: Any) -> Any:
    """The type of a result. As in Triton, a Python number does not widen a floating tile."""
    types = [operand.dtype for operand in operands if isinstance(operand, Tile)]
    for dtype in types:
        if isinstance(dtype, Pointer):
            return dtype
    if not any(dtype.is_floating_point for dtype in types):
        types = [as_tile(operand).dtype for operand in operands]
    return functools.reduce(torch.promote_types, types)


def _define_operators() -> None:
    def method(name: str, dtype: torch.dtype | None = None, reflected: bool = False) -> Callable[[Tile, Any], Tile]:
        function = getattr(operator, f"__{name}__")
        return lambda tile, other: combine(function, *((other, tile) if reflected else (tile, other)), dtype=dtype)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"):
        setattr(Tile, f"__{name}__", method(name))
        setattr(Tile, f"__r{name}__", method(name, reflected=True))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Tile, f"__{name}__", method(name, torch.bool))


_define_operators()
