"""The self-check's cases: fewer tokens, with the same width and as many routes."""

import math
from typing import Any

from hp_ops._self_check.operand import Operand, few, integers, normal


def moe_token_permute(count: int, /, tokens: Operand, indices: Operand) -> dict[str, Any]:
    rows = few(tokens.shape[0], count // 4)
    return {
        "tokens": tokens.resized(rows, tokens.shape[1]),
        "indices": indices.resized(rows, *indices.shape[1:], values=integers(0, 16)),
    }


def moe_token_unpermute(
    tokens: int, permuted_tokens: Operand, sorted_indices: Operand, probs: Operand | None
) -> dict[str, Any]:
    probs = probs and probs.shortened(tokens // 4, values=normal(0.1, 0.5))
    rows = few(permuted_tokens.shape[0], tokens // 4) if probs is None else math.prod(probs.shape)
    return {
        "permuted_tokens": permuted_tokens.resized(rows, permuted_tokens.shape[1]),
        "sorted_indices": sorted_indices.resized(rows, values=lambda draw, shape: draw(*shape).argsort()),
        "probs": probs,
    }
