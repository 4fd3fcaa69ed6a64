"""A row that fits on chip is read once. A wider one is read twice: for its sum, then column tile by column tile."""

from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import Tile, ceil_div, grid, row_tile, warps

_launch = Launcher(f"{__package__}.triton_kernels")
# Each group of rows reads the weight and writes its own fp32 gradient of it; this keeps both small beside the rows.
_MIN_GROUP_ROWS = 32


def _row_groups(x: Tensor, tile: Tile, min_rows: int) -> int:
    """Into how many groups the rows are dealt. A task is one group's share of one column tile."""
    rows, width = x.shape
    cores = max(chip_of(x).vector_cores // ceil_div(width, tile.columns), 1)
    return min(cores, ceil_div(rows, max(tile.rows, min_rows)))


def _row_dots(left: Tensor, right: Tensor | None, weight: Tensor | None, offset: float, like: Tensor) -> Tensor:
    """`[rows]`: the sum of `left * right * (offset + weight)`, where no right means left again."""
    rows, width = left.shape
    chip, dots = chip_of(left), like.new_empty(rows)
    tile = row_tile(chip, width, 40, whole_rows=False)
    strides = (left.stride(0), 0 if right is None else right.stride(0))
    _launch(
        "row_dots", grid(chip, ceil_div(rows, tile.rows)),
        left, right, weight, dots, *strides, rows, width, offset,
        ROWS=tile.rows, COLUMNS=tile.columns,
    )  # fmt: skip
    return dots


def rms_norm_forward(x: Tensor, weight: Tensor | None, eps: float, offset: float, out: Tensor, rstd: Tensor) -> None:
    x, weight = as_rows(x), None if weight is None else weight.contiguous()
    (rows, width), chip = x.shape, chip_of(x)
    tile = row_tile(chip, width, 16 + 4 * x.element_size())
    squares = _row_dots(x, None, None, 0.0, rstd) if width > tile.columns else None
    groups = _row_groups(x, tile, 1 if chip.generation == "gpu" else _MIN_GROUP_ROWS // 2)
    _launch(
        "forward", grid(chip, groups * ceil_div(width, tile.columns)),
        x, weight, squares, out, rstd, x.stride(0), rows, width, groups, eps, offset,
        ROWS=tile.rows, COLUMNS=tile.columns, warps=warps(tile.rows * tile.columns),
    )  # fmt: skip


def rms_norm_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    offset: float,
    weight_trains: bool,
    d_x: Tensor,
    d_weight: Tensor | None,
) -> None:
    d_out, x, weight = as_rows(d_out), as_rows(x), None if weight is None else weight.contiguous()
    (rows, width), chip = x.shape, chip_of(x)
    tile = row_tile(chip, width, 20 + 6 * x.element_size())
    dots = _row_dots(x, d_out, weight, offset, rstd) if width > tile.columns else None
    groups = _row_groups(x, tile, _MIN_GROUP_ROWS)
    partials = rstd.new_empty(groups, width) if weight_trains else None
    _launch(
        "backward", grid(chip, groups * ceil_div(width, tile.columns)),
        d_out, x, weight, rstd.contiguous(), dots, d_x, partials, d_out.stride(0), x.stride(0), rows, width, groups,
        offset, ROWS=tile.rows, COLUMNS=tile.columns, warps=warps(tile.rows * tile.columns),
    )  # fmt: skip
    if d_weight is not None and partials is not None:
        d_weight.copy_(partials.sum(0))
