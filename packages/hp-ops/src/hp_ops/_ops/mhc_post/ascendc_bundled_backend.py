"""Launches the Ascend C kernels beside this file."""

from torch import Tensor

from hp_ops._bundled.launch import LANES, Launcher, chip_refusal, tile_columns
from hp_ops._core.chips import Chip
from hp_ops._core.layout import unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import grid

_launch = Launcher("mhc_post")
load = _launch.load
_MAX_STREAMS = 16


def refuse_mhc_post(chip: Chip, num_stream: int, **_: object) -> str | None:
    if num_stream > _MAX_STREAMS:
        return f"num_stream is {num_stream}, and the kernels take {_MAX_STREAMS}"
    return chip_refusal(chip)


def _inputs(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor) -> list[Tensor]:
    """One token a row. The scalar unit reads the coefficients, and has no bf16."""
    n, width = h_post.shape[-1], x.shape[-1]
    views = x.reshape(-1, width), residual.reshape(-1, n, width), h_post.reshape(-1, n), h_res.reshape(-1, n * n)
    return [unit_stride(tensor) for tensor in (*views[:2], views[2].float(), views[3].float())]


def mhc_post_forward(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, out: Tensor) -> None:
    inputs, chip = _inputs(x, residual, h_post, h_res), chip_of(x)
    tokens, n, width = inputs[1].shape
    columns = tile_columns(chip, width, 6 * n + 1)
    _launch("forward", grid(chip, tokens), *inputs, out.view(tokens, n, width), tokens, n, width, columns)


def mhc_post_backward(
    d_out: Tensor, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, *gradients: Tensor
) -> None:
    inputs, chip = _inputs(x, residual, h_post, h_res), chip_of(x)
    tokens, n, width = inputs[1].shape
    _launch(
        "backward", grid(chip, tokens),
        unit_stride(d_out.reshape(tokens, n, width)), *inputs,
        *(gradient.view(tensor.shape) for gradient, tensor in zip(gradients, inputs, strict=True)),
        tokens, n, width, tile_columns(chip, width, 7 * n + 1, (n + 1) * n * (LANES + 1)),
    )  # fmt: skip
