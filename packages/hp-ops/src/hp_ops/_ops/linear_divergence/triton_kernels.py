import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, store, tile_pointers
from hp_ops._ops.linear_divergence import passes
from hp_ops._ops.linear_log_probs.triton_logits import LOWEST, at_least, cap_slopes, load_logits, without_tail

_SMALLEST = tl.constexpr(passes.SMALLEST)


@device_function
def _load_log(pointers: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.log(tl.load(pointers, mask=live, other=1.0))


@device_function
def _normalised(values: tl.tensor, peak: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    """The sum of the two terms would be rounded at the size of a logit, which would swamp a small divergence."""
    return at_least(values - peak[:, None] - log_total[:, None], LOWEST)


@device_function
def _log_mixture(q: tl.tensor, p: tl.tensor, beta: tl.tensor, rest: tl.tensor) -> tl.tensor:
    return tl.log(at_least(beta * p + rest * q, _SMALLEST))


@kernel
def compare(
    logits: tl.tensor, peaks: tl.tensor, totals: tl.tensor, kls: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    teacher_logits: tl.tensor, teacher_peaks: tl.tensor, teacher_totals: tl.tensor, teacher_kls: tl.tensor,
    teacher_scale: tl.tensor, teacher_softcap: tl.tensor, factors: tl.tensor, rows: tl.tensor, width: tl.tensor,
    beta: tl.tensor, rest: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FROM_STUDENT: tl.constexpr, FROM_TEACHER: tl.constexpr, ADD_UP: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over each pair of rows for the KL divergences from them, and a second for the student's gradient.

    `rest` is `1 - beta`, which fp32 could not work out for a `beta` near 1.
    """
    for row in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row_lanes = row + tl.arange(0, ROWS)
        live_rows = row_lanes < rows
        peak, log_total = load(peaks + row_lanes, live_rows), _load_log(totals + row_lanes, live_rows)
        teacher_peak = load(teacher_peaks + row_lanes, live_rows)
        teacher_log_total = _load_log(teacher_totals + row_lanes, live_rows)
        if ADD_UP:
            kl, teacher_kl = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
            for column in range(0, width, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                live = live_rows[:, None] & (columns < width)[None, :]
                values = load_logits(tile_pointers(logits, row, width, columns, ROWS), live, scale, softcap)
                teacher_pointers = tile_pointers(teacher_logits, row, width, columns, ROWS)
                teacher_values = load_logits(teacher_pointers, live, teacher_scale, teacher_softcap)
                if softcap is not None:
                    values = without_tail(values, columns, width, float("-inf"))
                if teacher_softcap is not None:
                    teacher_values = without_tail(teacher_values, columns, width, float("-inf"))
                log_q = _normalised(values, peak, log_total)
                log_p = _normalised(teacher_values, teacher_peak, teacher_log_total)
                if FROM_STUDENT and FROM_TEACHER:
                    q, p = tl.exp(log_q), tl.exp(log_p)
                    log_m = _log_mixture(q, p, beta, rest)
                    kl += tl.sum(q * (log_q - log_m), 1)
                    teacher_kl += tl.sum(p * (log_p - log_m), 1)
                elif FROM_STUDENT:
                    kl += tl.sum(tl.exp(log_q) * (log_q - log_p), 1)
                else:
                    teacher_kl += tl.sum(tl.exp(log_p) * (log_p - log_q), 1)
            if FROM_STUDENT:
                tl.store(kls + row_lanes, kl, mask=live_rows)
            if FROM_TEACHER:
                tl.store(teacher_kls + row_lanes, teacher_kl, mask=live_rows)
        elif FROM_STUDENT:
            kl = load(kls + row_lanes, live_rows)
        if factors is not None:
            factor = load(factors + row_lanes, live_rows)
            for column in range(0, width, COLUMNS):
                columns = column + tl.arange(0, COLUMNS)
                live = live_rows[:, None] & (columns < width)[None, :]
                pointers = tile_pointers(logits, row, width, columns, ROWS)
                values = load_logits(pointers, live, scale, softcap)
                teacher_pointers = tile_pointers(teacher_logits, row, width, columns, ROWS)
                teacher_values = load_logits(teacher_pointers, live, teacher_scale, teacher_softcap)
                log_q = _normalised(values, peak, log_total)
                log_p = _normalised(teacher_values, teacher_peak, teacher_log_total)
                q = tl.exp(log_q)
                if FROM_STUDENT and FROM_TEACHER:
                    d_values = q * (log_q - _log_mixture(q, tl.exp(log_p), beta, rest) - kl[:, None])
                elif FROM_STUDENT:
                    d_values = q * (log_q - log_p - kl[:, None])
                else:
                    d_values = q - tl.exp(log_p)
                d_values *= factor[:, None]
                if softcap is not None:
                    d_values *= cap_slopes(values, softcap)
                store(pointers, d_values, live)
