import functools

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import PLANS, Tile, ceil_div, grid, row_tile
from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.halves import halves, rows_from

_launch = Launcher(f"{__package__}.triton_kernels")


@functools.lru_cache(PLANS)
def _plan(chip: Chip, rows: int, width: int, element_bytes: int, gating: Gating) -> tuple[int, Tile]:
    # The clamp, GELU's terms and the splitting of pairs keep more values alive.
    element_bytes += 8 * (gating.limit is not None) + 16 * (gating.activation != "silu") + 32 * gating.interleaved
    tile = row_tile(chip, width if rows > 1 else 1 << 20, element_bytes, whole_rows=False)
    return grid(chip, ceil_div(rows, tile.rows) * ceil_div(width, tile.columns)), tile


def _map(
    name: str, live_floats: int, gating: Gating, narrow: Tensor, *others: Tensor | None,
    by_row: tuple[Tensor | None, ...] = (),
) -> None:  # fmt: skip
    """Run a kernel over tensors `[..., W]` with their own strides. `narrow` has the result's shape.

    `by_row` are the kernel's last arguments, which are contiguous and have one value for each row.
    """
    tensors, elements, buffer_bytes = (narrow, *others), narrow.numel(), 0
    contiguous = not by_row or by_row[0] is None
    for tensor in tensors:
        if tensor is not None:
            buffer_bytes += 2 * tensor.numel() * tensor.itemsize  # Each tensor has two buffers.
            contiguous = contiguous and tensor.is_contiguous()
    if contiguous:  # One long row fills every tile, whatever the width.
        rows, width, strides = 1, elements, [0] * len(tensors)
    else:
        narrow = as_rows(narrow)
        tensors = (narrow, *[None if tensor is None else as_rows(tensor) for tensor in others])
        (rows, width), strides = narrow.shape, [0 if tensor is None else tensor.stride(0) for tensor in tensors]
    programs, tile = _plan(chip_of(narrow), rows, width, buffer_bytes // elements + 4 * live_floats, gating)
    _launch(
        name, programs, *tensors, *strides, rows, width,
        gating.limit, None if gating.alpha == 1 else gating.alpha, gating.up_offset or None, *by_row,
        ROWS=tile.rows, COLUMNS=tile.columns, ACTIVATION=gating.activation,
    )  # fmt: skip


def _gate_and_up(packed: Tensor, dim: int, interleaved: bool) -> tuple[Tensor, Tensor | None]:
    """The kernels read interleaved pairs as one matrix, since Ascend is slow to load every other element."""
    return (rows_from(packed, dim), None) if interleaved else halves(packed, dim, False)


def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, activation: str, out: Tensor) -> None:
    _map("forward", 3, Gating(limit, activation), out, gate, up, by_row=(None,))


def silu_mul_backward(
    d_out: Tensor, gate: Tensor, up: Tensor, limit: float | None, activation: str, with_product: bool,
    d_gate: Tensor, d_up: Tensor, product: Tensor | None,
) -> None:  # fmt: skip
    _map("backward", 5, Gating(limit, activation), d_out, gate, up, d_gate, d_up, product)


def swiglu_forward(
    x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool,
    out: Tensor,
) -> None:  # fmt: skip
    gating = Gating(limit, activation, alpha, up_offset, interleaved)
    _map("forward", 3, gating, rows_from(out, dim), *_gate_and_up(x, dim, interleaved), by_row=(None,))


def swiglu_backward(
    d_out: Tensor, x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, with_product: bool, d_x: Tensor, product: Tensor | None,
) -> None:  # fmt: skip
    _map(
        "backward", 5, Gating(limit, activation, alpha, up_offset, interleaved), rows_from(d_out, dim),
        *_gate_and_up(x, dim, interleaved), *_gate_and_up(d_x, dim, interleaved),
        None if product is None else rows_from(product, dim),
    )  # fmt: skip


def weighted_swiglu_forward(
    x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, out: Tensor,
) -> None:  # fmt: skip
    gating = Gating(limit, activation, alpha, up_offset, interleaved)
    _map("forward", 4, gating, out, *_gate_and_up(x, -1, interleaved), by_row=(weights.contiguous(),))


def weighted_swiglu_backward(
    d_out: Tensor, x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, with_product: bool, d_x: Tensor, d_weights: Tensor, product: Tensor | None,
) -> None:  # fmt: skip
    _map(
        "weighted_backward", 10, Gating(limit, activation, alpha, up_offset, interleaved), d_out,
        *_gate_and_up(x, -1, interleaved), *_gate_and_up(d_x, -1, interleaved), product,
        by_row=(weights.contiguous(), d_weights),
    )  # fmt: skip
