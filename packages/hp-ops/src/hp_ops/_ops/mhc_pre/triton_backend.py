"""Each pass reads the streams twice, because a token's gates depend on all of its values."""

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.launch import AscendOptions, Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE, as_rows
from hp_ops._core.mixed_kernels import mixed_kernel_options
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import MIN_BLOCK, block_size, ceil_div, grid, next_power_of_2, tile_capacity
from hp_ops._ops.mhc_pre.parameters import fill_logit_gradients, folded_weight, unfold_gradient

_launch = Launcher(f"{__package__}.triton_kernels")
_MAX_STREAMS = 8
_DOT_ROWS = 32
# Tokens whose gates are computed at once, so that those short vectors cost little beside the streams.
_GATE_ROWS = 8


def refuse_mhc_pre(chip: Chip, x: Tensor, **_: object) -> str | None:
    n, width = x.shape[-2:]
    if n > _MAX_STREAMS:
        return f"x has {n} streams, and the kernels take {_MAX_STREAMS}"
    if n * width > MAX_ROW_STRIDE:
        return f"x has {n * width} values a token, and the kernels take {MAX_ROW_STRIDE}"
    return None


def _dot_tile(chip: Chip, n: int, width: int, rows: int, bytes_per_element: int) -> dict[str, int]:
    mixes = max(next_power_of_2(n * (n + 2)), MIN_BLOCK)
    # On Ascend the weights and their gradient lie in the cube's own buffers. A GPU has one budget for all.
    held_rows = rows + mixes if chip.generation == "gpu" else rows
    columns = block_size(width, tile_capacity(chip, bytes_per_element * held_rows))
    return {"STREAMS": n, "MIXES": mixes, "ROWS": rows, "COLUMNS": columns}


def _gate_tile(chip: Chip, n: int, width: int) -> dict[str, int]:
    lanes = next_power_of_2(n)
    columns = block_size(width, tile_capacity(chip, 18 * _GATE_ROWS * (lanes + 1)))
    return {"STREAMS": n, "LANES": lanes, "ROWS": _GATE_ROWS, "COLUMNS": columns}


def _parts(operand: Tensor, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Two bf16 tensors that add up to 16 bits of the fp32 `operand`, if x is bf16. fp16 lacks the range for this."""
    if x.dtype != torch.bfloat16:
        return operand, None
    rounded = operand.to(x.dtype)
    return rounded, (operand - rounded).to(x.dtype)


def _dot_options(x: Tensor) -> AscendOptions:
    """The cube core reads bf16 streams itself. Others are multiplied in fp32, and fp16 ones widened first."""
    if x.dtype == torch.bfloat16:
        # With several slots of workspace, CANN 9.1's compiler drops that read in `stream_gradients`.
        return {"limit_auto_multi_buffer_only_for_local_buffer": True}
    return mixed_kernel_options(chip_of(x), single_buffered=True)


def mhc_pre_forward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    norm_eps: float,
    hc_eps: float,
    h_in: Tensor,
    h_post: Tensor,
    h_res: Tensor,
    rstd: Tensor,
    mix: Tensor,
) -> None:
    (n, width), x, chip, rows = x.shape[-2:], as_rows(x.flatten(-2)), chip_of(x), rstd.numel()
    # Each tile of tokens reads all the weights. A GPU has them in its cache, and needs the many tasks more.
    tile_rows = _DOT_ROWS if chip.generation == "gpu" else 2 * _DOT_ROWS
    tile = _dot_tile(chip, n, n * width, tile_rows, 24)
    _launch(
        "project", grid(chip, ceil_div(rows, tile_rows), uses_dot=True),
        x, *_parts(folded_weight(phi, gamma, mix.dtype), x), rstd, mix, x.stride(0), rows, n * width, norm_eps,
        warps=8, ascend=_dot_options(x), **tile, TWO_LOOPS=chip.generation != "gpu" and x.dtype != torch.float16,
    )  # fmt: skip
    _launch(
        "collapse", grid(chip, ceil_div(rows, _GATE_ROWS)),
        x, alpha.float().contiguous(), bias.contiguous(), rstd, mix, h_in, h_post, h_res,
        x.stride(0), rows, width, hc_eps, warps=8, **_gate_tile(chip, n, width),
    )  # fmt: skip


def mhc_pre_backward(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None,
    rstd: Tensor,
    mix: Tensor,
    d_in: Tensor,
    d_post: Tensor,
    d_res: Tensor,
    hc_eps: float,
    projection_trains: bool,
    d_x: Tensor,
    d_phi: Tensor | None,
    d_alpha: Tensor,
    d_bias: Tensor,
    d_gamma: Tensor | None,
) -> None:
    (n, width), x, d_in, chip = x.shape[-2:], as_rows(x.flatten(-2)), as_rows(d_in), chip_of(x)
    rows, rstd, mix = len(x), rstd.contiguous().view(-1, 1), mix.contiguous().view(-1, len(bias))
    d_logits, d_mix, gates, shrink = (mix.new_empty(rows, count) for count in (len(bias), len(bias), n, 1))
    sizes = (x.stride(0), d_in.stride(0), rows, width)
    _launch(
        "logit_gradients", grid(chip, ceil_div(rows, _GATE_ROWS)),
        x, alpha.float().contiguous(), bias.contiguous(), rstd, mix, d_in, d_post.contiguous(), d_res.contiguous(),
        d_logits, d_mix, gates, shrink, *sizes, hc_eps, warps=8, **_gate_tile(chip, n, width),
    )  # fmt: skip
    fill_logit_gradients(d_logits, mix * rstd, n, d_alpha, d_bias)

    tile = _dot_tile(chip, n, width, _DOT_ROWS, 48)
    column_tiles = n * ceil_div(width, tile["COLUMNS"])
    groups = min(ceil_div(chip.cube_cores, column_tiles), ceil_div(rows, _DOT_ROWS))
    partials = mix.new_empty(groups, *phi.shape) if projection_trains else None
    d_mix, d_mix_rest = _parts(d_mix, x)
    weight = folded_weight(phi, gamma, mix.dtype).to(d_mix.dtype)
    _launch(
        "stream_gradients", grid(chip, groups * column_tiles, uses_dot=True),
        x, weight, d_in, d_mix, d_mix_rest, gates.T.contiguous(), shrink, d_x, partials,
        *sizes, groups, warps=8, ascend=_dot_options(x), **tile,
    )  # fmt: skip
    if partials is not None and d_phi is not None:
        unfold_gradient(partials.sum(0) if groups > 1 else partials[0], phi, gamma, d_phi, d_gamma)
