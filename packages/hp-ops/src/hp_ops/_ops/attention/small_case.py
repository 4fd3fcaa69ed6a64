"""The self-check's case: fewer positions and heads, under the same rules of who sees whom."""

from typing import Any

from hp_ops._self_check.operand import Operand, boundaries, few, integers, normal

_MORE_KEYS, _WINDOW, _WIDER_THAN_ALL = 32, 17, 4096


def _lengths(tokens: int, queries: int, keys: int) -> tuple[int, int]:
    """The longer of the two stays the longer."""
    if queries > keys:
        return few(queries, tokens + _MORE_KEYS), few(keys, tokens)
    return few(queries, tokens), few(keys, tokens if keys == queries else tokens + _MORE_KEYS)


def attention(
    tokens: int, query: Operand, key: Operand, value: Operand, scale: float | None, window: int | None,
    sinks: Operand | None, mask: Operand | None, cu_seqlens: Operand | None, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    batch, key_heads, features = few(query.shape[0], 2), few(key.shape[1], 2), query.shape[3]
    heads = key_heads * few(query.shape[1] // key.shape[1], 2)
    queries, keys = _lengths(tokens, query.shape[2], key.shape[2])
    if window is not None:
        window = few(window, _WINDOW if window < max(query.shape[2], key.shape[2]) else _WIDER_THAN_ALL)
    if mask is not None:
        whole = (batch, heads, queries, keys)[4 - len(mask.shape) :]
        mask = mask.resized(*map(few, mask.shape, whole), values=integers(0, 4))
    spread = 1 / (abs(scale) * features**0.5) if scale else 1.0  # The logits then have a variance of 1.
    return {
        "query": query.resized(batch, heads, queries, features, values=normal(spread)),
        "key": key.resized(batch, key_heads, keys, features),
        "value": value.resized(batch, key_heads, keys, value.shape[3]),
        "window": window,
        "sinks": sinks and sinks.resized(heads, values=normal(shift=3.0)),
        "mask": mask,
        "cu_seqlens": boundaries(cu_seqlens, queries),
    }
