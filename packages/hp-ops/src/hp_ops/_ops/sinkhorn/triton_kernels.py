"""Tiles are `[LANES, LANES, TOKENS]`: with the tokens last, every sum and quotient fills the vector unit.

`sums` is `[tasks, 2 * iters, LANES, TOKENS]`: the divisors of each iteration's row step and column step.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, load, offset_of, store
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
def _sums_of(
    sums: tl.tensor, task: tl.tensor, step: tl.tensor, iters: tl.tensor, LANES: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    start = (offset_of(task, 2 * iters) + step) * (LANES * TOKENS)
    return sums + start + (tl.arange(0, LANES)[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :])


@kernel
def forward(
    logits: tl.tensor, out: tl.tensor, sums: tl.tensor, tokens: tl.tensor, iters: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` is None unless the backward is to follow."""
    padding = _padding(SIZE, LANES)
    inside = (1.0 - padding)[:, None, None] * (1.0 - padding)[None, :, None]
    floor = (padding + eps)[:, None]  # padding is divided by 1, and stays 0 even if eps is
    for task in range(tl.program_id(0), tl.cdiv(tokens, TOKENS), tl.num_programs(0)):
        matrix = (_softmax(_read(logits, task * TOKENS, tokens, SIZE, LANES, TOKENS), padding) + eps) * inside
        divisors = tl.sum(matrix, 0) + floor
        matrix /= divisors[None, :, :]
        if sums is not None:
            tl.store(_sums_of(sums, task, 1, iters, LANES, TOKENS), divisors)
        for step in range(2, 2 * iters, 2):
            row_divisors = tl.sum(matrix, 1) + floor
            matrix /= row_divisors[:, None, :]
            column_divisors = tl.sum(matrix, 0) + floor
            matrix /= column_divisors[None, :, :]
            if sums is not None:
                tl.store(_sums_of(sums, task, step, iters, LANES, TOKENS), row_divisors)
                tl.store(_sums_of(sums, task, step + 1, iters, LANES, TOKENS), column_divisors)
        _write(out, matrix, task * TOKENS, tokens, SIZE, LANES, TOKENS)


@kernel
def backward(
    d_out: tl.tensor, logits: tl.tensor, out: tl.tensor, sums: tl.tensor, d_logits: tl.tensor,
    tokens: tl.tensor, iters: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    padding = _padding(SIZE, LANES)
    for task in range(tl.program_id(0), tl.cdiv(tokens, TOKENS), tl.num_programs(0)):
        gradient = _read(d_out, task * TOKENS, tokens, SIZE, LANES, TOKENS)
        matrix = _read(out, task * TOKENS, tokens, SIZE, LANES, TOKENS)
        for undone in range(1, iters):
            step = 2 * (iters - undone)
            column_divisors = tl.load(_sums_of(sums, task, step + 1, iters, LANES, TOKENS))[None, :, :]
            gradient = (gradient - tl.sum(gradient * matrix, 0)[None, :, :]) / column_divisors
            matrix *= column_divisors
            row_divisors = tl.load(_sums_of(sums, task, step, iters, LANES, TOKENS))[:, None, :]
            gradient = (gradient - tl.sum(gradient * matrix, 1)[:, None, :]) / row_divisors
            matrix *= row_divisors
        divisors = tl.load(_sums_of(sums, task, 1, iters, LANES, TOKENS))[None, :, :]
        gradient = (gradient - tl.sum(gradient * matrix, 0)[None, :, :]) / divisors
        start = _softmax(_read(logits, task * TOKENS, tokens, SIZE, LANES, TOKENS), padding)
        gradient = (gradient - tl.sum(gradient * start, 1)[:, None, :]) * start
        _write(d_logits, gradient, task * TOKENS, tokens, SIZE, LANES, TOKENS)
