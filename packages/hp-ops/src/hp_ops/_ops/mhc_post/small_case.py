"""The self-check's case: fewer tokens, with the same streams and width."""

from typing import Any

from hp_ops._self_check.operand import Operand


def mhc_post(
    tokens: int, x: Operand, residual: Operand, h_post: Operand, h_res: Operand | None, **_: Any
) -> dict[str, Any]:
    count = tokens // 8
    return {
        "x": x.shortened(count),
        "residual": residual.shortened(count),
        "h_post": h_post.shortened(count),
        "h_res": h_res and h_res.shortened(count, features=2),
    }
