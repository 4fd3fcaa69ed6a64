"""Launches the Ascend C kernels beside this file."""

import torch
from torch import Tensor

from hp_ops._bundled.launch import LANES, Launcher, chip_refusal, tile_columns
from hp_ops._core.chips import Chip
from hp_ops._core.layout import unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import grid
from hp_ops._ops.attention_residuals.common import query_of, split_query_gradient

_launch = Launcher("attention_residuals")
load = _launch.load
_MAX_BLOCKS = 63


def refuse_block_attention_residuals(chip: Chip, history: Tensor, normalize_values: bool, **_: object) -> str | None:
    if history.shape[1] > _MAX_BLOCKS:
        return f"history has {history.shape[1]} blocks, and the kernels take {_MAX_BLOCKS}"
    # A lone prefix is its own result, with no kernel, unless it is to be normalised.
    return chip_refusal(chip) if history.shape[1] or normalize_values else None


def _columns(history: Tensor) -> int:
    """For the larger need of the two kernels: the backward's rows, and the forward's sums."""
    _, blocks, width = history.shape
    return tile_columns(chip_of(history), width, 4 * max(blocks, 1) + 2 * blocks + 4, (blocks + 1) * (2 * LANES + 3))


def attention_residuals_forward(
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    normalize_values: bool,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
) -> None:
    tokens, blocks, width = history.shape
    statistics = rstd.new_empty(tokens, 2, blocks + 1)
    _launch(
        "forward", grid(chip_of(prefix), tokens),
        unit_stride(prefix), unit_stride(history), query_of(projection, norm_weight, rstd.dtype), out, statistics,
        tokens, blocks, width, _columns(history), normalize_values, 1 / width, float(norm_eps),
    )  # fmt: skip
    rstd.copy_(statistics[:, 0].T)
    scores.copy_(statistics[:, 1].T)


def attention_residuals_backward(
    d_out: Tensor,
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
    normalize_values: bool,
    history_trains: bool,
    query_trains: bool,
    d_prefix: Tensor,
    d_history: Tensor | None,
    d_projection: Tensor | None,
    d_norm_weight: Tensor | None,
) -> None:
    tokens, blocks, width = history.shape
    cores = grid(chip_of(prefix), tokens)
    statistics = torch.stack([rstd.T, scores.T, scores.T.softmax(1)], 2).contiguous()
    d_queries = rstd.new_zeros(cores, width) if query_trains else None
    _launch(
        "backward", cores,
        *map(unit_stride, (d_out, prefix, history)), query_of(projection, norm_weight, rstd.dtype), statistics,
        d_prefix, d_history, d_queries, tokens, blocks, width, _columns(history), normalize_values, 1 / width,
    )  # fmt: skip
    if d_queries is not None and d_projection is not None and d_norm_weight is not None:
        split_query_gradient(d_queries.sum(0), projection, norm_weight, d_projection, d_norm_weight)
