"""A program loads a tile of the tables once, and rotates every head that shares it."""

import functools

from torch import Tensor

from hp_ops._core.cann import cann_in_force, version_key
from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE, unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import PLANS, Tile, ceil_div, grid, row_tile

_launch = Launcher(f"{__package__}.triton_kernels")
# Heads are dealt out to keep cores busy, but a task keeps enough of them to make its table loads a small share.
_MIN_SHARE = 16

_Sizes = tuple[int, ...]


def _leading(values: _Sizes, fill: int) -> _Sizes:
    """The three sizes or strides before the last axis, with `fill` for the axes that a tensor lacks."""
    return (fill,) * (4 - len(values)) + values[:-1]


def _tasks(
    chip: Chip, element_size: int, shape: _Sizes, table_shape: _Sizes, *strides: _Sizes
) -> tuple[Tile, int, _Sizes]:
    """Arrange x as `[outer, inner, rows, features]`, and cut it into tasks.

    `strides` are those of x, cos, sin and out. Returns the tile, the programs, and the kernel's strides and counts.
    """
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
    return (tile, grid(chip, tasks), (*ordered, tasks, sizes[inner], sizes[rows], pairs, sharing, share))


@functools.lru_cache(PLANS)
def _plan(
    chip: Chip, table_shape: _Sizes, cos: _Sizes, sin: _Sizes, *layouts: tuple[int, _Sizes, _Sizes, _Sizes]
) -> tuple[int, list[_Sizes], dict[str, int]] | None:
    """The programs, the integers for each tensor and the tile sizes, or None if the kernel cannot take these layouts.

    cos and sin are strides. A layout is a tensor's element size, its shape, its strides and those of its result.
    """
    if cos[-1] != 1 or sin[-1] != 1 or any(len(shape) > 4 or x[-1] != 1 for _, shape, x, _ in layouts):
        return None
    each = [_tasks(chip, size, shape, table_shape, x, cos, sin, out) for size, shape, x, out in layouts]
    tiles, programs, integers = zip(*each, strict=True)
    sizes = [size for tile in tiles for size in tile]
    return max(programs), list(integers), dict(zip(("ROWS", "PAIRS", "K_ROWS", "K_PAIRS"), sizes, strict=False))


def _needs_strided_loads(x: Tensor) -> bool:
    """CANN 9.0's compiler for the 950 crashes when a tile of several rows is split into the halves of its pairs."""
    return chip_of(x).generation == "950" and version_key(cann_in_force()) < (9, 1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, out: Tensor, transposed: bool = False) -> None:
    shape, table_shape = x.shape, cos.shape
    if table_shape[-1] < shape[-1]:
        out[..., table_shape[-1] :] = x[..., table_shape[-1] :]
    if table_shape[-1] == 0:
        return
    plan = _plan(chip_of(x), table_shape, cos.stride(), sin.stride(), (x.itemsize, shape, x.stride(), out.stride()))
    if plan is None:
        tensors = [unit_stride(tensor[..., : table_shape[-1]]).expand(*shape[:-1], -1) for tensor in (x, cos, sin, out)]
        x, cos, sin, out = [tensor.flatten(0, -4) for tensor in tensors] if len(shape) > 4 else tensors
        _rotate(x, cos, sin, interleave, out, transposed)
        return
    programs, (integers,), tile = plan
    _launch(
        "rotate", programs, x, cos, sin, out, *integers,
        **tile, INTERLEAVE=interleave, STRIDED=interleave and _needs_strided_loads(x), TRANSPOSED=transposed,
    )  # fmt: skip


def _rotate_both(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, interleave: bool, query_out: Tensor, key_out: Tensor,
    transposed: bool = False,
) -> None:  # fmt: skip
    query_shape, key_shape, table_shape = query.shape, key.shape, cos.shape
    width = table_shape[-1]
    plan = None if width == 0 else _plan(
        chip_of(query), table_shape, cos.stride(), sin.stride(),
        (query.itemsize, query_shape, query.stride(), query_out.stride()),
        (key.itemsize, key_shape, key.stride(), key_out.stride()),
    )  # fmt: skip
    if plan is None:
        _rotate(query, cos, sin, interleave, query_out, transposed)
        _rotate(key, cos, sin, interleave, key_out, transposed)
        return
    if width < query_shape[-1]:
        query_out[..., width:] = query[..., width:]
    if width < key_shape[-1]:
        key_out[..., width:] = key[..., width:]
    programs, (query_integers, key_integers), tiles = plan
    _launch(
        "rotate_both", programs, query, cos, sin, query_out, *query_integers, key, cos, sin, key_out, *key_integers,
        **tiles, INTERLEAVE=interleave, STRIDED=interleave and _needs_strided_loads(query), TRANSPOSED=transposed,
    )  # fmt: skip


rotary_mul_forward, rotary_mul_backward = _rotate, functools.partial(_rotate, transposed=True)
rotary_mul_qk_forward, rotary_mul_qk_backward = _rotate_both, functools.partial(_rotate_both, transposed=True)
