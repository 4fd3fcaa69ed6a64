"""The self-check's cases: fewer rows, of the same width."""

from typing import Any

from hp_ops._self_check.operand import Operand, normal


def rms_norm(tokens: int, x: Operand, weight: Operand | None, **_: Any) -> dict[str, Any]:
    return {"x": x.shortened(tokens // 4), "weight": weight and weight.filled(normal(0.3, 1.0))}


def gated_rms_norm(tokens: int, x: Operand, gate: Operand, weight: Operand | None, **_: Any) -> dict[str, Any]:
    return {**rms_norm(tokens, x, weight), "gate": gate.shortened(tokens // 4, values=normal(2.0))}
