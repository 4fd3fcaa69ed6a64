"""A program loads a tile of the tables once, and rotates every head that shares it."""

from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE, unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile

_launch = Launcher(f"{__package__}.triton_kernels")
# Heads are dealt out to keep cores busy, but a task keeps enough of them to make its table loads a small share.
_MIN_SHARE = 16


def _arrange(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> list[Tensor]:
    """All four as `[outer, inner, rows, features]`, with the axes that the tables are broadcast over first."""
    tables = [unit_stride(table).expand(*x.shape[:-1], -1) for table in (cos, sin)]
    tensors = [
        tensor.flatten(0, -4) if x.dim() > 4 else tensor[(None,) * (4 - x.dim())] for tensor in (x, *tables, out)
    ]
    x, cos, sin, _ = tensors
    varies = [x.shape[axis] > 1 and bool(cos.stride(axis) or sin.stride(axis)) for axis in range(3)]
    rows = max(range(3), key=lambda axis: (varies[axis], x.shape[axis]))
    outer, inner = sorted(
        (axis for axis in range(3) if axis != rows), key=lambda axis: (not varies[axis], x.shape[axis])
    )
    return [tensor.permute(outer, inner, rows, 3) for tensor in tensors]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, transposed: bool, out: Tensor) -> None:
    width = cos.shape[-1]
    if width < x.shape[-1]:
        out[..., width:] = x[..., width:]
    if width == 0:
        return
    x, cos, sin, out = tensors = _arrange(unit_stride(x), cos, sin, out)
    (outer, inner, rows, _), chip = x.shape, chip_of(x)
    far_apart = max(tensor.stride(2) for tensor in tensors) > MAX_ROW_STRIDE
    tile = row_tile(chip, width // 2, 40 + 8 * x.element_size(), max_rows=1 if far_apart else 64)
    tiles = ceil_div(rows, tile.rows) * ceil_div(width // 2, tile.columns)

    def is_broadcast(axis: int) -> bool:
        return x.shape[axis] == 1 or not (cos.stride(axis) or sin.stride(axis))

    # `sharing` consecutive slabs have the same tables; a task takes `share` of them.
    sharing = (outer * inner if is_broadcast(0) else inner) if is_broadcast(1) else 1
    families = outer * inner // sharing
    splits = max(min(chip.vector_cores // (tiles * families), sharing // _MIN_SHARE), 1)
    share = ceil_div(sharing, splits)
    tasks = tiles * families * ceil_div(sharing, share)
    _launch(
        "rotate", grid(chip, tasks),
        *tensors, *[stride for tensor in tensors for stride in tensor.stride()[:3]],
        tasks, inner, rows, width // 2, sharing, share,
        ROWS=tile.rows, PAIRS=tile.columns, INTERLEAVE=interleave, TRANSPOSED=transposed,
    )  # fmt: skip


def rotary_mul_forward(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, out: Tensor) -> None:
    _rotate(x, cos, sin, interleave, False, out)


def rotary_mul_backward(d_out: Tensor, cos: Tensor, sin: Tensor, interleave: bool, d_x: Tensor) -> None:
    _rotate(d_out, cos, sin, interleave, True, d_x)
