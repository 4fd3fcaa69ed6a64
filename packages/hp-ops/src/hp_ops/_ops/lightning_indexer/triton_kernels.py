"""Scores of all the keys that a span of queries sees, and the steps of the ranking that torch has no one call for."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, dot, kernel, load, offset_of, tile_pointers


@device_function
def relu(values: tl.tensor) -> tl.tensor:
    """Keeps NaN, as torch's does."""
    return tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)


@device_function
def _head_scores(
    query: tl.tensor, weights: tl.tensor, keys: tl.tensor, row: tl.tensor, tokens: tl.tensor, token_stride: tl.tensor,
    width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One head's share of a tile of scores. `query` and `weights` point at that head's first token."""
    row_lanes, columns = row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    live = (row_lanes < tokens)[:, None] & (columns < width)[None, :]
    queries = tl.load(tile_pointers(query, row, token_stride, columns, ROWS), mask=live, other=0.0)
    return relu(dot(queries, tl.trans(keys))) * load(weights + row_lanes, row_lanes < tokens)[:, None]


@kernel
def causal_scores(
    query: tl.tensor, key: tl.tensor, weights: tl.tensor, scores: tl.tensor,
    sample_stride: tl.tensor, token_stride: tl.tensor, head_stride: tl.tensor,
    sequences: tl.tensor, tokens: tl.tensor, length: tl.tensor, first: tl.tensor,
    ratio: tl.tensor, heads: tl.tensor, width: tl.tensor, places: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`[sequences, tokens, places]` scores. A tile of keys that none of its queries sees is left unwritten.

    key is `[sequences, length, width]` and weights `[sequences, heads, tokens]`. `first` tokens precede the span.
    """
    row_tiles, columns = tl.cdiv(tokens, ROWS), tl.arange(0, COLUMNS)
    # Consecutive tasks share their keys, which spreads the hidden tiles evenly over the programs.
    for task in range(tl.program_id(0), tl.cdiv(places, KEYS) * sequences * row_tiles, tl.num_programs(0)):
        row, sample = task % row_tiles * ROWS, task // row_tiles % sequences
        place = task // row_tiles // sequences * KEYS
        if place < (first + tl.minimum(row + ROWS, tokens)) // ratio:
            row_lanes, key_lanes = row + tl.arange(0, ROWS), place + tl.arange(0, KEYS)
            key_pointers = tile_pointers(key + offset_of(sample, length) * width, place, width, columns, KEYS)
            keys = tl.load(key_pointers, mask=(key_lanes < length)[:, None] & (columns < width)[None, :], other=0.0)
            own_query, own_weights = (
                query + offset_of(sample, sample_stride),
                weights + offset_of(sample, heads) * tokens,
            )
            # The first head starts the sum, because CANN 8.5's compiler has no room for a tile of zeros beside it.
            sums = _head_scores(own_query, own_weights, keys, row, tokens, token_stride, width, ROWS, COLUMNS)
            for head in range(1, heads):
                start, head_weights = own_query + offset_of(head, head_stride), own_weights + offset_of(head, tokens)
                sums += _head_scores(start, head_weights, keys, row, tokens, token_stride, width, ROWS, COLUMNS)
            out = tile_pointers(scores + offset_of(sample, tokens) * places, row, places, key_lanes, ROWS)
            tl.store(out, sums, mask=(row_lanes < tokens)[:, None] & (key_lanes < places)[None, :])


@device_function
def _positions(
    positions: tl.tensor, row: tl.tensor, lanes: tl.tensor, listed: tl.tensor, live: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The keys that a tile of scores stands for, in fp32: those in `positions`, or else the columns' own numbers."""
    if positions is None:
        numbers = lanes.to(tl.float32)[None, :]
    else:
        numbers = tl.load(tile_pointers(positions, row, listed, lanes, ROWS), mask=live, other=0).to(tl.float32)
    return numbers


@kernel
def mask_scores(
    scores: tl.tensor, positions: tl.tensor, starts: tl.tensor, ends: tl.tensor, rows: tl.tensor, places: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Give -inf, in place, to each score that is not finite or whose key is outside its row's `[start, end)`."""
    key_tiles = tl.cdiv(places, KEYS)
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS) * key_tiles, tl.num_programs(0)):
        row, lanes = task // key_tiles * ROWS, task % key_tiles * KEYS + tl.arange(0, KEYS)
        row_lanes = row + tl.arange(0, ROWS)
        live = (row_lanes < rows)[:, None] & (lanes < places)[None, :]
        pointers = tile_pointers(scores, row, places, lanes, ROWS)
        values, keys = load(pointers, live), _positions(positions, row, lanes, places, live, ROWS)
        values = tl.where(tl.abs(values) < float("inf"), values, float("-inf"))
        values = tl.where(keys < load(ends + row_lanes, row_lanes < rows)[:, None], values, float("-inf"))
        if starts is not None:
            values = tl.where(keys >= load(starts + row_lanes, row_lanes < rows)[:, None], values, float("-inf"))
        tl.store(pointers, values, mask=live)


@kernel
def mark_chosen(
    scores: tl.tensor, positions: tl.tensor, best: tl.tensor, rows: tl.tensor, places: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, LOG2_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Replace each chosen score by its key's position, and every other by +inf.

    `best` holds each row's `count` highest scores in any order, or is None if there is room for all. Of the keys that
    tie with the lowest of these, as many are chosen as `best` has, earliest first. A score of -inf is never chosen.
    """
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = task * ROWS
        live_rows = (row + tl.arange(0, ROWS) < rows)[:, None]
        cutoff, room = tl.full((ROWS,), float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
        if best is not None:
            for place in range(0, count, KEYS):
                lanes = place + tl.arange(0, KEYS)
                live = live_rows & (lanes < count)[None, :]
                values = tl.load(tile_pointers(best, row, count, lanes, ROWS), mask=live, other=float("inf"))
                lowest = tl.minimum(cutoff, tl.min(values, 1))
                ties = tl.where(values == lowest[:, None], 1.0, 0.0) * tl.where(lanes < count, 1.0, 0.0)[None, :]
                cutoff, room = lowest, tl.where(lowest < cutoff, 0.0, room) + tl.sum(ties, 1)
        for place in range(0, places, KEYS):
            lanes = place + tl.arange(0, KEYS)
            live = live_rows & (lanes < places)[None, :]
            pointers = tile_pointers(scores, row, places, lanes, ROWS)
            values = tl.load(pointers, mask=live, other=float("-inf"))
            marks = tl.where(
                values > float("-inf"), _positions(positions, row, lanes, places, live, ROWS), float("inf")
            )
            if best is not None:
                ties = tl.where(values == cutoff[:, None], 1.0, 0.0)
                tied = tl.sum(ties, 1)
                columns = tl.arange(0, KEYS).to(tl.float32)[None, :]
                # Ties are taken up to the column `end`. As a rule all of a tile's ties fit, or none do.
                end = tl.where(room < tied, 0.0, 1.0) * KEYS
                if tl.max(tl.where((room < tied) & (cutoff > float("-inf")), room, 0.0), 0) > 0.0:
                    # A binary search, because Ascend's cumsum takes one element at a time.
                    step = tl.full((ROWS,), KEYS // 2, tl.float32)
                    for _ in range(LOG2_KEYS):
                        taken = tl.sum(tl.where(columns < (end + step)[:, None], ties, 0.0), 1)
                        end, step = tl.where(taken <= room, end + step, end), step * 0.5
                marks = tl.where(ties * (columns + 1.0) <= end[:, None], marks, float("inf"))
                marks = tl.where(values >= cutoff[:, None], marks, float("inf"))
                room = tl.where(room < tied, 0.0, room - tied)
            tl.store(pointers, marks, mask=live)
