"""One kernel a pass, which reads each stream once and writes each once."""

from collections.abc import Sequence

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import as_rows
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid, next_power_of_2, row_tile, warps

_launch = Launcher(f"{__package__}.triton_kernels")
_MAX_STREAMS = 16


def refuse_mhc_post(chip: Chip, num_stream: int, **_: object) -> str | None:
    return f"num_stream is {num_stream}, and the kernels take {_MAX_STREAMS}" if num_stream > _MAX_STREAMS else None


def _start(
    name: str, x: Tensor, wide: list[Tensor | None], h_post: Tensor, h_res: Tensor | None,
    outputs: Sequence[Tensor | None], lane_bytes: int,
) -> None:  # fmt: skip
    """`wide` has the kernel's leading arguments. `lane_bytes` is what it keeps on chip for one value of one stream."""
    wide = [None if tensor is None else as_rows(tensor) for tensor in wide]
    width, n, chip = x.shape[-1], h_post.shape[-1], chip_of(x)
    rows, lanes = x.numel() // width, next_power_of_2(n)
    tile = row_tile(chip, width, lanes * lane_bytes + 24, whole_rows=False, max_rows=8)
    _launch(
        name, grid(chip, ceil_div(rows, tile.rows)),
        *wide, h_post.contiguous(), None if h_res is None else h_res.contiguous(), *outputs,
        *[0 if tensor is None else tensor.stride(0) for tensor in wide], rows, width,
        STREAMS=n, LANES=lanes, ROWS=tile.rows, COLUMNS=tile.columns, warps=warps(tile.rows * lanes * tile.columns),
    )  # fmt: skip


def mhc_post_forward(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Tensor) -> None:
    _start("forward", x, [x, residual], h_post, h_res, [out], 16)


def mhc_post_backward(
    d_out: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, *gradients: Tensor
) -> None:
    _start("backward", x, [d_out, x, residual], h_post, h_res, gradients, 24)


def mhc_add_forward(x: Tensor, residual: Tensor, h_post: Tensor, out: Tensor) -> None:
    _start("forward", x, [x, residual], h_post, None, [out], 20)


def mhc_add_backward(d_out: Tensor, x: Tensor, h_post: Tensor, d_x: Tensor, d_post: Tensor) -> None:
    _start("backward", x, [d_out, x, None], h_post, None, [d_x, None, d_post, None], 20)
