"""Each kernel takes a span of `tokens` queries. Scores, weights and their gradients are `[tokens, heads, listed]`.

Keys are gathered and scattered without a mask: Ascend reads a gathered row whole whatever its mask says, and turns a
masked scatter into a loop over single elements. So a table's rows are whole tiles wide, and each sample's `length` keys
are followed by `PADDING` rows of zeros for padding to point at.
"""

import triton.language as tl

from hp_ops._core.triton_gather import gather_operand, scatter_add
from hp_ops._core.triton_language import device_function, dot, kernel, load, offset_of, store, tile_pointers


@device_function
def _listed(
    indices: tl.tensor, token: tl.tensor, slots: tl.tensor, listed: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The rows that a query's slots name, and which of them are real."""
    rows = tl.load(indices + offset_of(token, listed) + slots, mask=slots < listed, other=-1)
    return rows, (rows >= 0) & (rows < length)


@device_function
def _row_starts(
    indices: tl.tensor, token: tl.tensor, slot: tl.tensor, listed: tl.tensor, sample: tl.tensor, length: tl.tensor,
    width: tl.tensor, PADDING: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[KEYS, 1]` offsets into the table, in 64 bits because it may pass 2^31 elements."""
    rows, real = _listed(indices, token, slot + tl.arange(0, KEYS), listed, length)
    spare = length + slot % PADDING + tl.arange(0, KEYS)
    rows = tl.where(real, rows, spare).to(tl.int64) + offset_of(sample, length + PADDING)
    return (rows * (COLUMNS * tl.cdiv(width, COLUMNS)))[:, None]


@device_function
def _operand(
    matrix: tl.tensor, head: tl.tensor, heads: tl.tensor, stride: tl.tensor, columns: tl.tensor, width: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of one query's `[heads, width]` matrix, in its own dtype."""
    live = (head + tl.arange(0, HEADS) < heads)[:, None] & (columns < width)[None, :]
    return tl.load(tile_pointers(matrix, head, stride, columns, HEADS), mask=live, other=0.0)


@kernel
def dots_with_keys(
    query: tl.tensor, d_out: tl.tensor, table: tl.tensor, indices: tl.tensor, scores: tl.tensor, d_weights: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, length: tl.tensor,
    heads: tl.tensor, listed: tl.tensor, width: tl.tensor,
    PADDING: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, REWRITE: tl.constexpr,
) -> None:  # fmt: skip
    """`scores = query . keys`, and from the same gather `d_weights = d_out . keys`, unless those two are None."""
    head_tiles, key_tiles = tl.cdiv(heads, HEADS), tl.cdiv(listed, KEYS)
    for task in range(tl.program_id(0), tokens * head_tiles * key_tiles, tl.num_programs(0)):
        token, head = task // key_tiles // head_tiles, task // key_tiles % head_tiles * HEADS
        sample, slot = (first + token) // sequence, task % key_tiles * KEYS
        slots = slot + tl.arange(0, KEYS)
        rows = _row_starts(indices, token, slot, listed, sample, length, width, PADDING, KEYS, COLUMNS)
        start = offset_of(token, heads) * width
        sums, d_sums = tl.zeros((HEADS, KEYS), tl.float32), tl.zeros((HEADS, KEYS), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            keys = tl.trans(gather_operand(table + rows + columns[None, :], REWRITE))
            sums += dot(_operand(query + start, head, heads, width, columns, width, HEADS), keys)
            if d_out is not None:
                d_sums += dot(_operand(d_out + start, head, heads, width, columns, width, HEADS), keys)
        live = (head + tl.arange(0, HEADS) < heads)[:, None] & (slots < listed)[None, :]
        scratch = offset_of(token, heads) * listed
        tl.store(tile_pointers(scores + scratch, head, listed, slots, HEADS), sums, mask=live)
        if d_out is not None:
            tl.store(tile_pointers(d_weights + scratch, head, listed, slots, HEADS), d_sums, mask=live)


@device_function
def _logits(pointers: tl.tensor, live: tl.tensor, real: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(real[None, :], load(pointers, live) * scale, float("-inf"))


@kernel
def softmax(
    scores: tl.tensor, d_weights: tl.tensor, indices: tl.tensor, sinks: tl.tensor,
    weights: tl.tensor, d_scores: tl.tensor, d_sinks: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, heads: tl.tensor, listed: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The weights beside the sink; given `d_weights`, also `d_scores` and the `[tokens, heads]` terms of `d_sinks`."""
    head_tiles = tl.cdiv(heads, HEADS)
    for task in range(tl.program_id(0), tokens * head_tiles, tl.num_programs(0)):
        token, head = task // head_tiles, task % head_tiles * HEADS
        head_lanes, scratch = head + tl.arange(0, HEADS), offset_of(token, heads) * listed
        # The sink starts the running softmax. Kept finite, it leaves an empty row defined.
        sink = tl.maximum(load(sinks + head_lanes, head_lanes < heads), -1e38, propagate_nan=tl.PropagateNan.ALL)
        peak, total, along_row = sink, tl.full((HEADS,), 1.0, tl.float32), tl.zeros((HEADS,), tl.float32)
        for slot in range(0, listed, KEYS):
            slots = slot + tl.arange(0, KEYS)
            live = (head_lanes < heads)[:, None] & (slots < listed)[None, :]
            real = _listed(indices, token, slots, listed, length)[1]
            logits = _logits(tile_pointers(scores + scratch, head, listed, slots, HEADS), live, real, scale)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            terms, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(terms, 1)
            if d_weights is not None:
                terms *= load(tile_pointers(d_weights + scratch, head, listed, slots, HEADS), live)
                along_row = along_row * decay + tl.sum(terms, 1)
        inverse = 1.0 / total
        along_row *= inverse
        for slot in range(0, listed, KEYS):
            slots = slot + tl.arange(0, KEYS)
            live = (head_lanes < heads)[:, None] & (slots < listed)[None, :]
            real = _listed(indices, token, slots, listed, length)[1]
            logits = _logits(tile_pointers(scores + scratch, head, listed, slots, HEADS), live, real, scale)
            shares = tl.exp(logits - peak[:, None]) * inverse[:, None]
            store(tile_pointers(weights + scratch, head, listed, slots, HEADS), shares, live)
            if d_weights is not None:
                d_shares = load(tile_pointers(d_weights + scratch, head, listed, slots, HEADS), live)
                d_logits = shares * (d_shares - along_row[:, None])
                store(tile_pointers(d_scores + scratch, head, listed, slots, HEADS), d_logits * scale, live)
        if d_weights is not None:
            d_sink = -tl.exp(sink - peak) * inverse * along_row
            tl.store(d_sinks + offset_of(token, heads) + head_lanes, d_sink, mask=head_lanes < heads)


@kernel
def sums_of_keys(
    weights: tl.tensor, table: tl.tensor, indices: tl.tensor, out: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, length: tl.tensor,
    heads: tl.tensor, listed: tl.tensor, width: tl.tensor,
    PADDING: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, REWRITE: tl.constexpr,
) -> None:  # fmt: skip
    """`out = weights @ keys`: the output from the weights, or the query's gradient from the scores'."""
    head_tiles, column_tiles = tl.cdiv(heads, HEADS), tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tokens * head_tiles * column_tiles, tl.num_programs(0)):
        token, head = task // column_tiles // head_tiles, task // column_tiles % head_tiles * HEADS
        columns = task % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        sample, own_weights = (first + token) // sequence, weights + offset_of(token, heads) * listed
        sums = tl.zeros((HEADS, COLUMNS), tl.float32)
        for slot in range(0, listed, KEYS):
            slots = slot + tl.arange(0, KEYS)
            rows = _row_starts(indices, token, slot, listed, sample, length, width, PADDING, KEYS, COLUMNS)
            keys = gather_operand(table + rows + columns[None, :], REWRITE)
            sums += dot(_operand(own_weights, head, heads, listed, slots, listed, HEADS), keys)
        live = (head + tl.arange(0, HEADS) < heads)[:, None] & (columns < width)[None, :]
        store(tile_pointers(out + offset_of(token, heads) * width, head, width, columns, HEADS), sums, live)


@kernel
def key_gradients(
    d_scores: tl.tensor, query: tl.tensor, weights: tl.tensor, d_out: tl.tensor, d_listed: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, listed: tl.tensor, width: tl.tensor,
    HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`[tokens, listed, width]`: each listed row's gradient, as a key and as a value, summed over the heads."""
    key_tiles, column_tiles = tl.cdiv(listed, KEYS), tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tokens * key_tiles * column_tiles, tl.num_programs(0)):
        token, slot = task // column_tiles // key_tiles, task // column_tiles % key_tiles * KEYS
        slots, columns = slot + tl.arange(0, KEYS), task % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        scratch, start = offset_of(token, heads) * listed, offset_of(token, heads) * width
        sums = tl.zeros((KEYS, COLUMNS), tl.float32)
        for head in range(0, heads, HEADS):
            as_key = tl.trans(_operand(d_scores + scratch, head, heads, listed, slots, listed, HEADS))
            sums += dot(as_key, _operand(query + start, head, heads, width, columns, width, HEADS))
            as_value = tl.trans(_operand(weights + scratch, head, heads, listed, slots, listed, HEADS))
            sums += dot(as_value, _operand(d_out + start, head, heads, width, columns, width, HEADS))
        live = (slots < listed)[:, None] & (columns < width)[None, :]
        store(tile_pointers(d_listed + offset_of(token, listed) * width, slot, width, columns, KEYS), sums, live)


@kernel
def add_to_keys(
    d_listed: tl.tensor, indices: tl.tensor, d_table: tl.tensor,
    first: tl.tensor, tokens: tl.tensor, sequence: tl.tensor, length: tl.tensor, listed: tl.tensor, width: tl.tensor,
    PADDING: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, GPU: tl.constexpr,
) -> None:  # fmt: skip
    """Add the rows that `key_gradients` wrote to the table's."""
    key_tiles, column_tiles = tl.cdiv(listed, KEYS), tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tokens * key_tiles * column_tiles, tl.num_programs(0)):
        token, slot = task // column_tiles // key_tiles, task // column_tiles % key_tiles * KEYS
        slots, columns = slot + tl.arange(0, KEYS), task % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = (slots < listed)[:, None] & (columns < width)[None, :]
        tile = load(tile_pointers(d_listed + offset_of(token, listed) * width, slot, width, columns, KEYS), live)
        sample = (first + token) // sequence
        rows = _row_starts(indices, token, slot, listed, sample, length, width, PADDING, KEYS, COLUMNS)
        scatter_add(d_table + rows + columns[None, :], tile, GPU)
