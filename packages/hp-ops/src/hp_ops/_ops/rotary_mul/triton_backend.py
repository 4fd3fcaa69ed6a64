"""A program loads a tile of the tables once, and rotates every head that shares it."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE, unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import PLANS, Tile, ceil_div, grid, row_tile

_launch = Launcher(f"{__package__}.triton_kernels")
# Heads are dealt out to keep cores busy, but a task keeps enough of them to make its table loads a small share.
_MIN_SHARE = 16

_Sizes = tuple[int, ...]


class _Plan(NamedTuple):
    programs: int
    tile: Tile
    integers: _Sizes  # The kernel's strides and counts, in its order.


def _leading(values: _Sizes, fill: int) -> _Sizes:
    """The three sizes or strides before the last axis, with `fill` for the axes that a tensor lacks."""
    return (fill,) * (4 - len(values)) + values[:-1]


@functools.lru_cache(PLANS)
def _plan(chip: Chip, element_size: int, shape: _Sizes, table_shape: _Sizes, *strides: _Sizes) -> _Plan:
    """Arrange x as `[outer, inner, rows, features]`, and cut it into tasks. `strides` are of x, cos, sin and out."""
    sizes, table_sizes, pairs = _leading(shape, 1), _leading(table_shape, 1), table_shape[-1] // 2
    x, cos, sin, out = (_leading(each, 0) for each in strides)
    cos, sin = (tuple(table[axis] if table_sizes[axis] > 1 else 0 for axis in range(3)) for table in (cos, sin))
    varies = [bool(cos[axis] or sin[axis]) for axis in range(3)]
    rows = max(range(3), key=lambda axis: (varies[axis], sizes[axis]))
    outer, inner = sorted((axis for axis in range(3) if axis != rows), key=lambda axis: (not varies[axis], sizes[axis]))
    far_apart = max(each[rows] for each in (x, cos, sin, out)) > MAX_ROW_STRIDE
    tile = row_tile(chip, pairs, 40 + 8 * element_size, max_rows=1 if far_apart else 64)
    tiles = ceil_div(sizes[rows], tile.rows) * ceil_div(pairs, tile.columns)

    # `sharing` consecutive slabs have the same tables; a task takes `share` of them.
    sharing = 1 if varies[inner] else sizes[inner] * (1 if varies[outer] else sizes[outer])
    families = sizes[outer] * sizes[inner] // sharing
    splits = max(min(chip.vector_cores // (tiles * families), sharing // _MIN_SHARE), 1)
    share = ceil_div(sharing, splits)
    tasks = tiles * families * ceil_div(sharing, share)
    ordered = [each[axis] for each in (x, cos, sin, out) for axis in (outer, inner, rows)]
    return _Plan(grid(chip, tasks), tile, (*ordered, tasks, sizes[inner], sizes[rows], pairs, sharing, share))


def _prepare(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> tuple[_Plan, tuple[Any, ...]]:
    """Copy the features that pass through, and return the plan and the kernel's arguments for the others."""
    shape, table_shape = x.shape, cos.shape
    if table_shape[-1] < shape[-1]:
        out[..., table_shape[-1] :] = x[..., table_shape[-1] :]
    strides = x.stride(), cos.stride(), sin.stride(), out.stride()
    if len(shape) > 4 or strides[0][-1] != 1 or strides[1][-1] != 1 or strides[2][-1] != 1:
        x, cos, sin = (unit_stride(tensor).expand(*shape[:-1], -1) for tensor in (x, cos, sin))
        if len(shape) > 4:
            x, cos, sin, out = (tensor.flatten(0, -4) for tensor in (x, cos, sin, out))
        shape, table_shape, strides = x.shape, cos.shape, (x.stride(), cos.stride(), sin.stride(), out.stride())
    plan = _plan(chip_of(x), x.element_size(), shape, table_shape, *strides)
    return plan, (x, cos, sin, out, *plan.integers)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, out: Tensor, transposed: bool = False) -> None:
    if cos.shape[-1] == 0:
        out.copy_(x)
        return
    (programs, tile, _), arguments = _prepare(x, cos, sin, out)
    _launch(
        "rotate", programs, *arguments, ROWS=tile.rows, PAIRS=tile.columns, INTERLEAVE=interleave, TRANSPOSED=transposed
    )


def _rotate_both(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleave: bool, query_out: Tensor, key_out: Tensor,
    transposed: bool = False,
) -> None:  # fmt: skip
    if cos.shape[-1] == 0:
        query_out.copy_(query)
        key_out.copy_(key)
        return
    first, first_arguments = _prepare(query, cos, sin, query_out)
    second, second_arguments = _prepare(key, cos, sin, key_out)
    _launch(
        "rotate_both", max(first.programs, second.programs), *first_arguments, *second_arguments,
        ROWS=first.tile.rows, PAIRS=first.tile.columns, K_ROWS=second.tile.rows, K_PAIRS=second.tile.columns,
        INTERLEAVE=interleave, TRANSPOSED=transposed,
    )  # fmt: skip


rotary_mul_forward, rotary_mul_backward = _rotate, functools.partial(_rotate, transposed=True)
rotary_mul_qk_forward, rotary_mul_qk_backward = _rotate_both, functools.partial(_rotate_both, transposed=True)
