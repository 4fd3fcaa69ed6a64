"""Omni's sparse attention. hp-ops' own has no separate values, rope inputs or statistics, so it cannot serve."""

from typing import Any

import torch
from torch import Tensor

from hp_eager.checks import check_shape
from hp_omni_compat import _outputs
from hp_omni_compat._outputs import Tensors5, like, omitted
from hp_omni_compat._shim.define import define
from hp_omni_compat._shim.selection import from_table, samples, table_of, tiles, tokens
from hp_omni_compat._shim.softmax import Logits, Statistics, both_ropes

_WINDOW = f"int pre_tokens={2**63 - 1}, int next_tokens={2**63 - 1}"


@define(
    "npu_sparse_flash_attention_enhance(Tensor query, Tensor key, Tensor value, Tensor sparse_indices,"
    " float scale_value, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None,"
    " Tensor? actual_seq_lengths_kv=None, Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1,"
    f' str layout_query="BSND", str layout_kv="BSND", int sparse_mode=3, {_WINDOW}, int attention_mode=0,'
    " bool return_softmax_lse=False) -> (Tensor, Tensor, Tensor)",
    fake=lambda query, value, return_softmax_lse, **_: _outputs.attention(query, value, return_softmax_lse),
)
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    sparse_block_size: int,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    return_softmax_lse: bool,
    **_: Any,
) -> tuple[Tensor, ...]:
    sequences = samples(
        query, key, sparse_mode, {"layout_query": layout_query, "layout_kv": layout_kv},
        actual_seq_lengths_query=actual_seq_lengths_query, actual_seq_lengths_kv=actual_seq_lengths_kv,
    )  # fmt: skip
    check_shape("value", value, [*key.shape[:-1], "Dv"])
    logits_of, values = Logits(query, key, query_rope, key_rope, scale_value), table_of(value, query)
    out, maximum, total = (output.zero_() for output in _outputs.attention(query, value, keep=True))
    # A finite maximum lets callers merge the statistics of a query that has no key.
    lowest = torch.finfo(maximum.dtype).min
    maxima, totals = maximum.fill_(lowest).flatten(0, -2), total.flatten(0, -2)
    for tile in tiles(sequences, query, key, sparse_indices, sparse_block_size):
        logits = logits_of.of(tile, *logits_of.operands(tile))
        largest = logits.amax(-1, keepdim=True).clamp_min_(lowest)
        weights = logits.sub_(largest).exp_()
        weight = weights.sum(-1, keepdim=True)  # at least the largest key's 1, or 0 without a key
        tokens(out)[tile.queries] = weights @ tile.gather(values) / weight.clamp_min(1)
        maxima[tile.queries], totals[tile.queries] = largest[..., 0], weight[..., 0]
    return out, *((maximum, total) if return_softmax_lse else omitted(query, 2))


@define(
    "npu_sparse_flash_attention_grad_enhance(Tensor query, Tensor key, Tensor value, Tensor sparse_indices,"
    " Tensor d_out, Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, int sparse_block_size,"
    " Tensor? query_rope=None, Tensor? key_rope=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None,"
    f' str layout="BSND", int sparse_mode=3, {_WINDOW}, int attention_mode=0, bool deterministic=False)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    fake=lambda query, key, value, query_rope, key_rope, **_: like(
        query, key, value, *both_ropes(query_rope, key_rope)
    ),
)
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    d_out: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    sparse_block_size: int,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    layout: str,
    sparse_mode: int,
    **_: Any,
) -> Tensors5:
    query_rope, key_rope = both_ropes(query_rope, key_rope)
    sequences = samples(
        query, key, sparse_mode, {"layout": layout}, actual_seq_qlen=actual_seq_qlen, actual_seq_kvlen=actual_seq_kvlen
    )
    check_shape("value", value, [*key.shape[:-1], "Dv"])
    check_shape("out", out, [*query.shape[:-1], value.shape[-1]])
    check_shape("d_out", d_out, out.shape)
    logits_of, values = Logits(query, key, query_rope, key_rope, scale_value), table_of(value, query)
    statistics, width = Statistics(query, softmax_max, softmax_sum), query.shape[-1]
    d_query, d_query_rope = (gradient.zero_() for gradient in like(query, query_rope))
    d_keys, d_values = torch.zeros_like(logits_of.table), torch.zeros_like(values)
    d_out, out = tokens(d_out), tokens(out)
    for tile in tiles(sequences, query, key, sparse_indices, sparse_block_size):
        queries, keys = logits_of.operands(tile)
        weights = statistics.probabilities(tile, logits_of.of(tile, queries, keys))
        d_rows = d_out[tile.queries].to(values.dtype)
        along_row = (d_rows * out[tile.queries]).sum(-1, keepdim=True)
        d_logits = (d_rows @ tile.gather(values).mT).sub_(along_row).mul_(weights).mul_(scale_value)
        tokens(d_query)[tile.queries], tokens(d_query_rope)[tile.queries] = (d_logits @ keys).tensor_split([width], -1)
        tile.add_to(d_keys, d_logits.mT @ queries)
        tile.add_to(d_values, weights.mT @ d_rows)
    d_key, d_key_rope = from_table(d_keys[:, :width], key), from_table(d_keys[:, width:], key_rope)
    return d_query, d_key, from_table(d_values, value), d_query_rope, d_key_rope
