"""The self-check's cases: fewer rows, of the same width."""

from collections.abc import Callable
from typing import Any

import torch

from hp_ops._ops.swiglu.projected import glu_linear
from hp_ops._ops.swiglu.weighted_product import product_of_backward
from hp_ops._self_check.operand import Operand, few_tokens, normal

_PROJECTED = 16


def _gates(limit: float | None) -> Any:
    """Some values pass the limit, so that the clamp is checked."""
    return normal(1.0 if limit is None else min(0.7 * limit, 10.0))


def silu_mul(tokens: int, gate: Operand, up: Operand, limit: float | None, **_: Any) -> dict[str, Any]:
    return {name: each.shortened(tokens // 4, values=_gates(limit)) for name, each in (("gate", gate), ("up", up))}


def swiglu(tokens: int, x: Operand, dim: int, limit: float | None, **_: Any) -> dict[str, Any]:
    dim %= len(x.shape)
    shape = few_tokens((*x.shape[:dim], 1, *x.shape[dim + 1 :]), tokens // 4)
    shape[dim] = x.shape[dim]
    return {"x": x.resized(*shape, values=_gates(limit))}


def weighted_swiglu(tokens: int, x: Operand, weights: Operand, limit: float | None, **_: Any) -> dict[str, Any]:
    small = swiglu(tokens, x, -1, limit)["x"]
    return {"x": small, "weights": weights.resized(*small.shape[:-1])}


def private_case(
    limit: float | None, activation: str, gate: Operand | None = None, up: Operand | None = None,
    x: Operand | None = None, **packing: Any,
) -> tuple[Callable[..., Any], dict[str, Any]] | None:  # fmt: skip
    """A fused MLP chooses its back end as the operator does, but its backward also writes the product."""
    if "weights" in packing:
        return product_of_backward, {"x": x, "limit": limit, "activation": activation, **packing}
    gate = gate or x
    if gate is None or not gate.shape or not gate.requires_grad:
        return None
    width, dtype = gate.shape[-1], torch.promote_types(gate.dtype, (up or gate).dtype)
    if x is not None:
        width, packing["dim"] = width // 2, packing["dim"] % len(x.shape)
        if packing != {"dim": len(x.shape) - 1, "alpha": 1, "up_offset": 0, "interleaved": False}:
            return None
    weight = Operand((_PROJECTED, width), (width, 1), dtype, True, normal(0.1 * width**-0.5))
    return glu_linear, {"gate": gate, "up": up, "weight": weight, "limit": limit, "activation": activation}
