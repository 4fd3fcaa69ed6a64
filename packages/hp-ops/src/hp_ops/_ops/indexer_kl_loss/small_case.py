"""The self-check's case: a few queries and shorter lists, with the same heads and widths."""

from typing import Any

from hp_ops._ops.sparse_attention.small_case import full_lists_among
from hp_ops._self_check.operand import Operand, few, integers, normal, rounded

_KEYS, _LISTED = 300, 256
# Products of whole numbers are exact, so every precision agrees on which side of the ReLU one falls.
_WHOLE = integers(-2, 3)


def indexer_kl_loss(
    tokens: int, index_query: Operand, index_key: Operand, merge_weight: Operand, attention_query: Operand,
    compressed_key: Operand, topk_indices: Operand, attention_scale: float, loss_coeff: float,
    compress_ratio: int, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    batch, queries = few(index_query.shape[0], 2), few(index_query.shape[1], tokens // 16)
    keys, listed = few(index_key.shape[1], _KEYS), rounded(topk_indices.shape[2], _LISTED)
    lists = integers(-1 - keys // 8, keys)
    if compress_ratio:  # The last queries see a few keys, and some tokens are in none.
        keys, listed = few(index_key.shape[1], 5), few(topk_indices.shape[2], 8)
        queries = few(index_query.shape[1], keys * compress_ratio + compress_ratio // 2)
        lists = full_lists_among(keys, compress_ratio, 0)
    (index_heads, index_width), heads, width = index_query.shape[2:], attention_query.shape[1], attention_query.shape[3]
    # With these spreads the student's logits and the teacher's have a variance near 1.
    weights = normal(max(index_heads * index_width, 1) ** -0.5)
    spread = 1 / (abs(attention_scale) * width**0.5) if attention_scale and width else 1.0
    return {
        "index_query": index_query.resized(batch, queries, index_heads, index_width, values=_WHOLE),
        "index_key": index_key.resized(batch, keys, index_width, values=_WHOLE),
        "merge_weight": merge_weight.resized(batch, queries, index_heads, values=weights),
        "attention_query": attention_query.resized(batch, heads, queries, width, values=normal(spread)),
        "compressed_key": compressed_key.resized(batch, keys, width),
        "topk_indices": topk_indices.resized(batch, queries, listed, values=lists),
        "loss_coeff": 1.0,  # A small one would leave fp16 gradients nothing but rounding.
    }
