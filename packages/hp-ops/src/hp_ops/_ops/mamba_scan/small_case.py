"""The self-check's case: fewer heads and tokens, but more than one chunk."""

from typing import Any

from hp_ops._self_check.operand import Operand, few, normal


def mamba_chunk_scan(
    tokens: int, x: Operand, dt: Operand, g: Operand, b: Operand, c: Operand, skip: Operand | None,
    initial_state: Operand | None, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    batch, length, groups = few(x.shape[0], 2), few(x.shape[1], tokens), few(b.shape[2], 2)
    heads, width, size = groups * few(x.shape[2] // b.shape[2], 2), x.shape[3], b.shape[3]
    return {
        "x": x.resized(batch, length, heads, width),
        "dt": dt.resized(batch, length, heads, values=lambda draw, shape: draw(*shape).sigmoid()),
        # A strong decay would hide an error in the state that one chunk hands to the next.
        "g": g.resized(batch, length, heads, values=lambda draw, shape: draw(*shape).sigmoid() * -0.1),
        "b": b.resized(batch, length, groups, size, values=normal(size**-0.5)),
        "c": c.resized(batch, length, groups, size),
        "skip": skip and skip.resized(heads),
        "initial_state": initial_state and initial_state.resized(batch, heads, width, size),
    }
