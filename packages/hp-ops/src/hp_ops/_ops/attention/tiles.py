"""Cuts attention into tiles: some queries of some heads, against the run of keys that they can see."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hp_ops._core.packing import host_boundaries, token_positions
from hp_ops._core.simulation import host_integers
from hp_ops._core.tiling import ceil_div, rows_per_span, spans

# Rows enough for an efficient matrix product. More queries than this would only widen the causal diagonal.
_TILE_ROWS = 128


@dataclass(frozen=True)
class Tile:
    batch: slice
    kv_heads: slice
    heads: slice
    queries: slice
    keys: slice
    # Both broadcast to `[batch, heads, queries, keys]`.
    bias: Tensor  # -inf on hidden keys, but zero throughout a blind row, whose softmax must stay finite
    blind: Tensor  # True for a query that sees no key

    @property
    def of_queries(self) -> tuple[slice, slice, slice]:
        return self.batch, self.heads, self.queries

    @property
    def of_keys(self) -> tuple[slice, slice, slice]:
        return self.batch, self.kv_heads, self.keys


def tiles(
    query: Tensor, key: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, causal: bool, window: int | None
) -> Iterator[Tile]:
    """Queries that see nothing may be in no tile. The bias has the dtype of `key`."""
    (batch, heads, query_count, _), (_, kv_heads, key_count, _) = query.shape, key.shape
    if key_count == 0:
        return
    group, shift = heads // kv_heads, key_count - query_count
    size = min(max(rows_per_span(query, group * key_count), ceil_div(_TILE_ROWS, group)), _TILE_ROWS, query_count)
    query_spans = spans(query_count, size)
    # A query at place p sees keys from p - back to p + ahead.
    back = query_count + key_count if window is None else window - 1
    ahead = 0 if causal else back
    limits = [[(0, key_count)] * len(query_spans)]
    limits.append([(span.start + shift - back, span.stop + shift + ahead) for span in query_spans])
    sequence = None
    if cu_seqlens is not None:
        limits.append(_sequence_limits(host_boundaries(cu_seqlens, key_count), query_spans))
        # Each token's sequence, named by its first token.
        sequence = torch.arange(key_count, dtype=torch.int32, device=key.device) - token_positions(
            cu_seqlens, key_count
        )
    if mask is not None:
        # Reading a mask waits for the device, which pays only if it differs from tile to tile.
        if mask.shape[2] > size and mask.shape[3] > 1:
            limits.append(_mask_limits(mask, query_spans))
        mask = mask.expand(-1, -1, query_count, key_count)

    for queries, *bounds in zip(query_spans, *limits, strict=True):
        keys = slice(max(start for start, _ in bounds), min(stop for _, stop in bounds))
        if keys.start >= keys.stop:
            continue
        shape, diagonal = (queries.stop - queries.start, keys.stop - keys.start), queries.start + shift - keys.start
        allowed = key.new_ones(shape, dtype=torch.bool).tril_(diagonal + ahead).triu_(diagonal - back)
        if sequence is not None:
            allowed &= sequence[queries, None] == sequence[keys]
        fitting = rows_per_span(query, group * allowed.numel())
        for rows in spans(batch, max(fitting // kv_heads, 1)):
            for kv_span in spans(kv_heads, fitting):
                head_span = slice(kv_span.start * group, kv_span.stop * group)
                if kv_span.start == 0 or (mask is not None and mask.shape[1] > 1):
                    visible = allowed if mask is None else allowed & _part(mask, rows, head_span)[..., queries, keys]
                    bias, blind = _bias_and_blind(visible, key.dtype)
                yield Tile(rows, kv_span, head_span, queries, keys, bias, blind)


def _sequence_limits(boundaries: list[int], query_spans: list[slice]) -> list[tuple[int, int]]:
    """From the start of each span's first sequence to the end of its last."""
    return [
        (boundaries[bisect_right(boundaries, span.start) - 1], boundaries[bisect_right(boundaries, span.stop - 1)])
        for span in query_spans
    ]


def _mask_limits(mask: Tensor, query_spans: list[slice]) -> list[tuple[int, int]]:
    """From the first to the last key that any query of each span sees, in one read."""
    count = mask.shape[3]
    places = torch.arange(count, dtype=torch.int32, device=mask.device)
    ends = []
    for span in query_spans:
        seen = mask[:, :, span].view(torch.uint8).amax((0, 1, 2)).bool()
        ends += [torch.where(seen, places, count).min(), torch.where(seen, places + 1, 0).max()]
    values = host_integers(torch.stack(ends), assumed=[0, count] * len(query_spans))
    return list(zip(values[::2], values[1::2], strict=True))


def _part(mask: Tensor, rows: slice, heads: slice) -> Tensor:
    return mask[rows if mask.shape[0] > 1 else slice(None), heads if mask.shape[1] > 1 else slice(None)]


def _bias_and_blind(visible: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    blind = ~visible.any(-1, keepdim=True)
    return torch.full_like(visible, -math.inf, dtype=dtype).masked_fill_(visible | blind, 0), blind
