"""The self-check's case: a few queries and shorter lists, with the same heads, width, window and ratio."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hp_ops._core.tiling import ceil_div
from hp_ops._self_check.operand import Operand, Values, few, integers, normal, rounded

if TYPE_CHECKING:
    from hp_ops._conformance.cases import Draw

_KEYS, _LISTED = 300, 256


def full_lists_among(entries: int, compress_ratio: int, query_offset: int) -> Values:
    """Lists that keep the promise of `full_lists`, in a random order."""

    def draw_lists(draw: "Draw", shape: Sequence[int]) -> Tensor:
        batch, queries, listed = shape
        ranks = draw(batch, queries, max(entries, listed), dtype=torch.float32)
        places = torch.arange(ranks.shape[2], device=ranks.device)
        ends = query_offset + torch.arange(1, queries + 1, device=ranks.device)[:, None]
        hidden = places >= (ends // compress_ratio).clamp_max(entries)
        return ranks.masked_fill(hidden, torch.inf).argsort(2).masked_fill(hidden, -1)[..., :listed]

    return draw_lists


def sparse_attention_with_sink(
    tokens: int, query: Operand, key_value: Operand, sparse_indices: Operand | None, sinks: Operand | None,
    scale: float, window_key_value: Operand | None, window_size: int, window_mask: Operand | None,
    compress_ratio: int, query_offset: int, full_lists: bool, value_width: int | None,
) -> dict[str, Any]:  # fmt: skip
    (_, heads, length, width), entries = query.shape, key_value.shape[2]
    # With a window or a ratio, the queries must be enough to share a block and to see an entry.
    enough = tokens // 4 + min(compress_ratio, _LISTED) if window_size or compress_ratio else tokens // 16
    batch, queries = few(query.shape[0], 2), few(length, enough)
    offset = _LISTED * compress_ratio if query_offset else 0
    keys = few(entries, ceil_div(offset + queries, compress_ratio) if compress_ratio else _KEYS)
    spread = 1 / (abs(scale) * width**0.5) if scale else 1.0  # The logits then have a variance of 1.
    case = {
        "query": query.resized(batch, heads, queries, width, values=normal(spread)),
        "key_value": key_value.resized(batch, 1, keys, width),
        "query_offset": offset,
    }
    if sparse_indices is not None:
        lists = full_lists_among(keys, compress_ratio, offset) if full_lists else integers(-1 - keys // 8, keys)
        listed = rounded(sparse_indices.shape[2], _LISTED)
        if full_lists and sparse_indices.shape[2] >= (query_offset + length) // compress_ratio:
            listed = few(listed, max(listed, keys))  # Huawei's kernels take short lists only if every key fits.
        case["sparse_indices"] = sparse_indices.resized(batch, queries, listed, values=lists)
    if sinks is not None:
        case["sinks"] = sinks.filled(normal(shift=3.0))
    if window_key_value is not None:
        earlier = 0 if window_key_value.shape[2] == length else min(window_size, _LISTED)
        case["window_key_value"] = window_key_value.resized(batch, 1, earlier + queries, width)
    if window_mask is not None:
        rows = few(window_mask.shape[0], batch)
        case["window_mask"] = window_mask.resized(rows, queries, window_size, values=integers(0, 4))
    return case
