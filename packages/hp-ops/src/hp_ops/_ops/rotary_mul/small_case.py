"""The self-check's cases: fewer rows, positions and heads, with the same broadcasting."""

from typing import Any

from hp_ops._self_check.operand import Operand, few


def _shortened(tokens: int, cos: Operand, **operands: Operand) -> dict[str, Any]:
    """The innermost axis along which the tables vary holds the positions. Any other may be the heads."""
    positions = max((axis for axis in range(-len(cos.shape), -1) if cos.shape[axis] > 1), default=None)

    def cut(operand: Operand) -> Operand:
        axes = range(-len(operand.shape), -1)
        sizes = [few(operand.shape[axis], tokens // 2 if axis == positions else 2) for axis in axes]
        return operand.resized(*sizes, operand.shape[-1])

    return {name: cut(operand) for name, operand in {"cos": cos, **operands}.items()}


def rotary_mul(tokens: int, x: Operand, cos: Operand, sin: Operand, **_: Any) -> dict[str, Any]:
    return _shortened(tokens, cos, sin=sin, x=x)


def rotary_mul_qk(tokens: int, query: Operand, key: Operand, cos: Operand, sin: Operand, **_: Any) -> dict[str, Any]:
    return _shortened(tokens, cos, sin=sin, query=query, key=key)
