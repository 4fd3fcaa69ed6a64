import math

import torch
from torch import Tensor

from hp_eager._checks import (
    check_dtype,
    check_flag,
    check_floating,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager._packing import check_cu_seqlens, sequence_numbers
from hp_eager._values import check_boundaries_if_readable
from hp_eager.precision import autocast_operand, compute_dtype, without_autocast


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.T) @ value` over the keys that each query sees; zeros if it sees none.

    query is `[B, N, Sq, D]`, key `[B, Nkv, Skv, D]` and value `[B, Nkv, Skv, Dv]`; returns `[B, N, Sq, Dv]` in their
    promoted dtype. The last query stands at the last key. A key is seen if every rule given allows it: `causal`, not
    after the query; `window`, fewer than so many places from it; `mask`, True; `cu_seqlens`, in the same sequence.
    `sinks`, `[N]`, is one more logit a head, unscaled, whose value is zero.
    """
    check_attention(query, key, value, causal, scale, window, sinks, mask, cu_seqlens)
    check_boundaries_if_readable(cu_seqlens, key.shape[2])
    query, key, value = autocast_operand(query), autocast_operand(key), autocast_operand(value)
    dtype, group = compute_dtype(query, key, value), query.shape[1] // key.shape[1]

    places = torch.arange(key.shape[2], device=key.device)
    behind = torch.arange(key.shape[2] - query.shape[2], key.shape[2], device=key.device)[:, None] - places
    visible = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
    if window is not None:
        visible = visible & (behind.abs() < window)
    if mask is not None:
        visible = visible & mask
    if cu_seqlens is not None:
        sequence = sequence_numbers(cu_seqlens.to(key.device), key.shape[2])
        visible = visible & (sequence[:, None] == sequence)

    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    with without_autocast(query):
        scores = query.to(dtype) @ key.to(dtype).repeat_interleave(group, 1).mT * scale
        sink = scores.new_full((), -math.inf) if sinks is None else sinks.to(dtype)[:, None, None]
        # A query that sees no key gives all its weight to the sink.
        sink = torch.where(visible.any(-1, keepdim=True), sink, 0.0).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores.masked_fill(~visible, -math.inf), sink], -1).softmax(-1)[..., :-1]
        out = weights @ value.to(dtype).repeat_interleave(group, 1)
    return out.to(torch.promote_types(torch.promote_types(query.dtype, key.dtype), value.dtype))


def check_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    check_floating(query=query, key=key, value=value)
    check_shape("query", query, ["B", "N", "Sq", "D"])
    batch, heads, queries, features = query.shape
    if features == 0:
        raise ValueError(f"query must have features, but its shape is {list(query.shape)}")
    check_shape("key", key, [batch, "Nkv", "Skv", features])
    check_shape("value", value, [*key.shape[:3], "Dv"])
    if key.shape[1] == 0 or heads % key.shape[1]:
        raise ValueError(f"key must have a head count that divides the query's {heads}, not {key.shape[1]}")
    check_flag("causal", causal)
    if scale is not None:
        check_number("scale", scale)
    if window is not None:
        check_integer("window", window, at_least=1)
    if sinks is not None:
        check_floating(sinks=sinks)
        check_shape("sinks", sinks, [heads])
    if mask is not None:
        _check_mask(mask, (batch, heads, queries, key.shape[2]))
    check_cu_seqlens(cu_seqlens, "query", query, may_be_on_host=True)
    if cu_seqlens is not None and queries != key.shape[2]:
        raise ValueError(f"with cu_seqlens, query and key must be equally long, not {queries} and {key.shape[2]}")
    check_same_device(query=query, key=key, value=value, sinks=sinks, mask=mask)


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    check_dtype("mask", mask, (torch.bool,))
    fits = mask.dim() <= len(scores)
    for size, full in zip(reversed(mask.shape), reversed(scores), strict=False):
        fits = fits and (size == full or size == 1)
    if not fits:
        raise ValueError(f"mask must broadcast to [B, N, Sq, Skv] = {list(scores)}, but it is {list(mask.shape)}")
