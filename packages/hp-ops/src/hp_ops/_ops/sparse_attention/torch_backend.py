"""A few queries at a time: gather their keys, and take each query's heads through one matrix product."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.key_table import (
    add_to_rows,
    gather_rows,
    key_table,
    softmax_beside_sink,
    table_rows,
    without_padding_row,
)
from hp_ops._core.tiling import rows_per_span, spans
from hp_ops._ops.sparse_attention.pattern import Pattern


class _Tile(NamedTuple):
    tokens: slice
    rows: Tensor  # [T,K], into the key table
    scaled_query: Tensor  # [T,N,D]
    keys: Tensor  # [T,K,D]
    weights: Tensor  # [T,N,K], without the sink's
    sink_weight: Tensor  # [T,N]


def _tiles(pattern: Pattern, sinks: Tensor, scale: float) -> Iterator[_Tile]:
    query, key_value, indices = pattern.query, pattern.key_value, pattern.whole_lists()
    (_, heads, sequence, width), listed = query.shape, indices.shape[2]
    table = key_table(key_value[:, 0], compute_dtype(query, key_value, sinks))
    query, indices = query.transpose(1, 2).flatten(0, 1), indices.flatten(0, 1)
    largest = max(listed * width, heads * listed, heads * width)
    for tokens in spans(len(query), rows_per_span(query, largest)):
        rows, padding = table_rows(indices, tokens, key_value[:, 0], sequence)
        scaled_query, keys = query[tokens].to(table.dtype) * scale, gather_rows(table, rows)
        # Padding hides a key by adding -inf, which a NaN would survive. A query that lists nothing must give zeros.
        scaled_query.masked_fill_(padding.all(1)[:, None, None], 0)
        weights = softmax_beside_sink(scaled_query @ keys.mT, padding, sinks)
        yield _Tile(tokens, rows, scaled_query, keys, weights[..., :-1], weights[..., -1])


def sparse_attention_forward(
    query: Tensor, key_value: Tensor, sinks: Tensor, sparse_indices: Tensor | None, window_mask: Tensor | None,
    entries: int, window_size: int, compress_ratio: int, query_offset: int, scale: float, out: Tensor,
) -> None:  # fmt: skip
    pattern = Pattern(query, key_value, sparse_indices, window_mask, entries, window_size, compress_ratio, query_offset)
    pattern.check()
    out = out.flatten(0, 1)
    for tile in _tiles(pattern, sinks, scale):
        out[tile.tokens] = tile.weights @ tile.keys


def sparse_attention_backward(
    d_out: Tensor, query: Tensor, key_value: Tensor, sinks: Tensor, sparse_indices: Tensor | None,
    window_mask: Tensor | None, entries: int, window_size: int, compress_ratio: int, query_offset: int, scale: float,
    query_trains: bool, key_value_trains: bool, d_query: Tensor | None, d_key_value: Tensor | None, d_sinks: Tensor,
) -> None:  # fmt: skip
    pattern = Pattern(query, key_value, sparse_indices, window_mask, entries, window_size, compress_ratio, query_offset)
    dtype, (batch, _, length, width) = compute_dtype(query, key_value, sinks), key_value.shape
    d_out, sink_total = d_out.flatten(0, 1), sinks.new_zeros(sinks.shape, dtype=dtype)
    d_table = key_value.new_zeros(batch * length + 1, width, dtype=dtype) if key_value_trains else None
    for tile in _tiles(pattern, sinks, scale):
        d_rows = d_out[tile.tokens].to(dtype).contiguous()
        d_logits = (d_rows @ tile.keys.mT).mul_(tile.weights)
        along_row = d_logits.sum(-1, keepdim=True)
        d_logits.addcmul_(tile.weights, along_row, value=-1)
        sink_total -= (tile.sink_weight * along_row[..., 0]).sum(0)
        if d_query is not None:
            d_query.flatten(0, 1)[tile.tokens] = (d_logits @ tile.keys).mul_(scale)
        if d_table is not None:
            # The keys' buffer, which is still in the cache, takes their gradient: as keys, then as values.
            d_keys = torch.bmm(d_logits.mT, tile.scaled_query, out=tile.keys).baddbmm_(tile.weights.mT, d_rows)
            add_to_rows(d_table, tile.rows, d_keys)
    d_sinks.copy_(sink_total)
    if d_key_value is not None and d_table is not None:
        d_key_value.copy_(without_padding_row(d_table, key_value))
