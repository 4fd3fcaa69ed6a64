"""Kernels over the keys that each query lists. `listed_keys.py` describes the table and the listing that they take."""

from collections.abc import Mapping
from typing import Any

import triton.language as tl

from hp_ops._core.triton_gather import gather_operand
from hp_ops._core.triton_language import device_function, dot, kernel, load, offset_of, widen
from hp_ops._ops.lightning_indexer.triton_kernels import relu


def assumed_contents(arguments: Mapping[str, Any]) -> dict[str, list[int]]:
    """A dry run works out these kernels' cost for queries that all fill their lists."""
    return {"extents": [arguments["slots"]]}


@device_function
def key_pointers(table: tl.tensor, table_rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """`[len(table_rows), COLUMNS]` pointers, with 64-bit offsets because a table may pass 2^31 elements."""
    return table + (table_rows.to(tl.int64) * COLUMNS)[:, None] + tl.arange(0, COLUMNS)[None, :]


@device_function
def query_start(
    query: tl.tensor, token: tl.tensor, sequence: tl.tensor, sample_stride: tl.tensor, token_stride: tl.tensor
) -> tl.tensor:
    """Where a token of the flattened batch has its heads."""
    return query + offset_of(token // sequence, sample_stride) + offset_of(token % sequence, token_stride)


@device_function
def load_heads(
    start: tl.tensor, table: tl.tensor, head: tl.tensor, heads: tl.tensor, head_stride: tl.tensor, width: tl.tensor,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A `[HEADS, COLUMNS]` tile of one query, in the table's dtype. Heads may lie a whole sequence apart."""
    lanes, columns = head + tl.arange(0, HEADS), tl.arange(0, COLUMNS)
    live = (lanes < heads)[:, None] & (columns < width)[None, :]
    tile = tl.load(start + (lanes.to(tl.int64) * head_stride)[:, None] + columns[None, :], mask=live, other=0.0)
    if table.dtype.element_ty == tl.float32:
        tile = widen(tile)
    return tile


@kernel
def list_rows(
    indices: tl.tensor, table_rows: tl.tensor, extents: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, length: tl.tensor, listed: tl.tensor, slots: tl.tensor,
    PADDING: tl.constexpr,
) -> None:  # fmt: skip
    """The `[tokens, listed]` indices as `[tokens, slots]` table rows, and where each query's last real one ends."""
    lanes = tl.arange(0, PADDING)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        # An extent is at least 1. Ascend clears a sum of products in its loop's first trip, so there must be one.
        first_row, ends = PADDING + (first + token) // sequence * length, tl.full((PADDING,), 1.0, tl.float32)
        for slot in range(0, slots, PADDING):
            index = tl.load(indices + offset_of(token, listed) + slot + lanes, mask=slot + lanes < listed, other=-1)
            real = (index.to(tl.float32) >= 0.0) & (index.to(tl.float32) < tl.cast(length, tl.float32))
            rows = tl.where(real, index.to(tl.int32) + first_row, lanes)
            tl.store(table_rows + offset_of(token, slots) + slot + lanes, rows)
            ends = tl.where(real, (slot + lanes + 1).to(tl.float32), ends)
        tl.store(extents + token, tl.max(ends, 0).to(tl.int32))


@kernel
def listed_scores(
    query: tl.tensor, sample_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    heads: tl.tensor, width: tl.tensor, table: tl.tensor, table_rows: tl.tensor, extents: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, slots: tl.tensor,
    weights: tl.tensor, scores: tl.tensor, scores_stride: tl.tensor,
    HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, REWRITE: tl.constexpr,
) -> None:  # fmt: skip
    """`[tokens, slots]` scores from `[tokens, heads]` weights. Tiles past a query's extent are left unwritten."""
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        start = query_start(query, first + token, sequence, sample_stride, token_stride)
        for slot in range(0, tl.load(extents + token), KEYS):
            lanes = slot + tl.arange(0, KEYS)
            rows = tl.load(table_rows + offset_of(token, slots) + lanes)
            keys = gather_operand(key_pointers(table, rows, COLUMNS), REWRITE)
            sums = tl.zeros((KEYS,), tl.float32)
            for head in range(0, heads, HEADS):
                head_lanes = head + tl.arange(0, HEADS)
                weight = load(weights + offset_of(token, heads) + head_lanes, head_lanes < heads)
                queries = load_heads(start, table, head, heads, head_stride, width, HEADS, COLUMNS)
                sums += tl.sum(relu(dot(queries, tl.trans(keys))) * weight[:, None], 0)
            tl.store(scores + offset_of(token, scores_stride) + lanes, sums)
