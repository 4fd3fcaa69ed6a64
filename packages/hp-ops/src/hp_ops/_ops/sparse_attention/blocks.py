"""Cuts a call into spans of queries that fit a scratch, and says which block of rows each query is multiplied with.

A query's block is either its own list, or all the rows that a tile of 64 queries can reach. A shared block has rows
that a query leaves out, so it costs more products and scores. But it is gathered, and its gradient is scattered, once
for the tile and not once for each query.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hp_ops._core.tiling import ceil_div, previous_power_of_2, spans
from hp_ops._ops.sparse_attention.pattern import Pattern

# Each sample's rows are followed by so many rows of zeros. Padding is spread over them, because atomics queue up.
PADDING = 64
# A block's length is a multiple of this, which aligns the rows of its scores.
ALIGNMENT = 16
_TILE = 64
# Moving a row into a block and its gradient back takes about as long as this many heads' work on that row.
_HEADS_FOR_A_GATHER = 192
# The scratch is as large as the query, within these bounds.
_LEAST_SCRATCH, _MOST_SCRATCH = 40 << 20, 256 << 20
# Working out the rows and their counts takes many small launches, so it is done for several spans at once.
_SCRATCH_FOR_A_COUNT = 32


class Span(NamedTuple):
    samples: slice
    tokens: slice
    rows: Tensor  # int32 [blocks, columns], into all samples' padded rows
    counts: Tensor  # fp32 [queries, columns], with gaps between its rows: how often a query lists each row of its block

    @property
    def shares_blocks(self) -> bool:
        return len(self.rows) < len(self.counts)


class Scratch(NamedTuple):
    """The bytes that a pass holds at once."""

    score: int  # for each head of a query and row of its block
    row: int  # for each row of a block
    query: int  # for each query


def _columns(pattern: Pattern, queries: int, tile: int) -> int:
    """The length of the blocks of the first `queries` queries."""
    length = pattern.listed(queries) if tile == 1 else pattern.band(tile) + pattern.reach(queries)
    return max(ceil_div(length, ALIGNMENT), 1) * ALIGNMENT


def _tiled_queries(pattern: Pattern, tile: int) -> int:
    """How many of the first queries are cheaper with shared blocks. Later queries reach more rows."""
    _, heads, length, _ = pattern.query.shape
    if pattern.is_plain:  # These promise that a row which no query lists may hold anything.
        return 0

    def lists_are_cheaper(queries: int) -> bool:
        shared = _columns(pattern, queries, tile) * (heads + _HEADS_FOR_A_GATHER / tile)
        return _columns(pattern, queries, 1) * (heads + _HEADS_FOR_A_GATHER) <= shared

    return tile * bisect_left(range(tile, length + 1, tile), True, key=lists_are_cheaper)


def _pieces(samples: slice, tokens: slice, room: int, tile: int) -> Iterator[tuple[slice, slice]]:
    """Pieces of at most `room` queries, or of one tile: several samples, or whole tiles of one."""
    length = tokens.stop - tokens.start
    for some in spans(samples.stop - samples.start, max(room // length, 1)):
        for part in spans(length, max(room // tile, 1) * tile):
            yield _moved(some, samples.start), _moved(part, tokens.start)


def _moved(part: slice, distance: int) -> slice:
    return slice(part.start + distance, part.stop + distance)


def _rows_and_counts(pattern: Pattern, samples: slice, tokens: slice, tile: int) -> tuple[Tensor, Tensor]:
    """`[samples, blocks, columns]` and `[samples, tokens, columns]`."""
    columns, length = _columns(pattern, tokens.stop, tile), pattern.key_value.shape[2]
    if tile == 1:
        rows = pattern.lists(samples, tokens)
        if rows.shape[2] < columns:
            rows = functional.pad(rows, (0, columns - rows.shape[2]), value=-1)
        counts = (rows >= 0).float().contiguous()
    else:
        rows, counts = pattern.tiles(samples, tokens, tile, columns)
    spare = torch.arange(length, length + PADDING, dtype=torch.int32, device=rows.device)
    spare = spare.repeat(ceil_div(columns, PADDING))[:columns]
    size = length + PADDING
    firsts = torch.arange(samples.start * size, samples.stop * size, size, dtype=torch.int32, device=rows.device)
    return torch.where(rows < 0, spare, rows) + firsts[:, None, None], counts


def spans_of(pattern: Pattern, scratch: Scratch) -> Iterator[Span]:
    batch, heads, length, _ = pattern.query.shape
    budget = min(max(pattern.query.numel() * pattern.query.itemsize, _LEAST_SCRATCH), _MOST_SCRATCH)
    shared = min(_TILE, previous_power_of_2(length))
    tiled = _tiled_queries(pattern, shared)
    for queries, tile in ((slice(0, tiled), shared), (slice(tiled, length), 1)):
        if queries.start == queries.stop:
            continue
        room = budget // (_SCRATCH_FOR_A_COUNT * _columns(pattern, queries.stop, tile))
        for samples, tokens in _pieces(slice(0, batch), queries, room, tile):
            rows, counts = _rows_and_counts(pattern, samples, tokens, tile)
            query_bytes = counts.shape[2] * (heads * scratch.score + ceil_div(scratch.row, tile)) + scratch.query
            for some, part in _pieces(samples, tokens, budget // query_bytes, tile):
                own, places = _moved(some, -samples.start), _moved(part, -tokens.start)
                blocks, columns = slice(places.start // tile, places.stop // tile), _columns(pattern, part.stop, tile)
                own_rows = rows[own, blocks, :columns].flatten(0, 1).contiguous()
                yield Span(some, part, own_rows, counts[own, places, :columns].flatten(0, 1))
