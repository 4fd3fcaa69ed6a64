"""A row holds `norms` runs of `width` features, and each is normalised by itself. Their sums are `[norms, rows]`."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, sigmoid, store, tile_pointers


@kernel
def row_dots(
    x: tl.tensor, d_out: tl.tensor, gate: tl.tensor, weight: tl.tensor, dots: tl.tensor,
    x_stride: tl.tensor, d_out_stride: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, norms: tl.tensor,
    width: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tl.program_id(0), norms * tl.cdiv(rows, ROWS), tl.num_programs(0)):
        norm, row = task % norms, task // norms * ROWS
        live_rows = row + tl.arange(0, ROWS) < rows
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, width, COLUMNS):
            live_columns = column + tl.arange(0, COLUMNS) < width
            columns = norm * width + column + tl.arange(0, COLUMNS)
            live = live_rows[:, None] & live_columns[None, :]
            terms = load(tile_pointers(x, row, x_stride, columns, ROWS), live)
            if gate is not None:
                terms *= _activate(load(tile_pointers(gate, row, gate_stride, columns, ROWS), live), ACTIVATION)
            if d_out is None:
                terms *= terms
            else:
                terms *= load(tile_pointers(d_out, row, d_out_stride, columns, ROWS), live)
            if weight is not None:
                terms *= _scale(weight, offset, columns, live_columns)
            sums += terms
        tl.store(dots + offset_of(norm, rows) + row + tl.arange(0, ROWS), tl.sum(sums, 1), mask=live_rows)


@device_function
def _activate(gates: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    activated = sigmoid(gates)
    if ACTIVATION == "silu":
        activated *= gates
    return activated


@device_function
def _activate_with_slope(gates: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    share = sigmoid(gates)
    if ACTIVATION == "silu":
        activated, slope = gates * share, share * (1.0 + gates * (1.0 - share))
    else:
        activated, slope = share, share * (1.0 - share)
    return activated, slope


@device_function
def _scale(weight: tl.tensor, offset: tl.tensor, columns: tl.tensor, live: tl.tensor) -> tl.tensor:
    return (load(weight + columns, live) + offset)[None, :]


@kernel
def forward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, squares: tl.tensor, out: tl.tensor, rstd: tl.tensor,
    x_stride: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, norms: tl.tensor, width: tl.tensor,
    groups: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, GATE_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """`squares` is None when a tile holds all `width` features."""
    for task in range(tl.program_id(0), groups * norms * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        norm, column = task // groups % norms, task // groups // norms * COLUMNS
        live_columns = column + tl.arange(0, COLUMNS) < width
        columns = norm * width + column + tl.arange(0, COLUMNS)
        if weight is not None:
            scale = _scale(weight, offset, columns, live_columns)
        for row in range(task % groups * ROWS, rows, groups * ROWS):
            row_lanes = row + tl.arange(0, ROWS)
            live = (row_lanes < rows)[:, None] & live_columns[None, :]
            values = load(tile_pointers(x, row, x_stride, columns, ROWS), live)
            if GATE_FIRST:
                values *= _activate(load(tile_pointers(gate, row, gate_stride, columns, ROWS), live), ACTIVATION)
            if squares is None:
                sums = tl.sum(values * values, 1)
            else:
                sums = load(squares + offset_of(norm, rows) + row_lanes, row_lanes < rows)
            inverse = tl.rsqrt(sums / width + eps)
            if column == 0:
                tl.store(rstd + offset_of(norm, rows) + row_lanes, inverse, mask=row_lanes < rows)
            values *= inverse[:, None]
            if weight is not None:
                values *= scale
            if gate is not None and not GATE_FIRST:
                values *= _activate(load(tile_pointers(gate, row, gate_stride, columns, ROWS), live), ACTIVATION)
            store(tile_pointers(out, row, norms * width, columns, ROWS), values, live)


@kernel
def backward(
    d_out: tl.tensor, x: tl.tensor, gate: tl.tensor, weight: tl.tensor, rstd: tl.tensor, dots: tl.tensor,
    d_x: tl.tensor, d_gate: tl.tensor, partials: tl.tensor,
    d_out_stride: tl.tensor, x_stride: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, norms: tl.tensor,
    width: tl.tensor, groups: tl.tensor, offset: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr, GATE_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """`dots` is None when a tile holds all `width` features, and `partials`, `[groups, H]`, for a frozen weight."""
    for task in range(tl.program_id(0), groups * norms * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        norm, column = task // groups % norms, task // groups // norms * COLUMNS
        live_columns = column + tl.arange(0, COLUMNS) < width
        columns = norm * width + column + tl.arange(0, COLUMNS)
        d_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
        if weight is not None:
            scale = _scale(weight, offset, columns, live_columns)
        for row in range(task % groups * ROWS, rows, groups * ROWS):
            row_lanes = row + tl.arange(0, ROWS)
            live = (row_lanes < rows)[:, None] & live_columns[None, :]
            inverse = load(rstd + offset_of(norm, rows) + row_lanes, row_lanes < rows)
            values = load(tile_pointers(x, row, x_stride, columns, ROWS), live)
            normed = values * inverse[:, None]
            d_normed = load(tile_pointers(d_out, row, d_out_stride, columns, ROWS), live)
            if gate is not None:
                gates = load(tile_pointers(gate, row, gate_stride, columns, ROWS), live)
                activated, slope = _activate_with_slope(gates, ACTIVATION)
                if GATE_FIRST:
                    slope *= values
                    normed *= activated
                else:
                    d_gates = d_normed * normed * slope
                    if weight is not None:
                        d_gates *= scale
                    store(tile_pointers(d_gate, row, norms * width, columns, ROWS), d_gates, live)
                    d_normed *= activated
            if partials is not None:
                d_scale += d_normed * normed
            if weight is not None:
                d_normed *= scale
            if dots is None:
                along_row = tl.sum(d_normed * normed, 1) / width
            else:
                along_row = load(dots + offset_of(norm, rows) + row_lanes, row_lanes < rows) * inverse / width
            d_values = (d_normed - normed * along_row[:, None]) * inverse[:, None]
            if GATE_FIRST:
                store(tile_pointers(d_gate, row, norms * width, columns, ROWS), d_values * slope, live)
                d_values *= activated
            store(tile_pointers(d_x, row, norms * width, columns, ROWS), d_values, live)
        if partials is not None:
            first = offset_of(task % groups, norms * width)
            tl.store(partials + first + columns, tl.sum(d_scale, 0), mask=live_columns)
