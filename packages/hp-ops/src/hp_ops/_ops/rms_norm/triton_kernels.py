import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, sigmoid, store, tile_pointers


@kernel
def row_dots(
    x: tl.tensor, d_out: tl.tensor, gate: tl.tensor, weight: tl.tensor, dots: tl.tensor,
    x_stride: tl.tensor, d_out_stride: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    offset: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        live_rows = row + tl.arange(0, ROWS) < rows
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows[:, None] & (columns < width)[None, :]
            terms = load(tile_pointers(x, row, x_stride, columns, ROWS), live)
            if d_out is None:
                terms *= terms
            else:
                terms *= load(tile_pointers(d_out, row, d_out_stride, columns, ROWS), live)
            if gate is not None:
                gates = load(tile_pointers(gate, row, gate_stride, columns, ROWS), live)
                terms *= _activate(gates, ACTIVATION)
            if weight is not None:
                terms *= _scale(weight, offset, columns, width)
            sums += terms
        tl.store(dots + row + tl.arange(0, ROWS), tl.sum(sums, 1), mask=live_rows)


@device_function
def _activate(gates: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    activated = sigmoid(gates)
    if ACTIVATION == "silu":
        activated *= gates
    return activated


@device_function
def _scale(weight: tl.tensor, offset: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (load(weight + columns, columns < width) + offset)[None, :]


@kernel
def forward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, squares: tl.tensor, out: tl.tensor, rstd: tl.tensor,
    x_stride: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, groups: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """`squares` is None when a tile holds whole rows."""
    for task in range(tl.program_id(0), groups * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        columns = task // groups * COLUMNS + tl.arange(0, COLUMNS)
        if weight is not None:
            scale = _scale(weight, offset, columns, width)
        for row in range(task % groups * ROWS, rows, groups * ROWS):
            row_lanes = row + tl.arange(0, ROWS)
            live = (row_lanes < rows)[:, None] & (columns < width)[None, :]
            values = load(tile_pointers(x, row, x_stride, columns, ROWS), live)
            if squares is None:
                sums = tl.sum(values * values, 1)
            else:
                sums = load(squares + row_lanes, row_lanes < rows)
            inverse = tl.rsqrt(sums / width + eps)
            if task < groups:
                tl.store(rstd + row_lanes, inverse, mask=row_lanes < rows)
            values *= inverse[:, None]
            if weight is not None:
                values *= scale
            if gate is not None:
                gates = load(tile_pointers(gate, row, gate_stride, columns, ROWS), live)
                values *= _activate(gates, ACTIVATION)
            store(tile_pointers(out, row, width, columns, ROWS), values, live)


@kernel
def backward(
    d_out: tl.tensor, x: tl.tensor, gate: tl.tensor, weight: tl.tensor, rstd: tl.tensor, dots: tl.tensor,
    d_x: tl.tensor, d_gate: tl.tensor, partials: tl.tensor,
    d_out_stride: tl.tensor, x_stride: tl.tensor, gate_stride: tl.tensor, rows: tl.tensor, width: tl.tensor,
    groups: tl.tensor, offset: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """`dots` is None when a tile holds whole rows, and `partials`, `[groups, width]`, when the weight is frozen."""
    for task in range(tl.program_id(0), groups * tl.cdiv(width, COLUMNS), tl.num_programs(0)):
        columns = task // groups * COLUMNS + tl.arange(0, COLUMNS)
        if weight is not None:
            scale = _scale(weight, offset, columns, width)
        d_scale = tl.zeros((ROWS, COLUMNS), tl.float32)
        for row in range(task % groups * ROWS, rows, groups * ROWS):
            row_lanes = row + tl.arange(0, ROWS)
            live = (row_lanes < rows)[:, None] & (columns < width)[None, :]
            inverse = load(rstd + row_lanes, row_lanes < rows)
            normed = load(tile_pointers(x, row, x_stride, columns, ROWS), live) * inverse[:, None]
            d_normed = load(tile_pointers(d_out, row, d_out_stride, columns, ROWS), live)
            if gate is not None:
                gates = load(tile_pointers(gate, row, gate_stride, columns, ROWS), live)
                share = sigmoid(gates)
                if ACTIVATION == "silu":
                    d_gates = d_normed * normed * share * (1.0 + gates * (1.0 - share))
                else:
                    d_gates = d_normed * normed * share * (1.0 - share)
                if weight is not None:
                    d_gates *= scale
                store(tile_pointers(d_gate, row, width, columns, ROWS), d_gates, live)
                if ACTIVATION == "silu":
                    share *= gates
                d_normed *= share
            if partials is not None:
                d_scale += d_normed * normed
            if weight is not None:
                d_normed *= scale
            if dots is None:
                along_row = tl.sum(d_normed * normed, 1) / width
            else:
                along_row = load(dots + row_lanes, row_lanes < rows) * inverse / width
            d_values = (d_normed - normed * along_row[:, None]) * inverse[:, None]
            store(tile_pointers(d_x, row, width, columns, ROWS), d_values, live)
        if partials is not None:
            tl.store(partials + offset_of(task % groups, width) + columns, tl.sum(d_scale, 0), mask=columns < width)
