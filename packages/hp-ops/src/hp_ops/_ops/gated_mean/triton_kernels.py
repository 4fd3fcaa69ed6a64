"""A task is `ROWS` tokens. A token's streams lie `width` apart, and a tile holds some columns of one of them."""

import triton.language as tl

from hp_ops._core.triton_language import kernel, load, sigmoid, store, tile_pointers


@kernel
def forward(
    x: tl.tensor, gate: tl.tensor, out: tl.tensor, x_stride: tl.tensor, gate_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, STREAMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = (row + tl.arange(0, ROWS) < rows)[:, None] & (columns < width)[None, :]
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            for stream in range(STREAMS):
                shares = sigmoid(load(tile_pointers(gate + stream * width, row, gate_stride, columns, ROWS), live))
                total += shares * load(tile_pointers(x + stream * width, row, x_stride, columns, ROWS), live)
            store(tile_pointers(out, row, width, columns, ROWS), total / STREAMS, live)


@kernel
def backward(
    x: tl.tensor, gate: tl.tensor, d_out: tl.tensor, d_x: tl.tensor, d_gate: tl.tensor,
    x_stride: tl.tensor, gate_stride: tl.tensor, d_out_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, STREAMS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = (row + tl.arange(0, ROWS) < rows)[:, None] & (columns < width)[None, :]
            d_total = load(tile_pointers(d_out, row, d_out_stride, columns, ROWS), live) / STREAMS
            for stream in range(STREAMS):
                shares = sigmoid(load(tile_pointers(gate + stream * width, row, gate_stride, columns, ROWS), live))
                d_values = d_total * shares
                store(tile_pointers(d_x + stream * width, row, STREAMS * width, columns, ROWS), d_values, live)
                values = load(tile_pointers(x + stream * width, row, x_stride, columns, ROWS), live)
                d_gates = d_values * (1.0 - shares) * values
                store(tile_pointers(d_gate + stream * width, row, STREAMS * width, columns, ROWS), d_gates, live)
