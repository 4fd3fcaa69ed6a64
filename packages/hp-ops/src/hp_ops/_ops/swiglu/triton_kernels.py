import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, sigmoid, store, tile_pointers


@device_function
def _locate(
    task: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A task's first row, its first column and its live lanes. A row may be longer than 32 bits can count."""
    column_tiles = tl.cdiv(width, COLUMNS)
    row, column = task // column_tiles * ROWS, offset_of(task % column_tiles, COLUMNS)
    columns_left = tl.minimum(width - column, COLUMNS).to(tl.int32)
    rows_left = tl.minimum(rows - row, ROWS).to(tl.int32)
    return row, column, (tl.arange(0, ROWS) < rows_left)[:, None] & (tl.arange(0, COLUMNS) < columns_left)[None, :]


@device_function
def _clamped(gates: tl.tensor, ups: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gates = tl.minimum(gates, limit, propagate_nan=tl.PropagateNan.ALL)
    ups = tl.minimum(ups, limit, propagate_nan=tl.PropagateNan.ALL)
    return gates, tl.maximum(ups, -limit, propagate_nan=tl.PropagateNan.ALL)


@kernel
def forward(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, out_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, limit: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, live = _locate(task, rows, width, ROWS, COLUMNS)
        gates = load(tile_pointers(gate + column, row, gate_stride, lanes, ROWS), live)
        ups = load(tile_pointers(up + column, row, up_stride, lanes, ROWS), live)
        if limit is not None:
            gates, ups = _clamped(gates, ups, limit)
        store(tile_pointers(out + column, row, out_stride, lanes, ROWS), gates * sigmoid(gates) * ups, live)


@kernel
def backward(
    d_out: tl.tensor, gate: tl.tensor, up: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor, product: tl.tensor,
    d_out_stride: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor,
    d_gate_stride: tl.tensor, d_up_stride: tl.tensor, product_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, limit: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column, live = _locate(task, rows, width, ROWS, COLUMNS)
        d_values = load(tile_pointers(d_out + column, row, d_out_stride, lanes, ROWS), live)
        gates = load(tile_pointers(gate + column, row, gate_stride, lanes, ROWS), live)
        ups = load(tile_pointers(up + column, row, up_stride, lanes, ROWS), live)
        if limit is not None:
            gate_clamped, up_clamped = gates > limit, tl.abs(ups) > limit
            gates, ups = _clamped(gates, ups, limit)
        share = sigmoid(gates)
        activated = gates * share
        if product is not None:
            store(tile_pointers(product + column, row, product_stride, lanes, ROWS), activated * ups, live)
        d_gates = d_values * ups * (share + activated * (1.0 - share))
        d_ups = d_values * activated
        if limit is not None:
            d_gates, d_ups = tl.where(gate_clamped, 0.0, d_gates), tl.where(up_clamped, 0.0, d_ups)
        store(tile_pointers(d_gate + column, row, d_gate_stride, lanes, ROWS), d_gates, live)
        store(tile_pointers(d_up + column, row, d_up_stride, lanes, ROWS), d_ups, live)
