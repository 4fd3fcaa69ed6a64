"""Where `up` is None, `gate` holds gate and up interleaved, and so does `d_gate`."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, sigmoid, store, tile_pointers


@device_function
def _locate(
    task: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A task's first row and first column. A row may be longer than 32 bits can count."""
    column_tiles = tl.cdiv(width, COLUMNS)
    return task // column_tiles * ROWS, offset_of(task % column_tiles, COLUMNS)


@device_function
def _live(rows_left: tl.tensor, columns_left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    live_rows, live_columns = tl.minimum(rows_left, ROWS).to(tl.int32), tl.minimum(columns_left, COLUMNS).to(tl.int32)
    return (tl.arange(0, ROWS) < live_rows)[:, None] & (tl.arange(0, COLUMNS) < live_columns)[None, :]


@device_function
def _clamped(gates: tl.tensor, ups: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    gates = tl.minimum(gates, limit, propagate_nan=tl.PropagateNan.ALL)
    ups = tl.minimum(ups, limit, propagate_nan=tl.PropagateNan.ALL)
    return gates, tl.maximum(ups, -limit, propagate_nan=tl.PropagateNan.ALL)


@device_function
def _share(gates: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each activation is its input times this share, which rises from 0 to 1."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gates * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2y), with y = sqrt(2 / pi) * (x + 0.044715 x^3)
        share = sigmoid(1.5957691216057308 * gates * (1.0 + 0.044715 * gates * gates))
    elif alpha is not None:
        share = sigmoid(alpha * gates)
    else:
        share = sigmoid(gates)
    return share


@device_function
def _slope(
    gates: tl.tensor, share: tl.tensor, activated: tl.tensor, alpha: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "gelu":
        rise = gates * 0.3989422804014327 * tl.exp(-0.5 * gates * gates)
    elif ACTIVATION == "gelu_tanh":
        rise = activated * (1.0 - share) * 1.5957691216057308 * (1.0 + 3 * 0.044715 * gates * gates)
    elif alpha is not None:
        rise = activated * (1.0 - share) * alpha
    else:
        rise = activated * (1.0 - share)
    return share + rise


@device_function
def _load_halves(
    gate: tl.tensor, up: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if up is None:
        live = _live(rows - row, 2 * (width - column), ROWS, 2 * COLUMNS)
        pairs = load(tile_pointers(gate + 2 * column, row, gate_stride, tl.arange(0, 2 * COLUMNS), ROWS), live)
        gates, ups = tl.split(tl.reshape(pairs, (ROWS, COLUMNS, 2)))
    else:
        live = _live(rows - row, width - column, ROWS, COLUMNS)
        gates = load(tile_pointers(gate + column, row, gate_stride, tl.arange(0, COLUMNS), ROWS), live)
        ups = load(tile_pointers(up + column, row, up_stride, tl.arange(0, COLUMNS), ROWS), live)
    return gates, ups


@device_function
def _store_halves(
    gate: tl.tensor, up: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, row: tl.tensor, column: tl.tensor,
    rows: tl.tensor, width: tl.tensor, gates: tl.tensor, ups: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    if up is None:
        live, pairs = _live(rows - row, 2 * (width - column), ROWS, 2 * COLUMNS), tl.interleave(gates, ups)
        store(tile_pointers(gate + 2 * column, row, gate_stride, tl.arange(0, 2 * COLUMNS), ROWS), pairs, live)
    else:
        live = _live(rows - row, width - column, ROWS, COLUMNS)
        store(tile_pointers(gate + column, row, gate_stride, tl.arange(0, COLUMNS), ROWS), gates, live)
        store(tile_pointers(up + column, row, up_stride, tl.arange(0, COLUMNS), ROWS), ups, live)


@device_function
def _differentiate(
    d_values: tl.tensor, gates: tl.tensor, ups: tl.tensor, limit: tl.tensor, alpha: tl.tensor, up_offset: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The gradients of gate and up, and the two factors of the forward's result."""
    if limit is not None:
        gate_clamped, up_clamped = gates > limit, tl.abs(ups) > limit
        gates, ups = _clamped(gates, ups, limit)
    if up_offset is not None:
        ups += up_offset
    share = _share(gates, alpha, ACTIVATION)
    activated = gates * share
    d_gates = d_values * ups * _slope(gates, share, activated, alpha, ACTIVATION)
    d_ups = d_values * activated
    if limit is not None:
        d_gates, d_ups = tl.where(gate_clamped, 0.0, d_gates), tl.where(up_clamped, 0.0, d_ups)
    return d_gates, d_ups, activated, ups


@kernel
def forward(
    out: tl.tensor, gate: tl.tensor, up: tl.tensor, out_stride: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, limit: tl.tensor, alpha: tl.tensor, up_offset: tl.tensor, weights: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column = _locate(task, width, ROWS, COLUMNS)
        live = _live(rows - row, width - column, ROWS, COLUMNS)
        gates, ups = _load_halves(gate, up, gate_stride, up_stride, row, column, rows, width, ROWS, COLUMNS)
        if limit is not None:
            gates, ups = _clamped(gates, ups, limit)
        if up_offset is not None:
            ups += up_offset
        values = gates * _share(gates, alpha, ACTIVATION) * ups
        if weights is not None:
            values *= load(weights + row + tl.arange(0, ROWS), tl.arange(0, ROWS) < rows - row)[:, None]
        store(tile_pointers(out + column, row, out_stride, lanes, ROWS), values, live)


@kernel
def backward(
    d_out: tl.tensor, gate: tl.tensor, up: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor, product: tl.tensor,
    d_out_stride: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor,
    d_gate_stride: tl.tensor, d_up_stride: tl.tensor, product_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, limit: tl.tensor, alpha: tl.tensor, up_offset: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    lanes = tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS) * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        row, column = _locate(task, width, ROWS, COLUMNS)
        live = _live(rows - row, width - column, ROWS, COLUMNS)
        d_values = load(tile_pointers(d_out + column, row, d_out_stride, lanes, ROWS), live)
        gates, ups = _load_halves(gate, up, gate_stride, up_stride, row, column, rows, width, ROWS, COLUMNS)
        d_gates, d_ups, activated, ups = _differentiate(d_values, gates, ups, limit, alpha, up_offset, ACTIVATION)
        if product is not None:
            store(tile_pointers(product + column, row, product_stride, lanes, ROWS), activated * ups, live)
        _store_halves(d_gate, d_up, d_gate_stride, d_up_stride, row, column, rows, width, d_gates, d_ups, ROWS, COLUMNS)


@kernel
def weighted_backward(
    d_out: tl.tensor, gate: tl.tensor, up: tl.tensor, d_gate: tl.tensor, d_up: tl.tensor, product: tl.tensor,
    d_out_stride: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor,
    d_gate_stride: tl.tensor, d_up_stride: tl.tensor, product_stride: tl.tensor,
    rows: tl.tensor, width: tl.tensor, limit: tl.tensor, alpha: tl.tensor, up_offset: tl.tensor,
    weights: tl.tensor, d_weights: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """A task takes whole rows, because a weight's gradient is a sum along its row."""
    lanes = tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = task * ROWS
        live_rows = tl.arange(0, ROWS) < rows - row
        factors = load(weights + row + tl.arange(0, ROWS), live_rows)[:, None]
        terms = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, width, COLUMNS):
            live = _live(rows - row, width - column, ROWS, COLUMNS)
            d_values = load(tile_pointers(d_out + column, row, d_out_stride, lanes, ROWS), live)
            gates, ups = _load_halves(gate, up, gate_stride, up_stride, row, column, rows, width, ROWS, COLUMNS)
            d_gates, d_ups, activated, ups = _differentiate(
                d_values * factors, gates, ups, limit, alpha, up_offset, ACTIVATION
            )
            values = activated * ups
            terms += d_values * values
            if product is not None:
                store(tile_pointers(product + column, row, product_stride, lanes, ROWS), values * factors, live)
            _store_halves(
                d_gate, d_up, d_gate_stride, d_up_stride, row, column, rows, width, d_gates, d_ups, ROWS, COLUMNS
            )
        store(d_weights + row + tl.arange(0, ROWS), tl.sum(terms, 1), live_rows)
