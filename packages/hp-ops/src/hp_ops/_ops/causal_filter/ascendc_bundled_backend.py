"""Launches the Ascend C kernels beside this file."""

from typing import NamedTuple

import torch
from torch import Tensor

from hp_ops._bundled.launch import Argument, Launcher, chip_refusal, tile_columns
from hp_ops._core.chips import Chip
from hp_ops._core.layout import unit_stride
from hp_ops._core.packing import token_positions
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, grid

_launch = Launcher("causal_filter")
load = _launch.load
_MAX_TAPS = 128
# A run reads the filter and its neighbours' edges, and writes its own fp32 gradient of the filter. With so many
# tokens for each tap, these are small beside the run.
_RUN_PER_TAP = 16


def refuse_causal_conv1d(chip: Chip, weight: Tensor, **_: object) -> str | None:
    if weight.shape[0] > _MAX_TAPS:
        return f"weight has {weight.shape[0]} taps, and the kernels take {_MAX_TAPS}"
    return chip_refusal(chip)


refuse_aggregate_hidden = refuse_causal_conv1d


class _Plan(NamedTuple):
    cores: int
    runs: int
    filter: tuple[Argument, ...]  # the kernels' CausalFilter


def _reach(x: Tensor, taps: int, mask: Tensor | None, cu_seqlens: Tensor | None) -> Tensor | None:
    """`[B * S]`: at most how many tokens each output sees. No operator has both a mask and boundaries."""
    if cu_seqlens is not None:
        return token_positions(cu_seqlens, x.shape[1]).add_(1)
    return None if mask is None else (mask.int() * taps).flatten().contiguous()


def _plan(
    floats_per_column: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
) -> _Plan:
    (batch, length, width), taps, chip = x.shape, len(weight), chip_of(x)
    tokens, columns = batch * length, tile_columns(chip, width, floats_per_column)
    tiles = ceil_div(width, columns)
    run = ceil_div(tokens, max(min(chip.vector_cores // tiles, tokens // (_RUN_PER_TAP * taps)), 1))
    runs = ceil_div(tokens, run)
    tensors = [None if tensor is None else unit_stride(tensor) for tensor in (x, weight, bias)]
    fields = (*tensors, _reach(x, taps, mask, cu_seqlens), tokens, length, taps, width, columns, run, silu)
    return _Plan(grid(chip, runs * tiles), runs, fields)


def causal_filter_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    sequence_first: bool,
    out: Tensor,
) -> None:
    plan = _plan(2 * len(weight) + 7, x, weight, bias, mask, cu_seqlens, silu)
    _launch("forward", plan.cores, *plan.filter, out)


def causal_filter_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    sequence_first: bool,
    filter_trains: bool,
    d_x: Tensor,
    d_weight: Tensor | None,
    d_bias: Tensor | None,
) -> None:
    taps, width = weight.shape
    plan = _plan(4 * taps + 9, x, weight, bias, mask, cu_seqlens, silu)
    partials = x.new_empty(plan.runs, taps + 1, width, dtype=torch.float32) if filter_trains else None
    _launch("backward", plan.cores, *plan.filter, unit_stride(d_out), d_x, partials)
    if partials is not None and d_weight is not None:
        d_filter = partials.sum(0)
        d_weight.copy_(d_filter[:taps])
        if d_bias is not None:
            d_bias.copy_(d_filter[taps])
