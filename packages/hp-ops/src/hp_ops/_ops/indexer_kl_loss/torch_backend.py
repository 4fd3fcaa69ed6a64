"""Chunks of queries meet the other ranks once each. Within a chunk, keys are gathered for a few queries at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hp_ops._core.key_table import (
    add_to_rows,
    check_in_range,
    gather_rows,
    key_table,
    softmax_beside_sink,
    table_rows,
    without_padding_row,
)
from hp_ops._core.tiling import rows_per_span, spans
from hp_ops._ops.lightning_indexer.scoring import ReduceSum


def _tiles(queries: Tensor, table: Tensor, rows: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Spans of `[T,H,D]` queries: each with its queries, and their `[t,K,D]` keys."""
    (count, heads, width), listed = queries.shape, rows.shape[1]
    for span in spans(count, rows_per_span(queries, max(listed * width, heads * listed, heads * width))):
        yield span, queries[span].to(table.dtype), gather_rows(table, rows[span])


def _add_up_heads(
    queries: Tensor, table: Tensor, rows: Tensor, padding: Tensor, sinks: Tensor, scale: float, mass: Tensor
) -> None:
    """Fill `mass`, `[T,K]`, with the attention that the heads of `[T,N,D]` queries together pay to each listed key."""
    for span, tile, keys in _tiles(queries, table, rows):
        mass[span] = softmax_beside_sink((tile @ keys.mT).mul_(scale), padding[span], sinks)[..., :-1].sum(1)
    mass.masked_fill_(padding, 0)  # a NaN query that lists nothing must add nothing


def _normalised(mass: Tensor) -> Tensor:
    total = mass.sum(-1, keepdim=True)
    return mass / total.masked_fill_(total == 0, 1)


def teacher_of(query: Tensor, key: Tensor, lists: Tensor, sinks: Tensor, scale: float, chunk_size: int) -> Tensor:
    """The teacher alone, in fp32 `[B * S, K]`, for the attention's `[B,N,S,D]` query and `[B,C,D]` key."""
    table, queries, indices = key_table(key, torch.float32), query.transpose(1, 2).flatten(0, 1), lists.flatten(0, 1)
    mass = table.new_empty(indices.shape)
    for chunk in spans(len(indices), chunk_size):
        rows, padding = table_rows(indices, chunk, key, lists.shape[1])
        _add_up_heads(queries[chunk], table, rows, padding, sinks, scale, mass[chunk])
    return _normalised(mass)


def indexer_kl_loss_forward(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    attention_query: Tensor,
    compressed_key: Tensor,
    topk_indices: Tensor,
    sinks: Tensor,
    attention_scale: float,
    loss_coeff: float,
    query_chunk_size: int,
    trains: list[bool],
    loss: Tensor,
    d_query: Tensor | None,
    d_key: Tensor | None,
    d_weight: Tensor | None,
    reduce_sum: ReduceSum | None = None,
) -> None:
    check_in_range("topk_indices", topk_indices, index_key.shape[1])
    for output in (loss, d_query, d_key, d_weight):
        if output is not None:
            output.zero_()
    if loss_coeff == 0 or topk_indices.numel() == 0:
        return
    index_table, attention_table = key_table(index_key, loss.dtype), key_table(compressed_key, loss.dtype)
    d_table = None if d_key is None else torch.zeros_like(index_table)
    sequence, indices = topk_indices.shape[1], topk_indices.flatten(0, 1)
    index_query, merge_weight = index_query.flatten(0, 1), merge_weight.flatten(0, 1)
    attention_query, factor = attention_query.transpose(1, 2).flatten(0, 1), loss_coeff / len(indices)
    for chunk in spans(len(indices), query_chunk_size):
        rows, padding = table_rows(indices, chunk, index_key, sequence)
        weights, sums = merge_weight[chunk].to(loss.dtype), loss.new_empty(len(rows), 2, rows.shape[1])
        _add_up_heads(attention_query[chunk], attention_table, rows, padding, sinks, attention_scale, sums[:, 0])
        for span, queries, keys in _tiles(index_query[chunk], index_table, rows):
            sums[span, 1] = (weights[span, None] @ (queries @ keys.mT).relu_())[:, 0]
        mass, scores = (sums if reduce_sum is None else reduce_sum(sums)).unbind(1)
        teacher = _normalised(mass)
        log_student = scores.masked_fill(padding, -1e9).log_softmax(-1)
        loss += (torch.xlogy(teacher, teacher) - teacher * log_student).sum() * factor
        if not any(trains):
            continue
        # The teacher sums to 1, or to 0 in a row that adds nothing.
        d_scores = (log_student.exp() * teacher.sum(-1, keepdim=True) - teacher) * factor
        for span, queries, keys in _tiles(index_query[chunk], index_table, rows):
            activations = (queries @ keys.mT).relu_()
            if d_weight is not None:
                d_weight.flatten(0, 1)[chunk][span] = (activations @ d_scores[span, :, None])[..., 0]
            d_dots = activations.sign_().mul_(d_scores[span, None]).mul_(weights[span, :, None])
            if d_query is not None:
                d_query.flatten(0, 1)[chunk][span] = d_dots @ keys
            if d_table is not None:
                add_to_rows(d_table, rows[span], d_dots.mT @ queries)
    if d_key is not None and d_table is not None:
        d_key.copy_(without_padding_row(d_table, index_key))
