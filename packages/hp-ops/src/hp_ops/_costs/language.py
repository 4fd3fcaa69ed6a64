"""Stands in for `triton.language`. A function that is missing here is an AttributeError, never a cost of zero."""

import builtins
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import bfloat16, float16, float32, int8, int16, int32, int64  # noqa: F401

from hp_ops._costs.tile import Tile, as_tile, combine, promote
from hp_ops._costs.walk import Walk

walks: list[Walk] = []  # The last one is in progress.
tensor = Tile


class PropagateNan:
    ALL = NONE = None


def constexpr(value: Any) -> Any:
    """A number that also has Triton's attribute `value`."""
    return type("constexpr", (float if isinstance(value, float) else int,), {"value": value})(value)


def program_id(axis: int) -> Tile:
    programs = walks[-1].programs
    return Tile((), int32, lambda: np.arange(programs))


def num_programs(axis: int) -> int:
    return walks[-1].programs


def range(*bounds: Any, **options: Any) -> Iterator[Tile]:
    return walks[-1].loop(*bounds)


static_range = builtins.range


def load(pointer: Tile, mask: Any = None, other: Any = None, **_: Any) -> Tile:
    walk, name, offsets = walks[-1], pointer.dtype.argument, pointer.values
    shape = _access(walk.loaded, pointer, mask)
    if offsets is None or mask is not None or name not in walk.contents:
        return Tile(shape, pointer.dtype.element_ty)
    # A trip that is not executed may point anywhere, so offsets are clipped.
    return Tile(shape, pointer.dtype.element_ty, lambda: np.take(walk.contents[name], offsets(), mode="clip"))


def store(pointer: Tile, value: Any, mask: Any = None, **_: Any) -> None:
    _access(walks[-1].stored, pointer, mask)


def atomic_add(pointer: Tile, value: Any, mask: Any = None, **_: Any) -> None:
    load(pointer, mask)
    store(pointer, value, mask)


def _access(elements: dict[str, float], pointer: Tile, mask: Any) -> tuple[int, ...]:
    shape = np.broadcast_shapes(pointer.shape, () if mask is None else as_tile(mask).shape)
    walk, lanes = walks[-1], math.prod(shape)
    elements[pointer.dtype.argument] += walk.executions * lanes
    walk.busiest_elements += walk.busiest * lanes
    walk.total_bytes += walk.total * lanes * pointer.dtype.element_ty.itemsize
    return shape


def dot(left: Tile, right: Tile, acc: Tile | None = None, input_precision: str = "tf32") -> Tile:
    walk = walks[-1]
    if walk.executions == math.inf:
        raise NotImplementedError("data decides how often it multiplies, so its module needs `assumed_contents`")
    plain = left.dtype != float32 or input_precision == "ieee"
    precision = str(left.dtype).removeprefix("torch.") if plain else input_precision
    walk.flops[precision] += 2 * int(walk.executions) * math.prod(left.shape) * right.shape[-1]
    walk.busiest_products = builtins.max(walk.busiest_products, walk.busiest)
    return Tile((*left.shape[:-1], right.shape[-1]), float32)


def arange(start: int, end: int) -> Tile:
    return Tile((end - start,), int32)


def zeros(shape: Any, dtype: torch.dtype) -> Tile:
    return Tile(tuple(shape), dtype)


def full(shape: Any, value: Any, dtype: torch.dtype) -> Tile:
    return zeros(shape, dtype)


def cast(value: Any, dtype: torch.dtype) -> Tile:
    return as_tile(value).to(dtype)


def cdiv(count: Any, size: Any) -> Any:
    return (count + size - 1) // size


def where(condition: Any, chosen: Any, otherwise: Any) -> Tile:
    return combine(np.where, condition, chosen, otherwise, dtype=promote(chosen, otherwise))


def _extreme(function: Any, left: Any, right: Any, propagate_nan: None = None) -> Tile:
    return combine(function, left, right)


def _same_shape(tile: Any, axis: int = 0, reverse: bool = False) -> Tile:
    return Tile(as_tile(tile).shape, as_tile(tile).dtype)


def _reduce(tile: Tile, axis: int | None = None) -> Tile:
    return Tile(() if axis is None else tuple(np.delete(tile.shape, axis).tolist()), tile.dtype)


minimum, maximum = functools.partial(_extreme, np.minimum), functools.partial(_extreme, np.maximum)
abs = cumsum = erf = exp = log = rsqrt = sqrt = _same_shape
max = min = sum = _reduce


def reshape(tile: Tile, shape: Any) -> Tile:
    return Tile(tuple(shape), tile.dtype)


def trans(tile: Tile) -> Tile:
    return Tile((*tile.shape[:-2], tile.shape[-1], tile.shape[-2]), tile.dtype)


def split(tile: Tile) -> tuple[Tile, Tile]:
    return Tile(tile.shape[:-1], tile.dtype), Tile(tile.shape[:-1], tile.dtype)


def interleave(even: Tile, odd: Tile) -> Tile:
    return Tile((*even.shape[:-1], 2 * even.shape[-1]), even.dtype)
