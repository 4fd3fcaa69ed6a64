from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile
from hp_ops._ops.swiglu.halves import halves, rows_from

_launch = Launcher(f"{__package__}.triton_kernels")


def _map(name: str, live_floats: int, limit: float | None, *matrices: Tensor | None) -> None:
    """Run an elementwise kernel over `[rows, width]` matrices, each with its own row stride."""
    present = [matrix for matrix in matrices if matrix is not None]
    rows, width = present[0].shape
    if all(matrix.is_contiguous() for matrix in present):  # one long row fills every tile, whatever the width
        rows, width = 1, rows * width
    # Each matrix has two buffers; the clamp adds its masks and clamped values.
    element_bytes = 2 * sum(matrix.element_size() for matrix in present) + 4 * live_floats + (0 if limit is None else 8)
    chip = chip_of(present[0])
    tile = row_tile(chip, width if rows > 1 else 1 << 20, element_bytes, whole_rows=False)
    _launch(
        name, grid(chip, ceil_div(rows, tile.rows) * ceil_div(width, tile.columns)),
        *matrices, *[0 if matrix is None or rows == 1 else matrix.stride(0) for matrix in matrices], rows, width, limit,
        ROWS=tile.rows, COLUMNS=tile.columns,
    )  # fmt: skip


def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, out: Tensor) -> None:
    _map("forward", 3, limit, as_rows(gate), as_rows(up), as_rows(out))


def silu_mul_backward(
    d_out: Tensor,
    gate: Tensor,
    up: Tensor,
    limit: float | None,
    with_product: bool,
    d_gate: Tensor,
    d_up: Tensor,
    product: Tensor | None,
) -> None:
    matrices = [as_rows(tensor) for tensor in (d_out, gate, up, d_gate, d_up)]
    _map("backward", 5, limit, *matrices, None if product is None else as_rows(product))


def swiglu_forward(x: Tensor, dim: int, limit: float | None, out: Tensor) -> None:
    _map("forward", 3, limit, *halves(x, dim), rows_from(out, dim))


def swiglu_backward(d_out: Tensor, x: Tensor, dim: int, limit: float | None, d_x: Tensor) -> None:
    _map("backward", 5, limit, rows_from(d_out, dim), *halves(x, dim), *halves(d_x, dim), None)
