import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, store, tile_pointers


@device_function
def _tanh(values: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and a cap would magnify its error, so there the series is used."""
    squares = values * values
    series = 1.0 + squares * (-1 / 3 + squares * (2 / 15 + squares * (-17 / 315 + squares * (62 / 2835))))
    return tl.where(squares < 0.0625, values * series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * values)))


@device_function
def _load_logits(pointers: tl.tensor, live: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    values = load(pointers, live) * logit_scale
    if softcap is not None:
        values = softcap * _tanh(values * (1.0 / softcap))
    return values


@kernel
def softmax(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, gain: tl.tensor, rows: tl.tensor, width: tl.tensor,
    logit_scale: tl.tensor, softcap: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DIFFERENTIATE: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over each row with a running maximum for its loss, and a second that writes its gradient."""
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        live_rows = row_lanes < rows
        target = load(targets + row_lanes, live_rows)
        peak = tl.full((ROWS,), -3.0e38, tl.float32)  # finite, so that a tile of -inf gives no NaN
        total, picked = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows[:, None] & (columns < width)[None, :]
            values = _load_logits(tile_pointers(logits, row, width, columns, ROWS), live, logit_scale, softcap)
            classes = columns.to(tl.float32)[None, :]
            picked += tl.sum(tl.where(classes == target[:, None], values, 0.0), 1)
            values = tl.where(classes < width, values, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(values, 1))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak[:, None]), 1)
            peak = new_peak
        log_sum = peak + tl.log(total)
        tl.store(losses + row_lanes, log_sum - picked, mask=live_rows)
        if DIFFERENTIATE:
            for column in range(0, width, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                live = live_rows[:, None] & (columns < width)[None, :]
                pointers = tile_pointers(logits, row, width, columns, ROWS)
                values = _load_logits(pointers, live, logit_scale, softcap)
                d_values = tl.exp(values - log_sum[:, None])
                d_values = tl.where(columns.to(tl.float32)[None, :] == target[:, None], d_values - 1.0, d_values)
                if softcap is not None:
                    d_values *= 1.0 - values * values * (1.0 / (softcap * softcap))
                if gain is not None:
                    d_values *= tl.load(gain)
                store(pointers, d_values, live)


@kernel
def scale(
    x: tl.tensor, row_factors: tl.tensor, column_factors: tl.tensor, rows: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies x in place by a factor for each row, for each column, or both."""
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        live_rows = row_lanes < rows
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows[:, None] & (columns < width)[None, :]
            pointers = tile_pointers(x, row, width, columns, ROWS)
            values = load(pointers, live)
            if row_factors is not None:
                values *= load(row_factors + row_lanes, live_rows)[:, None]
            if column_factors is not None:
                values *= load(column_factors + columns, columns < width)[None, :]
            store(pointers, values, live)
