"""The self-check's case: fewer tokens, with the same streams and width."""

from typing import Any

from hp_ops._self_check.operand import Operand, normal


def gated_mean(tokens: int, x: Operand, gate: Operand) -> dict[str, Any]:
    count = tokens // 8
    return {"x": x.shortened(count, features=2), "gate": gate.shortened(count, features=2, values=normal(2.0))}
