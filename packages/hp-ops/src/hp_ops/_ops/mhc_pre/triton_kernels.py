"""A token's m logits are n for the input gates, n for h_post and n * n for h_res; `MIXES` is m, padded.

With bf16 streams the products are bf16. An fp32 operand then comes in two parts, rounded and the `rest`, and each part
is multiplied. Otherwise the products are fp32 and `rest` is None. The streams are always the right operand, because
Ascend may overwrite the left one.
"""

import triton.language as tl

from hp_ops._core.triton_language import (
    device_function,
    dot,
    kernel,
    load,
    offset_of,
    sigmoid,
    store,
    tile_pointers,
    widen,
)
from hp_ops._core.triton_streams import stream_pointers


@device_function
def _operand(pointers: tl.tensor, live: tl.tensor, rest: tl.tensor) -> tl.tensor:
    """A tile in the dtype of the products."""
    return load(pointers, live) if rest is None else tl.load(pointers, mask=live, other=0.0)


@kernel
def project(
    x: tl.tensor, weight: tl.tensor, weight_rest: tl.tensor, rstd: tl.tensor, mix: tl.tensor,
    x_stride: tl.tensor, rows: tl.tensor, features: tl.tensor, eps: tl.tensor,
    STREAMS: tl.constexpr, MIXES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TWO_LOOPS: tl.constexpr,
) -> None:  # fmt: skip
    """The projection and the RMS of each token's `features` = n * D values.

    Ascend's cube and vector cores each read the values for themselves, side by side. If one loop holds the work of
    both, CANN 9.1's compiler drops the cube core's read. `TWO_LOOPS` gives each its own.
    """
    m: tl.constexpr = STREAMS * (STREAMS + 2)
    mixes = tl.arange(0, MIXES)
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        squares = tl.zeros((ROWS,), tl.float32)
        if TWO_LOOPS:
            for column in range(0, features, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                live = (row_lanes < rows)[:, None] & (columns < features)[None, :]
                wide = load(tile_pointers(x, row, x_stride, columns, ROWS), live)
                squares += tl.sum(wide * wide, 1)
        products = tl.zeros((MIXES, ROWS), tl.float32)
        for column in range(0, features, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live_columns = (columns < features)[None, :]
            live, live_weights = (row_lanes < rows)[:, None] & live_columns, (mixes < m)[:, None] & live_columns
            values = _operand(tile_pointers(x, row, x_stride, columns, ROWS), live, weight_rest)
            if not TWO_LOOPS:
                squares += tl.sum(widen(values) * widen(values), 1)
            weights = _operand(tile_pointers(weight, 0, features, columns, MIXES), live_weights, weight_rest)
            products += dot(weights, tl.trans(values))
            if weight_rest is not None:
                rest = _operand(tile_pointers(weight_rest, 0, features, columns, MIXES), live_weights, weight_rest)
                products += dot(rest, tl.trans(values))
        store(rstd + row_lanes, tl.rsqrt(squares / features + eps), row_lanes < rows)
        live_mixes = (row_lanes < rows)[:, None] & (mixes < m)[None, :]
        store(tile_pointers(mix, row, m, mixes, ROWS), tl.trans(products), live_mixes)


@device_function
def _logits(
    mix: tl.tensor, alpha: tl.tensor, bias: tl.tensor, inverse: tl.tensor, row: tl.tensor, live_rows: tl.tensor,
    PART: tl.constexpr, COUNT: tl.constexpr, PADDED: tl.constexpr, STREAMS: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One of the three parts, `[ROWS, PADDED]`: its logits, the same less their bias, and its mask."""
    lanes = tl.arange(0, PADDED)
    live = live_rows[:, None] & (lanes < COUNT)[None, :]
    mixes = load(tile_pointers(mix + PART * STREAMS, row, STREAMS * (STREAMS + 2), lanes, ROWS), live)
    scaled = mixes * (inverse * tl.load(alpha + PART))[:, None]
    return scaled + load(bias + PART * STREAMS + lanes, lanes < COUNT)[None, :], scaled, live


@kernel
def collapse(
    x: tl.tensor, alpha: tl.tensor, bias: tl.tensor, rstd: tl.tensor, mix: tl.tensor,
    h_in: tl.tensor, h_post: tl.tensor, h_res: tl.tensor,
    x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, eps: tl.tensor,
    STREAMS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    pairs: tl.constexpr = STREAMS * STREAMS
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        live_rows = row + tl.arange(0, ROWS) < rows
        inverse = load(rstd + row + tl.arange(0, ROWS), live_rows)
        res, _, live_res = _logits(mix, alpha, bias, inverse, row, live_rows, 2, pairs, LANES * LANES, STREAMS, ROWS)
        store(tile_pointers(h_res, row, pairs, tl.arange(0, LANES * LANES), ROWS), res, live_res)
        post, _, live_lanes = _logits(mix, alpha, bias, inverse, row, live_rows, 1, STREAMS, LANES, STREAMS, ROWS)
        store(tile_pointers(h_post, row, STREAMS, tl.arange(0, LANES), ROWS), 2.0 * sigmoid(post), live_lanes)
        pre, _, _ = _logits(mix, alpha, bias, inverse, row, live_rows, 0, STREAMS, LANES, STREAMS, ROWS)
        gates = (sigmoid(pre) + eps)[:, :, None]
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live_tile = live_lanes[:, :, None] & (columns < width)[None, None, :]
            streams = load(stream_pointers(x, row, x_stride, width, columns, ROWS, LANES), live_tile)
            live = live_rows[:, None] & (columns < width)[None, :]
            store(tile_pointers(h_in, row, width, columns, ROWS), tl.sum(gates * streams, 1), live)


@device_function
def _store_part(
    d_logits: tl.tensor, d_mix: tl.tensor, gradient: tl.tensor, alpha: tl.tensor, inverse: tl.tensor,
    row: tl.tensor, live: tl.tensor,
    PART: tl.constexpr, PADDED: tl.constexpr, STREAMS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    m: tl.constexpr = STREAMS * (STREAMS + 2)
    lanes = tl.arange(0, PADDED)
    store(tile_pointers(d_logits + PART * STREAMS, row, m, lanes, ROWS), gradient, live)
    scaled = gradient * (inverse * tl.load(alpha + PART))[:, None]
    store(tile_pointers(d_mix + PART * STREAMS, row, m, lanes, ROWS), scaled, live)


@kernel
def logit_gradients(
    x: tl.tensor, alpha: tl.tensor, bias: tl.tensor, rstd: tl.tensor, mix: tl.tensor,
    d_in: tl.tensor, d_post: tl.tensor, d_res: tl.tensor,
    d_logits: tl.tensor, d_mix: tl.tensor, gates: tl.tensor, shrink: tl.tensor,
    x_stride: tl.tensor, d_in_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, eps: tl.tensor,
    STREAMS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The per-token factors of `d_x = gates * d_in + d_mix @ weight - shrink * x`, and `d_logits`."""
    pairs: tl.constexpr = STREAMS * STREAMS
    pair_lanes: tl.constexpr = LANES * LANES
    lanes = tl.arange(0, LANES)
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        live_rows = row + tl.arange(0, ROWS) < rows
        inverse = load(rstd + row + tl.arange(0, ROWS), live_rows)
        pre, scaled, live = _logits(mix, alpha, bias, inverse, row, live_rows, 0, STREAMS, LANES, STREAMS, ROWS)
        d_gates = tl.zeros((ROWS, LANES), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live_columns = (columns < width)[None, :]
            d_tile = load(tile_pointers(d_in, row, d_in_stride, columns, ROWS), live_rows[:, None] & live_columns)
            live_tile = live[:, :, None] & (columns < width)[None, None, :]
            streams = load(stream_pointers(x, row, x_stride, width, columns, ROWS, LANES), live_tile)
            d_gates += tl.sum(streams * d_tile[:, None, :], 2)
        gate = sigmoid(pre)
        store(tile_pointers(gates, row, STREAMS, lanes, ROWS), gate + eps, live)
        gradient = d_gates * gate * (1.0 - gate)
        _store_part(d_logits, d_mix, gradient, alpha, inverse, row, live, 0, LANES, STREAMS, ROWS)
        along_row = tl.sum(gradient * scaled, 1)

        post, scaled, _ = _logits(mix, alpha, bias, inverse, row, live_rows, 1, STREAMS, LANES, STREAMS, ROWS)
        gate = sigmoid(post)
        gradient = 2.0 * load(tile_pointers(d_post, row, STREAMS, lanes, ROWS), live) * gate * (1.0 - gate)
        _store_part(d_logits, d_mix, gradient, alpha, inverse, row, live, 1, LANES, STREAMS, ROWS)
        along_row += tl.sum(gradient * scaled, 1)

        _, res, live_res = _logits(mix, alpha, bias, inverse, row, live_rows, 2, pairs, pair_lanes, STREAMS, ROWS)
        d_pairs = load(tile_pointers(d_res, row, pairs, tl.arange(0, pair_lanes), ROWS), live_res)
        _store_part(d_logits, d_mix, d_pairs, alpha, inverse, row, live_res, 2, pair_lanes, STREAMS, ROWS)
        along_row += tl.sum(d_pairs * res, 1)
        store(shrink + row + tl.arange(0, ROWS), along_row * inverse * inverse / (STREAMS * width), live_rows)


@kernel
def stream_gradients(
    x: tl.tensor, weight: tl.tensor, d_in: tl.tensor, d_mix: tl.tensor, d_mix_rest: tl.tensor,
    gates: tl.tensor, shrink: tl.tensor, d_x: tl.tensor, partials: tl.tensor,
    x_stride: tl.tensor, d_in_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, groups: tl.tensor,
    STREAMS: tl.constexpr, MIXES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one group of tokens in one column tile of one stream, so its weights and their gradient stay on chip.

    Tasks that share a tile of d_in are neighbours, and run at the same time. `gates` is `[n, rows]`. `partials` is
    `[groups, m, n * D]`, or None when the projection is frozen.
    """
    m: tl.constexpr = STREAMS * (STREAMS + 2)
    mixes, features = tl.arange(0, MIXES), STREAMS * width
    for task in range(tl.program_id(0), STREAMS * groups * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        stream, group = task % STREAMS, task // STREAMS % groups
        columns = task // (STREAMS * groups) * COLUMNS + tl.arange(0, COLUMNS)
        start = stream * width
        live_weights = (mixes < m)[:, None] & (columns < width)[None, :]
        weights = _operand(tile_pointers(weight + start, 0, features, columns, MIXES), live_weights, d_mix_rest)
        d_weights = tl.zeros((MIXES, COLUMNS), tl.float32)
        # CANN 8.5's compiler crashes on a sum of products over a loop that starts at a computed value.
        for trip in range(tl.cdiv(rows - group * ROWS, groups * ROWS)):
            row = (trip * groups + group) * ROWS
            row_lanes = row + tl.arange(0, ROWS)
            live = (row_lanes < rows)[:, None] & (columns < width)[None, :]
            live_mixes = (row_lanes < rows)[:, None] & (mixes < m)[None, :]
            values = _operand(tile_pointers(x + start, row, x_stride, columns, ROWS), live, d_mix_rest)
            gate = load(gates + offset_of(stream, rows) + row_lanes, row_lanes < rows)
            d_values = gate[:, None] * load(tile_pointers(d_in, row, d_in_stride, columns, ROWS), live)
            d_values -= load(shrink + row_lanes, row_lanes < rows)[:, None] * widen(values)
            if partials is not None:
                rounded = _operand(tile_pointers(d_mix, row, m, mixes, ROWS), live_mixes, d_mix_rest)
                d_weights += dot(tl.trans(rounded), values)
                if d_mix_rest is not None:
                    rest = _operand(tile_pointers(d_mix_rest, row, m, mixes, ROWS), live_mixes, d_mix_rest)
                    d_weights += dot(tl.trans(rest), values)
            # d_x has the streams' dtype, so the rounded parts are precise enough for it.
            d_values += dot(_operand(tile_pointers(d_mix, row, m, mixes, ROWS), live_mixes, d_mix_rest), weights)
            store(tile_pointers(d_x + start, row, features, columns, ROWS), d_values, live)
        if partials is not None:
            sums = tile_pointers(partials + start, group * m, features, columns, MIXES)
            store(sums, d_weights, live_weights)
