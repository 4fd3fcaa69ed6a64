"""Omni's Lightning Indexer, and the loss that trains it."""

from typing import Any

import torch
from torch import Tensor

import hp_ops
from hp_eager.checks import check_choice, check_integer, check_shape
from hp_omni_compat import _outputs
from hp_omni_compat._outputs import Tensors2, Tensors4, like
from hp_omni_compat._shim.define import define
from hp_omni_compat._shim.selection import Lengths, from_table, samples, table_of, tiles, tokens
from hp_omni_compat._shim.softmax import Logits, Statistics, both_ropes

_SMALLEST_PROBABILITY = 1e-8


@define(
    "npu_lightning_indexer_enhance(Tensor query, Tensor key, Tensor weights, Tensor? actual_seq_lengths_query=None,"
    ' Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND",'
    f' str layout_key="PA_BSND", int sparse_count=2048, int sparse_mode=3, int pre_tokens={2**63 - 1},'
    f" int next_tokens={2**63 - 1}, bool return_value=False, int sparse_block_size=1, int sparse_block_mode=0)"
    " -> (Tensor, Tensor)",
    fake=lambda query, sparse_count, sparse_block_size, return_value, **_: _outputs.indexer(
        query, -(-sparse_count // sparse_block_size), return_value
    ),
    differentiable=lambda query, key, weights, **options: torch.ops.custom.npu_lightning_indexer_enhance(
        query.detach(), key.detach(), weights.detach(), **options
    ),
)
def _select(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
    return_value: bool,
    sparse_block_size: int,
    **_: Any,
) -> Tensors2:
    check_choice("sparse_block_size", sparse_block_size, (1,))
    check_integer("sparse_count", sparse_count, at_least=1)
    sequences = samples(
        query, key, sparse_mode, {"layout_query": layout_query, "layout_key": layout_key},
        actual_seq_lengths_query=actual_seq_lengths_query, actual_seq_lengths_key=actual_seq_lengths_key,
    )  # fmt: skip
    check_shape("weights", weights, query.shape[:-1])
    indices, values = _outputs.indexer(query, sparse_count, return_value)
    chosen, queries, weights = tokens(indices.fill_(-1))[:, 0], tokens(query), weights.flatten(0, -2)
    for sample in sequences:
        rows, keys = queries[None, sample.queries], tokens(key)[None, sample.keys, 0]
        chosen[sample.queries, : keys.shape[1]] = hp_ops.compressed_causal_topk(
            rows, keys, weights[None, sample.queries], compress_ratio=1, sparse_count=sparse_count,
            query_offset=max(keys.shape[1] - rows.shape[1], 0) if sample.causal else keys.shape[1],
            visible_key_counts=sample.visible(query.device)[None], backend="torch",
        )[0]  # fmt: skip
    # hp-ops lists the keys by position. Best first, a shorter list is the start of a longer one.
    values.fill_(-torch.inf)
    table = table_of(key, query)
    for tile in tiles(sequences, query, key, indices, 1):
        activations = (queries[tile.queries].to(table.dtype) @ tile.gather(table).mT).relu_()
        scores = (weights[tile.queries, None].to(table.dtype) @ activations).masked_fill_(tile.unread, -torch.inf)
        scores, order = scores[:, 0].sort(descending=True, stable=True)
        chosen[tile.queries, : order.shape[1]] = chosen[tile.queries].gather(1, order)
        if return_value:
            tokens(values)[tile.queries, 0, : order.shape[1]] = scores
    return indices, values


def _loss_outputs(
    query: Tensor, query_index: Tensor, key_index: Tensor, weights: Tensor, **_: Any
) -> tuple[Tensor, ...]:
    return *like(query_index, key_index, weights), _outputs.wide(query, 1)


def _loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    actual_seq_qlen: Lengths,
    actual_seq_klen: Lengths,
    layout: str,
    sparse_mode: int,
    sparse_block_size: int,
    **_: Any,
) -> Tensors4:
    """Unlike hp-ops' loss, this sums over the queries, and its teacher comes from the attention's statistics."""
    check_choice("sparse_mode", sparse_mode, (3,))
    check_choice("sparse_block_size", sparse_block_size, (1,))
    sequences = samples(
        query, key, sparse_mode, {"layout": layout}, actual_seq_qlen=actual_seq_qlen, actual_seq_klen=actual_seq_klen
    )
    check_shape("query_index", query_index, [*query.shape[:-2], "H", "Di"])
    check_shape("key_index", key_index, [*key.shape[:-1], query_index.shape[-1]])
    check_shape("weights", weights, query_index.shape[:-1])
    logits_of = Logits(query, key, *both_ropes(query_rope, key_rope), scale_value)
    statistics, table = Statistics(query, softmax_max, softmax_sum), table_of(key_index, query)
    d_query, d_weights = (gradient.zero_() for gradient in like(query_index, weights))
    d_table, loss = torch.zeros_like(table), table.new_zeros(1)
    index_queries, head_weights = tokens(query_index), weights.flatten(0, -2)[..., None]
    for tile in tiles(sequences, query, key, sparse_indices, 1):
        teacher = statistics.probabilities(tile, logits_of.of(tile, *logits_of.operands(tile))).mean(1, keepdim=True)
        queries, keys = index_queries[tile.queries].to(table.dtype), tile.gather(table)
        activations = (queries @ keys.mT).relu_()
        scores = (head_weights[tile.queries] * activations).sum(1, keepdim=True)
        student = scores.masked_fill_(tile.unread, -torch.inf).softmax(-1).masked_fill_(tile.unread, 0)
        floored_teacher, floored_student = (share.clamp_min(_SMALLEST_PROBABILITY) for share in (teacher, student))
        loss += (floored_teacher * (floored_teacher / floored_student).log()).sum()
        d_scores = student - teacher
        d_weights.flatten(0, -2)[tile.queries] = (activations * d_scores).sum(-1)
        d_dots = activations.sign_() * d_scores * head_weights[tile.queries]
        tokens(d_query)[tile.queries] = d_dots @ keys
        tile.add_to(d_table, d_dots.mT @ queries)
    return d_query, from_table(d_table, key_index), d_weights, loss


# Code written for Omni gives this operator its lengths both as tensors and as lists.
for _overload, _lengths in (("", "Tensor?"), (".lists", "int[]?")):
    define(
        f"npu_sparse_lightning_indexer_grad_kl_loss_enhance{_overload}(Tensor query, Tensor key, Tensor query_index,"
        " Tensor key_index, Tensor weights, Tensor sparse_indices, Tensor softmax_max, Tensor softmax_sum,"
        f" float scale_value, Tensor? query_rope=None, Tensor? key_rope=None, {_lengths} actual_seq_qlen=None,"
        f' {_lengths} actual_seq_klen=None, str layout="BSND", int sparse_mode=3, int pre_tokens={2**31 - 1},'
        f" int next_tokens={2**31 - 1}, bool deterministic=False, int sparse_block_size=1)"
        " -> (Tensor, Tensor, Tensor, Tensor)",
        fake=_loss_outputs,
    )(_loss)
