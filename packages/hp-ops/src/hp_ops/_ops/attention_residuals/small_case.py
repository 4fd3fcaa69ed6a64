"""The self-check's case: fewer tokens and blocks, of the same width."""

from typing import Any

from hp_ops._self_check.operand import Operand, few, normal


def block_attention_residuals(
    tokens: int, prefix: Operand, history: Operand, projection: Operand, norm_weight: Operand, **_: Any
) -> dict[str, Any]:
    rows, blocks, width = few(history.shape[0], tokens // 4), few(history.shape[1], 5), history.shape[2]
    return {
        "prefix": prefix.resized(rows, width),
        "history": history.resized(rows, blocks, width),
        "projection": projection.filled(normal(width**-0.5)),
        "norm_weight": norm_weight.filled(normal(0.3, 1.0)),
    }
