"""The self-check's case: a few queries and shorter lists, with the same heads and width."""

from typing import Any

from hp_ops._self_check.operand import Operand, few, integers, normal, rounded

_KEYS, _LISTED = 300, 256


def sparse_attention_with_sink(
    tokens: int, query: Operand, key_value: Operand, sparse_indices: Operand, sinks: Operand, scale: float
) -> dict[str, Any]:
    batch, heads, queries, width = (
        few(query.shape[0], 2),
        query.shape[1],
        few(query.shape[2], tokens // 16),
        query.shape[3],
    )
    keys, listed = few(key_value.shape[2], _KEYS), rounded(sparse_indices.shape[2], _LISTED)
    spread = 1 / (abs(scale) * width**0.5) if scale else 1.0  # The logits then have a variance of 1.
    return {
        "query": query.resized(batch, heads, queries, width, values=normal(spread)),
        "key_value": key_value.resized(batch, 1, keys, width),
        "sparse_indices": sparse_indices.resized(batch, queries, listed, values=integers(-1 - keys // 8, keys)),
        "sinks": sinks.filled(normal(shift=3.0)),
    }
