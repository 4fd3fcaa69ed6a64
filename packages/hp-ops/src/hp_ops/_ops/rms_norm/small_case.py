"""The self-check's cases: fewer rows, of the same width."""

from typing import Any

from hp_ops._self_check.operand import Operand, normal


def rms_norm(tokens: int, x: Operand, weight: Operand | None, eps: float, **_: Any) -> dict[str, Any]:
    small = normal(max(2 * eps**0.5, 1e-3))  # Larger values would hide a wrong epsilon.
    return {"x": x.shortened(tokens // 4, values=small), "weight": weight and weight.filled(normal(0.3, 1.0))}


def gated_rms_norm(
    tokens: int, x: Operand, gate: Operand, weight: Operand | None, eps: float, **_: Any
) -> dict[str, Any]:
    return {**rms_norm(tokens, x, weight, eps), "gate": gate.shortened(tokens // 4, values=normal(2.0))}
