import triton.language as tl

from hp_ops._core.triton_language import kernel, load, store, tile_pointers
from hp_ops._ops.linear_log_probs.triton_logits import LOWEST, at_least, cap_slopes, load_logits, without_tail


@kernel
def softmax(
    logits: tl.tensor, peaks: tl.tensor, totals: tl.tensor, weighted_sums: tl.tensor, square_sums: tl.tensor,
    plain_sums: tl.tensor, targets: tl.tensor, d_log_probs: tl.tensor, d_entropy: tl.tensor,
    rows: tl.tensor, width: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, ADD_UP: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over each row with a running maximum for its `Sums`, and a second that writes its gradient."""
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        live_rows = row_lanes < rows
        if ADD_UP:
            peak = tl.full((ROWS,), LOWEST, tl.float32)  # finite, so that a tile of -inf gives no NaN
            total, weighted = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
            squares, plain = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
            for column in range(0, width, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                live = live_rows[:, None] & (columns < width)[None, :]
                values = load_logits(tile_pointers(logits, row, width, columns, ROWS), live, logit_scale, softcap)
                if plain_sums is not None:
                    plain += tl.sum(without_tail(values, columns, width, 0.0), 1)
                if softcap is not None:
                    values = without_tail(values, columns, width, float("-inf"))
                new_peak = at_least(tl.max(values, 1), peak)
                shrink, shifted = tl.exp(peak - new_peak), values - new_peak[:, None]
                powers = tl.exp(shifted)
                if weighted_sums is not None:
                    weighted = (weighted + (peak - new_peak) * total) * shrink
                    weighted += tl.sum(powers * at_least(shifted, LOWEST), 1)
                if square_sums is not None:
                    squares = squares * shrink * shrink + tl.sum(powers * powers, 1)
                total = total * shrink + tl.sum(powers, 1)
                peak = new_peak
            tl.store(peaks + row_lanes, peak, mask=live_rows)
            tl.store(totals + row_lanes, total, mask=live_rows)
            if weighted_sums is not None:
                tl.store(weighted_sums + row_lanes, weighted, mask=live_rows)
            if square_sums is not None:
                tl.store(square_sums + row_lanes, squares, mask=live_rows)
            if plain_sums is not None:
                tl.store(plain_sums + row_lanes, plain, mask=live_rows)
        else:
            peak, total = load(peaks + row_lanes, live_rows), load(totals + row_lanes, live_rows)
            if weighted_sums is not None:
                weighted = load(weighted_sums + row_lanes, live_rows)
        if targets is not None:
            target, d_label = load(targets + row_lanes, live_rows), load(d_log_probs + row_lanes, live_rows)
            inverse = 1.0 / at_least(total, 1.0)  # Only a masked row's total is less.
            factor = -d_label * inverse
            if d_entropy is not None:
                slope = -load(d_entropy + row_lanes, live_rows) * inverse
                factor -= slope * weighted * inverse
            lanes = tl.arange(0, COLUMNS).to(tl.float32)[None, :]
            for column in range(0, width, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                live = live_rows[:, None] & (columns < width)[None, :]
                pointers = tile_pointers(logits, row, width, columns, ROWS)
                values = load_logits(pointers, live, logit_scale, softcap)
                shifted = values - peak[:, None]
                if d_entropy is not None:
                    d_values = tl.exp(shifted) * (factor[:, None] + slope[:, None] * at_least(shifted, LOWEST))
                else:
                    d_values = tl.exp(shifted) * factor[:, None]
                d_values = tl.where(lanes == (target - column)[:, None], d_values + d_label[:, None], d_values)
                if softcap is not None:
                    d_values *= cap_slopes(values, softcap)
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
