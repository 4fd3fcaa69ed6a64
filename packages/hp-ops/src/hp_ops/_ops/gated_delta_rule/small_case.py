"""The self-check's case: fewer heads and tokens, but more than one chunk."""

from typing import Any

from hp_ops._self_check.operand import Operand, boundaries, few, normal


def chunk_gated_delta_rule(
    tokens: int, q: Operand, k: Operand, v: Operand, g: Operand, beta: Operand, initial_state: Operand | None,
    use_qk_l2norm_in_kernel: bool, cu_seqlens: Operand | None, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    batch, key_heads, key_size, value_size = few(q.shape[0], 2), few(q.shape[2], 2), q.shape[3], v.shape[3]
    heads = key_heads * few(v.shape[2] // q.shape[2], 2)
    # The second of two packed sequences has two thirds of the tokens, and must cross a chunk too.
    length = few(q.shape[1], tokens if cu_seqlens is None else 3 * tokens // 2)
    cu_seqlens, keys = boundaries(cu_seqlens, length), (batch, length, key_heads, key_size)
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if initial_state is not None:
        initial_state = initial_state.resized(sequences, heads, key_size, value_size)
    return {
        "q": q.resized(*keys),
        "k": k.resized(*keys, values=normal(1.0 if use_qk_l2norm_in_kernel else key_size**-0.5)),
        "v": v.resized(batch, length, heads, value_size),
        # A strong decay would hide an error in the state that one chunk hands to the next.
        "g": g.resized(batch, length, heads, *g.shape[3:], values=lambda draw, shape: draw(*shape).sigmoid() * -0.1),
        "beta": beta.resized(batch, length, heads, values=lambda draw, shape: draw(*shape).sigmoid()),
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
    }
