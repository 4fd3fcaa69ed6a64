"""Tiles are `[LANES, LANES, TOKENS]`: with the tokens last, every sum and quotient fills the vector unit."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, store
from hp_ops._core.triton_streams import stream_pointers


@device_function
def _place(
    base: tl.tensor, token: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of `[TOKENS, LANES, LANES]` matrices as they lie in memory."""
    lanes = tl.arange(0, LANES)
    live_tokens = (token + tl.arange(0, TOKENS) < tokens)[:, None, None]
    live = live_tokens & (lanes < SIZE)[None, :, None] & (lanes < SIZE)[None, None, :]
    return stream_pointers(base, token, SIZE * SIZE, SIZE, lanes, TOKENS, LANES), live


@device_function
def _read(
    base: tl.tensor, token: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    pointers, live = _place(base, token, tokens, SIZE, LANES, TOKENS)
    # By way of two axes, because Ascend transposes only adjacent ones.
    return tl.reshape(tl.trans(tl.reshape(load(pointers, live), (TOKENS, LANES * LANES))), (LANES, LANES, TOKENS))


@device_function
def _write(
    base: tl.tensor, tile: tl.tensor, token: tl.tensor, tokens: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    pointers, live = _place(base, token, tokens, SIZE, LANES, TOKENS)
    store(pointers, tl.reshape(tl.trans(tl.reshape(tile, (LANES * LANES, TOKENS))), (TOKENS, LANES, LANES)), live)


@device_function
def _padding(SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """`[LANES]`: 1 for each lane beyond the matrix, else 0."""
    return tl.where(tl.arange(0, LANES).to(tl.float32) < SIZE, 0.0, 1.0)


@device_function
def _softmax(logits: tl.tensor, padding: tl.tensor) -> tl.tensor:
    """Along rows. Padding columns get 0."""
    logits += tl.where(padding > 0, -float("inf"), 0.0)[None, :, None]
    weights = tl.exp(logits - tl.max(logits, 1)[:, None, :])
    return weights / tl.sum(weights, 1)[:, None, :]


@device_function
def _first_iteration(
    shares: tl.tensor, padding: tl.tensor, floor: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The softmax was its row step. Returns the matrix and the column step's divisors."""
    matrix = (shares + eps) * ((1.0 - padding)[:, None, None] * (1.0 - padding)[None, :, None])
    divisors = tl.sum(matrix, 0) + floor
    return matrix / divisors[None, :, :], divisors


@device_function
def _iteration(matrix: tl.tensor, floor: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the matrix, and the `[LANES, TOKENS]` divisors of its rows and of its columns."""
    row_divisors = tl.sum(matrix, 1) + floor
    matrix /= row_divisors[:, None, :]
    column_divisors = tl.sum(matrix, 0) + floor
    return matrix / column_divisors[None, :, :], row_divisors, column_divisors


@device_function
def _iterate(matrix: tl.tensor, floor: tl.tensor, count: tl.tensor) -> tl.tensor:
    for _ in range(count):
        matrix = _iteration(matrix, floor)[0]
    return matrix


@kernel
def forward(
    logits: tl.tensor, out: tl.tensor, tokens: tl.tensor, count: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """`count` iterations follow the first."""
    padding = _padding(SIZE, LANES)
    floor = (padding + eps)[:, None]  # padding is divided by 1, and stays 0 even if eps is
    for token in range(tl.program_id(0) * TOKENS, tokens, tl.num_programs(0) * TOKENS):
        shares = _softmax(_read(logits, token, tokens, SIZE, LANES, TOKENS), padding)
        matrix = _iterate(_first_iteration(shares, padding, floor, eps)[0], floor, count)
        _write(out, matrix, token, tokens, SIZE, LANES, TOKENS)


@device_function
def _undo_iteration(
    gradient: tl.tensor, matrix: tl.tensor, row_divisors: tl.tensor, column_divisors: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """From the gradient and the matrix after an iteration to those before it."""
    gradient = (gradient - tl.sum(gradient * matrix, 0)[None, :, :]) / column_divisors[None, :, :]
    matrix *= column_divisors[None, :, :]
    gradient = (gradient - tl.sum(gradient * matrix, 1)[:, None, :]) / row_divisors[:, None, :]
    return gradient, matrix * row_divisors[:, None, :]


@device_function
def _through_four_iterations(gradient: tl.tensor, matrix: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The gradient of `matrix`. Written out, because Triton 3.2 has no list to keep the divisors in."""
    matrix, rows_1, columns_1 = _iteration(matrix, floor)
    matrix, rows_2, columns_2 = _iteration(matrix, floor)
    matrix, rows_3, columns_3 = _iteration(matrix, floor)
    matrix, rows_4, columns_4 = _iteration(matrix, floor)
    gradient, matrix = _undo_iteration(gradient, matrix, rows_4, columns_4)
    gradient, matrix = _undo_iteration(gradient, matrix, rows_3, columns_3)
    gradient, matrix = _undo_iteration(gradient, matrix, rows_2, columns_2)
    return _undo_iteration(gradient, matrix, rows_1, columns_1)[0]


@kernel
def backward(
    d_out: tl.tensor, logits: tl.tensor, d_logits: tl.tensor, tokens: tl.tensor, count: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the iterations four at a time from the last, and replays the earlier ones to reach each four."""
    padding = _padding(SIZE, LANES)
    floor = (padding + eps)[:, None]
    for token in range(tl.program_id(0) * TOKENS, tokens, tl.num_programs(0) * TOKENS):
        gradient = _read(d_out, token, tokens, SIZE, LANES, TOKENS)
        shares = _softmax(_read(logits, token, tokens, SIZE, LANES, TOKENS), padding)
        first, divisors = _first_iteration(shares, padding, floor, eps)
        for done in range(4, count + 1, 4):
            gradient = _through_four_iterations(gradient, _iterate(first, floor, count - done), floor)
        for done in range(count % 4):
            matrix, row_divisors, column_divisors = _iteration(_iterate(first, floor, count % 4 - 1 - done), floor)
            gradient = _undo_iteration(gradient, matrix, row_divisors, column_divisors)[0]
        gradient = (gradient - tl.sum(gradient * first, 0)[None, :, :]) / divisors[None, :, :]
        gradient = (gradient - tl.sum(gradient * shares, 1)[:, None, :]) * shares
        _write(d_logits, gradient, token, tokens, SIZE, LANES, TOKENS)
