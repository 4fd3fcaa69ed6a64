"""A tile holds whole rows of scores, so the backward takes their softmax again and needs only the inputs.

The heads of a group are stacked as the rows of one matrix, against their one key and value head.
"""

import math

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._ops.attention.tiles import Tile, tiles


def _stacked(per_head: Tensor, kv_heads: int) -> Tensor:
    """`[b, heads, q, W]` as `[b * kv_heads, group * q, W]`."""
    batch, heads, queries, width = per_head.shape
    return per_head.reshape(batch * kv_heads, heads // kv_heads * queries, width)


def _matrices(tensor: Tensor, tile: Tile) -> Tensor:
    """A view, because `tensor` is contiguous and a tile has either one row of the batch or every head."""
    return tensor[tile.of_keys].flatten(0, 1)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor), memory_format=torch.contiguous_format).contiguous()


def _softmax(
    tile: Tile, query: Tensor, key: Tensor, sinks: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled queries and their weights among the keys, stacked; and `[b, heads, q, 1]`, the keys' log odds.

    Those are the odds against the sink: their sigmoid is the share of a query's attention that goes to keys.
    """
    part = query[tile.of_queries]
    rows = part.to(key.dtype, copy=True, memory_format=torch.contiguous_format).mul_(scale)
    rows = _stacked(rows, tile.kv_heads.stop - tile.kv_heads.start)
    scores = torch.bmm(rows, _matrices(key, tile).mT).view(*part.shape[:3], -1).add_(tile.bias)
    weights = scores.softmax(-1)
    if sinks is None:
        log_odds = scores.new_full((*part.shape[:3], 1), math.inf)
    else:
        log_sum = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log_()
        log_odds = log_sum.sub_(sinks[tile.heads, None, None])
    return rows, weights.view(*rows.shape[:2], -1), log_odds.masked_fill_(tile.blind, -math.inf)


def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None,
    causal: bool, scale: float, window: int | None, out: Tensor,
) -> None:  # fmt: skip
    key, value = _widened(key), _widened(value)
    out.zero_()
    for tile in tiles(query, key, mask, cu_seqlens, causal, window):
        _, weights, log_odds = _softmax(tile, query, key, sinks, scale)
        part = out[tile.of_queries]
        part.copy_(torch.bmm(weights, _matrices(value, tile)).view(part.shape).mul_(log_odds.sigmoid_()))


def attention_backward(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None,
    cu_seqlens: Tensor | None, causal: bool, scale: float, window: int | None, trains: list[bool],
    d_query: Tensor | None, d_key: Tensor | None, d_value: Tensor | None, d_sinks: Tensor | None,
) -> None:  # fmt: skip
    key, value = _widened(key), _widened(value)
    key_sums, value_sums, sink_sums = (
        None if gradient is None else key.new_zeros(gradient.shape) for gradient in (d_key, d_value, d_sinks)
    )
    if d_query is not None:
        d_query.zero_()
    for tile in tiles(query, key, mask, cu_seqlens, causal, window):
        rows, weights, log_odds = _softmax(tile, query, key, sinks, scale)
        share = log_odds.sigmoid()
        d_rows = _stacked(share * d_out[tile.of_queries], tile.kv_heads.stop - tile.kv_heads.start)
        if value_sums is not None:
            _matrices(value_sums, tile).baddbmm_(weights.mT, d_rows)
        d_scores = torch.bmm(d_rows, _matrices(value, tile).mT).mul_(weights)
        along_out = d_scores.sum(-1).view(share.shape)
        if sink_sums is not None:
            sink_sums[tile.heads] -= (along_out * log_odds.neg_().sigmoid_()).sum((0, 2, 3))
        d_scores.addcmul_(weights, along_out.mul_(share).view(*rows.shape[:2], 1), value=-1)
        if key_sums is not None:
            _matrices(key_sums, tile).baddbmm_(d_scores.mT, rows)
        if d_query is not None:
            part = d_query[tile.of_queries]
            part.copy_(torch.bmm(d_scores, _matrices(key, tile)).view(part.shape).mul_(scale))
    for gradient, sums in ((d_key, key_sums), (d_value, value_sums), (d_sinks, sink_sums)):
        if gradient is not None and sums is not None:
            gradient.copy_(sums)
