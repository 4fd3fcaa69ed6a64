"""One kernel a pass, which reads each stream and its gate once."""

from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, row_tile, warps

_launch = Launcher(f"{__package__}.triton_kernels")


def _start(name: str, x: Tensor, gate: Tensor, others: list[Tensor], outputs: list[Tensor], element_bytes: int) -> None:
    (n, width), chip = x.shape[-2:], chip_of(x)
    inputs = [as_rows(tensor) for tensor in (x.flatten(-2), gate.flatten(-2), *others)]
    rows, tile = len(inputs[0]), row_tile(chip, width, element_bytes, whole_rows=False)
    _launch(
        name, grid(chip, ceil_div(rows, tile.rows)),
        *inputs, *outputs, *[tensor.stride(0) for tensor in inputs], rows, width,
        STREAMS=n, ROWS=tile.rows, COLUMNS=tile.columns, warps=warps(tile.rows * tile.columns),
    )  # fmt: skip


def gated_mean_forward(x: Tensor, gate: Tensor, out: Tensor) -> None:
    _start("forward", x, gate, [], [out], 24 + 6 * out.element_size())


def gated_mean_backward(d_out: Tensor, x: Tensor, gate: Tensor, d_x: Tensor, d_gate: Tensor) -> None:
    _start("backward", x, gate, [d_out], [d_x, d_gate], 28 + 10 * d_out.element_size())
