import triton.language as tl

from hp_ops._core.triton_language import kernel, load, store, tile_pointers, widen


@kernel
def reduce(
    logits: tl.tensor, targets: tl.tensor, picked: tl.tensor, log_sums: tl.tensor, rows: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One pass with a running maximum. `picked` keeps its value where the target is in another tile."""
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        live_rows = row_lanes < rows
        target = load(targets + row_lanes, live_rows)
        peak = tl.full((ROWS,), -3.0e38, tl.float32)  # finite, so that a row of -inf gives no NaN
        total, found = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows[:, None] & (columns < width)[None, :]
            values = widen(tl.load(tile_pointers(logits, row, width, columns, ROWS), mask=live, other=float("-inf")))
            found += tl.sum(tl.where(columns.to(tl.float32)[None, :] == target[:, None], values, 0.0), 1)
            new_peak = tl.maximum(peak, tl.max(values, 1))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak[:, None]), 1)
            peak = new_peak
        tl.store(log_sums + row_lanes, peak + tl.log(tl.where(total == 0.0, 1.0, total)), mask=live_rows)
        is_here = (target >= 0.0) & (target < width)
        tl.store(picked + row_lanes, tl.where(is_here, found, load(picked + row_lanes, live_rows)), mask=live_rows)


@kernel
def differentiate(
    logits: tl.tensor, targets: tl.tensor, log_sums: tl.tensor, d_losses: tl.tensor, rows: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        live_rows = row_lanes < rows
        target, log_sum = load(targets + row_lanes, live_rows), load(log_sums + row_lanes, live_rows)
        d_loss = load(d_losses + row_lanes, live_rows)
        for column in range(0, width, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            live = live_rows[:, None] & (columns < width)[None, :]
            pointers = tile_pointers(logits, row, width, columns, ROWS)
            shares = tl.exp(widen(tl.load(pointers, mask=live, other=float("-inf"))) - log_sum[:, None])
            shares = tl.where(columns.to(tl.float32)[None, :] == target[:, None], shares - 1.0, shares)
            store(pointers, shares * d_loss[:, None], live)
