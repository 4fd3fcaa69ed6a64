"""A span has `count` blocks of `listed` keys. Each block is multiplied with `rows` rows: all the heads of its queries.

Scores, weights and their gradients are `[count, rows, listed]`, which is also `[tokens, heads, listed]`.
"""

import triton.language as tl

from hp_ops._core.triton_gather import rewritten, scatter_add
from hp_ops._core.triton_language import device_function, dot, kernel, load, offset_of, store, tile_pointers


@device_function
def _operand(
    blocks: tl.tensor, block: tl.tensor, row: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of one of the `[rows, width]` matrices, in its own dtype."""
    live = (row + tl.arange(0, ROWS) < rows)[:, None] & (columns < width)[None, :]
    pointers = tile_pointers(blocks + offset_of(block, rows) * width, row, width, columns, ROWS)
    return tl.load(pointers, mask=live, other=0.0)


@device_function
def _store_scores(
    scores: tl.tensor, tile: tl.tensor, block: tl.tensor, row: tl.tensor, rows: tl.tensor, slot: tl.tensor,
    listed: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    slots = slot + tl.arange(0, KEYS)
    live = (row + tl.arange(0, ROWS) < rows)[:, None] & (slots < listed)[None, :]
    tl.store(tile_pointers(scores + offset_of(block, rows) * listed, row, listed, slots, ROWS), tile, mask=live)


@kernel
def dots_with_keys(
    query: tl.tensor, keys: tl.tensor, scores: tl.tensor,
    count: tl.tensor, rows: tl.tensor, listed: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, REWRITE: tl.constexpr,
) -> None:  # fmt: skip
    """`scores = query . keys`."""
    row_tiles, key_tiles = tl.cdiv(rows, ROWS), tl.cdiv(listed, KEYS)
    for task in range(tl.program_id(0), count * row_tiles * key_tiles, tl.num_programs(0)):
        block, row, slot = task // key_tiles // row_tiles, task // key_tiles % row_tiles * ROWS, task % key_tiles * KEYS
        sums = tl.zeros((ROWS, KEYS), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            right = _operand(keys, block, slot, listed, columns, width, KEYS)
            if REWRITE:
                right = rewritten(right)
            sums += dot(_operand(query, block, row, rows, columns, width, ROWS), tl.trans(right))
        _store_scores(scores, sums, block, row, rows, slot, listed, ROWS, KEYS)


@kernel
def dots_with_held_keys(
    query: tl.tensor, keys: tl.tensor, scores: tl.tensor,
    count: tl.tensor, rows: tl.tensor, listed: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The same for a width of at most `COLUMNS`, and a multiple of `2 * ROWS` rows.

    A program's tasks are consecutive, and share their tile of keys. That fills half of the cube core's buffer, so the
    compiler cannot double every tile. Instead a task has two tiles of queries, and one loads while the other is used.
    """
    row_tiles, key_tiles, columns = rows // (2 * ROWS), tl.cdiv(listed, KEYS), tl.arange(0, COLUMNS)
    tasks = count * key_tiles * row_tiles
    share = tl.cdiv(tasks, tl.num_programs(0))
    start = tl.program_id(0) * share
    stop = tl.minimum(start + share, tasks)
    for held in range(start // row_tiles, tl.cdiv(stop, row_tiles)):
        block, slot = held // key_tiles, held % key_tiles * KEYS
        right = _operand(keys, block, slot, listed, columns, width, KEYS)
        first = tl.maximum(start - held * row_tiles, 0)
        for step in range(tl.minimum(stop - held * row_tiles, row_tiles) - first):
            row = (first + step) * 2 * ROWS
            upper = _operand(query, block, row, rows, columns, width, ROWS)
            lower = _operand(query, block, row + ROWS, rows, columns, width, ROWS)
            upper, lower = dot(upper, tl.trans(right)), dot(lower, tl.trans(right))
            _store_scores(scores, upper, block, row, rows, slot, listed, ROWS, KEYS)
            _store_scores(scores, lower, block, row + ROWS, rows, slot, listed, ROWS, KEYS)


@device_function
def _logits(pointers: tl.tensor, live: tl.tensor, times: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(times[None, :] > 0, load(pointers, live) * scale, float("-inf"))


@kernel
def softmax(
    scores: tl.tensor, d_weights: tl.tensor, counts: tl.tensor, sinks: tl.tensor,
    weights: tl.tensor, d_scores: tl.tensor, d_sinks: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, listed: tl.tensor, counts_stride: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The weights beside the sink; given `d_weights`, also `d_scores` and the `[tokens, heads]` terms of `d_sinks`.

    A key weighs as often as `counts` says. The first `KEYS` scores of a row stay on chip, and the rest are read twice.
    """
    groups, front = tl.cdiv(heads, GROUP), tl.arange(0, KEYS)
    for task in range(tl.program_id(0), tokens * groups, tl.num_programs(0)):
        token, group = task // groups, task % groups * GROUP
        own_counts, scratch = counts + offset_of(token, counts_stride), offset_of(token, heads) * listed
        front_times = load(own_counts + front, front < listed)
        for head in range(group, tl.minimum(group + GROUP, heads), HEADS):
            lanes = head + tl.arange(0, HEADS)
            in_front = (lanes < heads)[:, None] & (front < listed)[None, :]
            # Kept finite, the sink leaves an empty row defined.
            sink = tl.maximum(load(sinks + lanes, lanes < heads), -1e38, propagate_nan=tl.PropagateNan.ALL)
            held = _logits(tile_pointers(scores + scratch, head, listed, front, HEADS), in_front, front_times, scale)
            front_peak = tl.maximum(sink, tl.max(held, 1))
            held = tl.exp(held - front_peak[:, None]) * front_times[None, :]
            peak, total = front_peak, tl.sum(held, 1) + tl.exp(sink - front_peak)
            along_row = tl.zeros((HEADS,), tl.float32)
            if d_weights is not None:
                d_held = load(tile_pointers(d_weights + scratch, head, listed, front, HEADS), in_front)
                along_row = tl.sum(held * d_held, 1)
            for slot in range(KEYS, listed, KEYS):
                slots = slot + front
                live = (lanes < heads)[:, None] & (slots < listed)[None, :]
                times = load(own_counts + slots, slots < listed)
                logits = _logits(tile_pointers(scores + scratch, head, listed, slots, HEADS), live, times, scale)
                new_peak = tl.maximum(peak, tl.max(logits, 1))
                terms, decay = tl.exp(logits - new_peak[:, None]) * times[None, :], tl.exp(peak - new_peak)
                peak, total = new_peak, total * decay + tl.sum(terms, 1)
                if d_weights is not None:
                    terms *= load(tile_pointers(d_weights + scratch, head, listed, slots, HEADS), live)
                    along_row = along_row * decay + tl.sum(terms, 1)
            inverse = 1.0 / total
            along_row *= inverse
            held *= (tl.exp(front_peak - peak) * inverse)[:, None]
            store(tile_pointers(weights + scratch, head, listed, front, HEADS), held, in_front)
            if d_weights is not None:
                d_front = held * (d_held - along_row[:, None]) * scale
                store(tile_pointers(d_scores + scratch, head, listed, front, HEADS), d_front, in_front)
                d_sink = -tl.exp(sink - peak) * inverse * along_row
                tl.store(d_sinks + offset_of(token, heads) + lanes, d_sink, mask=lanes < heads)
            for slot in range(KEYS, listed, KEYS):
                slots = slot + front
                live = (lanes < heads)[:, None] & (slots < listed)[None, :]
                times = load(own_counts + slots, slots < listed)
                logits = _logits(tile_pointers(scores + scratch, head, listed, slots, HEADS), live, times, scale)
                shares = tl.exp(logits - peak[:, None]) * times[None, :] * inverse[:, None]
                store(tile_pointers(weights + scratch, head, listed, slots, HEADS), shares, live)
                if d_weights is not None:
                    d_shares = load(tile_pointers(d_weights + scratch, head, listed, slots, HEADS), live)
                    d_logits = shares * (d_shares - along_row[:, None]) * scale
                    store(tile_pointers(d_scores + scratch, head, listed, slots, HEADS), d_logits, live)


@device_function
def _add_columns(
    d_keys: tl.tensor, slot: tl.tensor, width: tl.tensor, targets: tl.tensor, columns: tl.tensor,
    KEYS: tl.constexpr, GPU: tl.constexpr,
) -> None:  # fmt: skip
    tile = load(tile_pointers(d_keys, slot, width, columns, KEYS), (columns < width)[None, :])
    scatter_add(targets + columns[None, :], tile, GPU)


@kernel
def add_to_keys(
    d_keys: tl.tensor, indices: tl.tensor, d_table: tl.tensor, count: tl.tensor, width: tl.tensor,
    KEYS: tl.constexpr, COLUMNS: tl.constexpr, TAIL: tl.constexpr, GPU: tl.constexpr,
) -> None:  # fmt: skip
    """Add `count` rows, a multiple of `KEYS`, to the rows of the table that `indices` names.

    Ascend turns a masked scatter into a loop over single elements. So the table's rows are whole tiles wide.
    """
    body = width // COLUMNS * COLUMNS
    for task in range(tl.program_id(0), count // KEYS, tl.num_programs(0)):
        slot = task * KEYS
        # These offsets have 64 bits, because the table may pass 2^31 elements.
        starts = (tl.load(indices + slot + tl.arange(0, KEYS)).to(tl.int64) * (body + TAIL))[:, None]
        for column in range(0, body, COLUMNS):
            _add_columns(d_keys, slot, width, d_table + starts, column + tl.arange(0, COLUMNS), KEYS, GPU)
        if TAIL > 0:
            _add_columns(d_keys, slot, width, d_table + starts, body + tl.arange(0, TAIL), KEYS, GPU)
