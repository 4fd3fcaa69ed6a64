"""A task walks a run of tokens, counted through the whole batch, and keeps the last three on chip.

So each token is loaded once, and no address lies before a tensor. `tap1` weighs `back1`, the token one place back,
and so on; those beyond TAPS are never used. Sequences are parted by selecting, as a product would let NaN through.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, sigmoid, store


@device_function
def _token_offset(token: tl.tensor, length: tl.tensor, batch_stride: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return offset_of(token // length, batch_stride) + offset_of(token % length, stride)


@device_function
def _position(positions: tl.tensor, token: tl.tensor, length: tl.tensor) -> tl.tensor:
    if positions is None:
        position = token % length
    else:
        position = tl.load(positions + token)
    return position


@device_function
def _tap(weight: tl.tensor, columns: tl.tensor, width: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    if ROW >= 0:
        tap = load(weight + offset_of(width, ROW) + columns, columns < width)
    else:
        tap = tl.zeros(columns.shape, tl.float32)
    return tap


@kernel
def forward(
    x: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, mask: tl.tensor, positions: tl.tensor,
    x_batch_stride: tl.tensor, x_stride: tl.tensor, out_batch_stride: tl.tensor, out_stride: tl.tensor,
    count: tl.tensor, length: tl.tensor, width: tl.tensor, run: tl.tensor,
    TAPS: tl.constexpr, SILU: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(count, run) * column_tiles, tl.num_programs(0)):
        columns = task % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = columns < width
        first = task // column_tiles * run
        tap0, tap1 = _tap(weight, columns, width, TAPS - 1), _tap(weight, columns, width, TAPS - 2)
        tap2, tap3 = _tap(weight, columns, width, TAPS - 3), _tap(weight, columns, width, TAPS - 4)
        if bias is not None:
            shift = load(bias + columns, live)
        back1 = tl.zeros((COLUMNS,), tl.float32)
        back2, back3 = back1, back1
        for token in range(tl.maximum(first - (TAPS - 1), 0), tl.minimum(first + run, count)):
            position = _position(positions, token, length)
            current = load(x + _token_offset(token, length, x_batch_stride, x_stride) + columns, live)
            if token >= first:
                sums = tap0 * current
                if TAPS > 1:
                    sums += tap1 * tl.where(position > 0, back1, 0.0)
                if TAPS > 2:
                    sums += tap2 * tl.where(position > 1, back2, 0.0)
                if TAPS > 3:
                    sums += tap3 * tl.where(position > 2, back3, 0.0)
                if bias is not None:
                    sums += shift
                if SILU:
                    sums *= sigmoid(sums)
                if mask is not None:
                    sums = tl.where(tl.load(mask + token) != 0, sums, 0.0)
                store(out + _token_offset(token, length, out_batch_stride, out_stride) + columns, sums, live)
            back3, back2, back1 = back2, back1, current


@kernel
def backward(
    d_out: tl.tensor, x: tl.tensor, d_x: tl.tensor, partials: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, mask: tl.tensor, positions: tl.tensor,
    d_out_batch_stride: tl.tensor, d_out_stride: tl.tensor, x_batch_stride: tl.tensor, x_stride: tl.tensor,
    d_x_batch_stride: tl.tensor, d_x_stride: tl.tensor,
    count: tl.tensor, length: tl.tensor, width: tl.tensor, run: tl.tensor,
    TAPS: tl.constexpr, SILU: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A token's gradient is complete TAPS - 1 steps after it, so the walk goes that far beyond the run.

    `partials` is `[runs, TAPS, width]`, with one more row for a bias, or None when the filter is frozen.
    """
    column_tiles = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(count, run) * column_tiles, tl.num_programs(0)):
        columns = task % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        live = columns < width
        first = task // column_tiles * run
        end = tl.minimum(first + run, count)
        tap0, tap1 = _tap(weight, columns, width, TAPS - 1), _tap(weight, columns, width, TAPS - 2)
        tap2, tap3 = _tap(weight, columns, width, TAPS - 3), _tap(weight, columns, width, TAPS - 4)
        if bias is not None:
            shift = load(bias + columns, live)
        zeros = tl.zeros((COLUMNS,), tl.float32)
        back1, back2, back3, d_back1, d_back2, d_back3 = zeros, zeros, zeros, zeros, zeros, zeros
        d_tap0, d_tap1, d_tap2, d_tap3, d_shift = zeros, zeros, zeros, zeros, zeros
        for step in range(tl.maximum(first - (TAPS - 1), 0), end + (TAPS - 1)):
            token = tl.minimum(step, count - 1)
            position = _position(positions, token, length)
            current = load(x + _token_offset(token, length, x_batch_stride, x_stride) + columns, live)
            d_sums = load(d_out + _token_offset(token, length, d_out_batch_stride, d_out_stride) + columns, live)
            if TAPS > 1:
                back1 = tl.where(position > 0, back1, 0.0)
            if TAPS > 2:
                back2 = tl.where(position > 1, back2, 0.0)
            if TAPS > 3:
                back3 = tl.where(position > 2, back3, 0.0)
            if SILU:
                sums = tap0 * current
                if TAPS > 1:
                    sums += tap1 * back1
                if TAPS > 2:
                    sums += tap2 * back2
                if TAPS > 3:
                    sums += tap3 * back3
                if bias is not None:
                    sums += shift
                gate = sigmoid(sums)
                d_sums *= gate * (1.0 + sums * (1.0 - gate))
            if mask is not None:
                d_sums = tl.where(tl.load(mask + token) != 0, d_sums, 0.0)
            if partials is not None:
                d_own = tl.where((step >= first) & (step < end), d_sums, 0.0)
                d_tap0 += d_own * current
                if TAPS > 1:
                    d_tap1 += d_own * back1
                if TAPS > 2:
                    d_tap2 += d_own * back2
                if TAPS > 3:
                    d_tap3 += d_own * back3
                if bias is not None:
                    d_shift += d_own
            back3, back2, back1 = back2, back1, current

            reach = tl.where(step < count, position, 0)
            d_current = tap0 * d_sums
            complete = d_current
            if TAPS > 1:
                d_back1 += tl.where(reach > 0, tap1 * d_sums, 0.0)
                complete = d_back1
            if TAPS > 2:
                d_back2 += tl.where(reach > 1, tap2 * d_sums, 0.0)
                complete = d_back2
            if TAPS > 3:
                d_back3 += tl.where(reach > 2, tap3 * d_sums, 0.0)
                complete = d_back3
            oldest = step - (TAPS - 1)
            if oldest >= first:
                store(d_x + _token_offset(oldest, length, d_x_batch_stride, d_x_stride) + columns, complete, live)
            d_back3, d_back2, d_back1 = d_back2, d_back1, d_current

        if partials is not None:
            if bias is None:
                rows = partials + offset_of(task // column_tiles * TAPS, width)
            else:
                rows = partials + offset_of(task // column_tiles * (TAPS + 1), width)
                tl.store(rows + offset_of(width, TAPS) + columns, d_shift, mask=live)
            tl.store(rows + offset_of(width, TAPS - 1) + columns, d_tap0, mask=live)
            if TAPS > 1:
                tl.store(rows + offset_of(width, TAPS - 2) + columns, d_tap1, mask=live)
            if TAPS > 2:
                tl.store(rows + offset_of(width, TAPS - 3) + columns, d_tap2, mask=live)
            if TAPS > 3:
                tl.store(rows + columns, d_tap3, mask=live)
