"""A task is `ROWS` tokens. Their n output streams form one tile, which meets each of the n + 1 sources in turn.

Without `h_res` the streams are not mixed, and the backward neither reads them nor writes their gradient.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, store, tile_pointers
from hp_ops._core.triton_streams import stream_pointers


@device_function
def _shares(
    h_res: tl.tensor, source: tl.tensor, row: tl.tensor, live: tl.tensor,
    STREAMS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[ROWS, LANES]`: what one input stream gives to each output stream."""
    return load(tile_pointers(h_res + source * STREAMS, row, STREAMS * STREAMS, tl.arange(0, LANES), ROWS), live)


@kernel
def forward(
    x: tl.tensor, residual: tl.tensor, h_post: tl.tensor, h_res: tl.tensor, out: tl.tensor,
    x_stride: tl.tensor, residual_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    STREAMS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, LANES)
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        live_rows = (row + tl.arange(0, ROWS) < rows)[:, None]
        live_lanes = live_rows & (lanes < STREAMS)[None, :]
        gates = load(tile_pointers(h_post, row, STREAMS, lanes, ROWS), live_lanes)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows & (columns < width)[None, :]
            mixed = gates[:, :, None] * load(tile_pointers(x, row, x_stride, columns, ROWS), live)[:, None, :]
            live_tile = live_lanes[:, :, None] & (columns < width)[None, None, :]
            if h_res is None:
                mixed += load(stream_pointers(residual, row, residual_stride, width, columns, ROWS, LANES), live_tile)
            else:
                for source in range(STREAMS):
                    shares = _shares(h_res, source, row, live_lanes, STREAMS, LANES, ROWS)
                    values = load(tile_pointers(residual + source * width, row, residual_stride, columns, ROWS), live)
                    mixed += shares[:, :, None] * values[:, None, :]
            store(stream_pointers(out, row, STREAMS * width, width, columns, ROWS, LANES), mixed, live_tile)


@kernel
def backward(
    d_out: tl.tensor, x: tl.tensor, residual: tl.tensor, h_post: tl.tensor, h_res: tl.tensor,
    d_x: tl.tensor, d_residual: tl.tensor, d_post: tl.tensor, d_res: tl.tensor,
    d_out_stride: tl.tensor, x_stride: tl.tensor, residual_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    STREAMS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, LANES)
    sources = lanes.to(tl.float32)[None, :, None]  # Ascend compares integer vectors lane by lane
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        live_rows = (row + tl.arange(0, ROWS) < rows)[:, None]
        live_lanes = live_rows & (lanes < STREAMS)[None, :]
        gates = load(tile_pointers(h_post, row, STREAMS, lanes, ROWS), live_lanes)
        d_gates = tl.zeros((ROWS, LANES), tl.float32)
        d_shares = tl.zeros((ROWS, LANES, LANES), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows & (columns < width)[None, :]
            live_tile = live_lanes[:, :, None] & (columns < width)[None, None, :]
            d_tile = load(stream_pointers(d_out, row, d_out_stride, width, columns, ROWS, LANES), live_tile)
            d_gates += tl.sum(d_tile * load(tile_pointers(x, row, x_stride, columns, ROWS), live)[:, None, :], 2)
            store(tile_pointers(d_x, row, width, columns, ROWS), tl.sum(d_tile * gates[:, :, None], 1), live)
            if h_res is not None:
                for source in range(STREAMS):
                    shares = _shares(h_res, source, row, live_lanes, STREAMS, LANES, ROWS)
                    values = load(tile_pointers(residual + source * width, row, residual_stride, columns, ROWS), live)
                    d_shares += tl.where(sources == source, tl.sum(d_tile * values[:, None, :], 2)[:, None, :], 0.0)
                    d_stream = tile_pointers(d_residual + source * width, row, STREAMS * width, columns, ROWS)
                    store(d_stream, tl.sum(d_tile * shares[:, :, None], 1), live)
        store(tile_pointers(d_post, row, STREAMS, lanes, ROWS), d_gates, live_lanes)
        if h_res is not None:
            live_matrix = live_lanes[:, :, None] & (lanes < STREAMS)[None, None, :]
            store(stream_pointers(d_res, row, STREAMS * STREAMS, STREAMS, lanes, ROWS, LANES), d_shares, live_matrix)
