"""Products whose operands come in `PARTS` parts: a high and a low one in bf16, or a single one in fp32.

When keys repeat, each token's update almost cancels the one before, and bf16's 8 bits are too few for any intermediate.
So each is held as its rounded value and the rounded remainder. Inputs are exact in one part. A product adds up those of
all pairs of parts, even the two low ones: rounding errors cancel in the gates' gradient only if every product sees the
same value.

In memory a head's parts lie as consecutive heads would, so that the matrix unit reads them directly.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, dot, load, narrow, offset_of, widen
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    place,
    read_matrix,
    read_state,
    read_tokens,
    write_matrix,
    write_state,
    write_tokens,
)


@device_function
def part_of(values: tl.tensor, dtype: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    part = narrow(values, dtype)
    if PART == 1:
        part = narrow(values - widen(part), dtype)
    return part


@device_function
def write_matrix_parts(
    matrices: tl.tensor, head: tl.tensor, tokens: tl.tensor, start: tl.tensor, count: tl.tensor, values: tl.tensor,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    for part in tl.static_range(PARTS):
        row = place(head * PARTS + part, tokens, start)
        write_matrix(matrices, row, count, part_of(values, matrices.dtype.element_ty, part))


@device_function
def write_token_parts(
    base: tl.tensor, head: tl.tensor, heads: tl.tensor, start: tl.tensor, count: tl.tensor, column: tl.tensor,
    size: tl.tensor, values: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    for part in tl.static_range(PARTS):
        first, rounded = base + (head * PARTS + part) * size, part_of(values, base.dtype.element_ty, part)
        write_tokens(first, heads * PARTS * size, start, count, column, size, rounded)


@device_function
def write_state_parts(
    states: tl.tensor, number: tl.tensor, key_size: tl.tensor, column: tl.tensor, value_size: tl.tensor,
    values: tl.tensor, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    for part in tl.static_range(PARTS):
        rounded = part_of(values, states.dtype.element_ty, part)
        write_state(states, number * PARTS + part, key_size, column, value_size, rounded)


@device_function
def read_token_sum(
    base: tl.tensor, head: tl.tensor, heads: tl.tensor, start: tl.tensor, count: tl.tensor, column: tl.tensor,
    size: tl.tensor, COLUMNS: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    first, stride = base + head * PARTS * size, heads * PARTS * size
    total = widen(read_tokens(first, stride, start, count, column, size, COLUMNS))
    if PARTS == 2:
        total += widen(read_tokens(first + size, stride, start, count, column, size, COLUMNS))
    return total


@device_function
def read_state_sum(
    states: tl.tensor, number: tl.tensor, size: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """`BLOCK` elements of a flattened state of `size`."""
    elements = first + tl.arange(0, BLOCK)
    total = load(states + offset_of(number * PARTS, size) + elements, elements < size)
    if PARTS == 2:
        total += load(states + offset_of(number * PARTS + 1, size) + elements, elements < size)
    return total


@device_function
def _first_sum(onto: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Ascend's cube core goes on adding to a product `onto`, whereas it would hand over both terms of a later sum."""
    if onto is None:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        total = onto
    return total


@device_function
def tokens_times(
    head: tl.tensor, stride: tl.tensor, start: tl.tensor, count: tl.tensor, size: tl.tensor, right: tl.tensor,
    COLUMNS: tl.constexpr, PARTS: tl.constexpr, DECAYED: tl.constexpr, TRANSPOSED: tl.constexpr,
    onto: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """A chunk of q or k, or its transpose, times an fp32 tile. A `DECAYED` chunk is no input, so it comes in parts."""
    total = _first_sum(onto, COLUMNS if TRANSPOSED else CHUNK, right.shape[1])
    for part in tl.static_range(PARTS):
        rounded = part_of(right, head.dtype.element_ty, part)
        for left_part in tl.static_range(PARTS if DECAYED else 1):
            left = read_tokens(head + left_part * size, stride, start, count, 0, size, COLUMNS)
            if TRANSPOSED:
                left = tl.trans(left)
            total += dot(left, rounded)
    return total


@device_function
def matrix_times(
    matrices: tl.tensor, head: tl.tensor, tokens: tl.tensor, start: tl.tensor, count: tl.tensor, right: tl.tensor,
    PARTS: tl.constexpr, RIGHT_PARTS: tl.constexpr, TRANSPOSED: tl.constexpr, onto: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """A chunk matrix, or its transpose, times a tile: an input's in one part, or an fp32 one in `PARTS`."""
    total = _first_sum(onto, CHUNK, right.shape[1])
    for right_part in tl.static_range(RIGHT_PARTS):
        rounded = part_of(right, matrices.dtype.element_ty, right_part)
        for part in tl.static_range(PARTS):
            left = read_matrix(matrices, place(head * PARTS + part, tokens, start), count)
            if TRANSPOSED:
                left = tl.trans(left)
            total += dot(left, rounded)
    return total


@device_function
def pair_products(
    left: tl.tensor, left_stride: tl.tensor, right: tl.tensor, right_stride: tl.tensor,
    start: tl.tensor, count: tl.tensor, size: tl.tensor,
    COLUMNS: tl.constexpr, LEFT_PARTS: tl.constexpr, RIGHT_PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[CHUNK, CHUNK]`: each token of one head times each token of another."""
    products = tl.zeros((CHUNK, CHUNK), tl.float32)
    for column in range(0, size, COLUMNS):
        for left_part in tl.static_range(LEFT_PARTS):
            for part in tl.static_range(RIGHT_PARTS):
                rows = read_tokens(left + left_part * size, left_stride, start, count, column, size, COLUMNS)
                others = read_tokens(right + part * size, right_stride, start, count, column, size, COLUMNS)
                products += dot(rows, tl.trans(others))
    return products


@device_function
def times_state(
    head: tl.tensor, stride: tl.tensor, start: tl.tensor, count: tl.tensor, states: tl.tensor, number: tl.tensor,
    row: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, LEFT_PARTS: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[CHUNK, KEYS]`: a value head's tokens times some rows of a stored state."""
    products = tl.zeros((CHUNK, KEYS), tl.float32)
    for column in range(0, value_size, VALUES):
        for left_part in tl.static_range(LEFT_PARTS):
            for part in tl.static_range(PARTS):
                rows = read_tokens(head + left_part * value_size, stride, start, count, column, value_size, VALUES)
                state = read_state(states, number * PARTS + part, row, key_size, column, value_size, KEYS, VALUES)
                products += dot(rows, tl.trans(state))
    return products
