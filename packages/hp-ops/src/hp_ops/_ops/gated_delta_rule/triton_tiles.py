"""How the kernels address a chunk, which is `count` tokens from `start` in the flattened batch.

q, k, v and what is shaped like them are `[tokens, heads * size]`. Per-token scalars are `[heads, tokens]` and chunk
matrices `[heads, tokens, CHUNK]`, because Ascend reads a strided vector many times slower than a contiguous one.
Tiles come in their stored dtype. A product may overwrite its left operand, so one needed twice is read twice. So is
one that both a product and vector work need: CANN 9.1's compiler can drop the product's copy of a shared load.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, load, offset_of, store, tile_pointers
from hp_ops._ops.gated_delta_rule import chunks

CHUNK = tl.constexpr(chunks.CHUNK)


@device_function
def locate(table: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(table + 2 * chunk), tl.load(table + 2 * chunk + 1)


@device_function
def _tile(
    base: tl.tensor, stride: tl.tensor, row: tl.tensor, rows: tl.tensor, column: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    columns = column + tl.arange(0, COLUMNS)
    live = (tl.arange(0, ROWS) < rows)[:, None] & (columns < width)[None, :]
    return tile_pointers(base, row, stride, columns, ROWS), live


@device_function
def read_tokens(
    head: tl.tensor, stride: tl.tensor, start: tl.tensor, count: tl.tensor, column: tl.tensor, size: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[CHUNK, COLUMNS]` of one head's features. `head` points at its first feature of token 0."""
    pointers, live = _tile(head, stride, start, count, column, size, CHUNK, COLUMNS)
    return tl.load(pointers, mask=live, other=0.0)


@device_function
def write_tokens(
    head: tl.tensor, stride: tl.tensor, start: tl.tensor, count: tl.tensor, column: tl.tensor, size: tl.tensor,
    values: tl.tensor,
) -> None:  # fmt: skip
    pointers, live = _tile(head, stride, start, count, column, size, CHUNK, values.shape[1])
    store(pointers, values, live)


@device_function
def read_state(
    states: tl.tensor, number: tl.tensor, row: tl.tensor, key_size: tl.tensor, column: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[KEYS, VALUES]` of one of the states `[n, key_size, value_size]`."""
    base = states + offset_of(number, key_size * value_size)
    pointers, live = _tile(base, value_size, row, key_size - row, column, value_size, KEYS, VALUES)
    return tl.load(pointers, mask=live, other=0.0)


@device_function
def write_state(
    states: tl.tensor, number: tl.tensor, key_size: tl.tensor, column: tl.tensor, value_size: tl.tensor,
    values: tl.tensor,
) -> None:  # fmt: skip
    base = states + offset_of(number, key_size * value_size)
    pointers, live = _tile(base, value_size, 0, key_size, column, value_size, values.shape[0], values.shape[1])
    store(pointers, values, live)


@device_function
def place(head: tl.tensor, tokens: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Where a head's chunk begins among the scalars, and among the rows of the matrices."""
    return offset_of(head, tokens) + start


@device_function
def read_scalars(first: tl.tensor, count: tl.tensor) -> tl.tensor:
    return load(first + tl.arange(0, CHUNK), tl.arange(0, CHUNK) < count)


@device_function
def write_scalars(first: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    store(first + tl.arange(0, CHUNK), values, tl.arange(0, CHUNK) < count)


@device_function
def read_features(
    rows: tl.tensor, number: tl.tensor, column: tl.tensor, size: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """`[COLUMNS]` of one of the `rows`, `[n, size]`."""
    columns = column + tl.arange(0, COLUMNS)
    return load(rows + offset_of(number, size) + columns, columns < size)


@device_function
def write_features(rows: tl.tensor, number: tl.tensor, column: tl.tensor, size: tl.tensor, values: tl.tensor) -> None:
    columns = column + tl.arange(0, values.shape[0])
    store(rows + offset_of(number, size) + columns, values, columns < size)


@device_function
def read_matrix(matrices: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    pointers = tile_pointers(matrices, row, CHUNK, tl.arange(0, CHUNK), CHUNK)
    return tl.load(pointers, mask=(tl.arange(0, CHUNK) < count)[:, None], other=0.0)


@device_function
def write_matrix(matrices: tl.tensor, row: tl.tensor, count: tl.tensor, values: tl.tensor) -> None:
    pointers = tile_pointers(matrices, row, CHUNK, tl.arange(0, CHUNK), CHUNK)
    store(pointers, values, (tl.arange(0, CHUNK) < count)[:, None])


@device_function
def positions() -> tl.tensor:
    """0 to CHUNK - 1 in fp32, since Ascend compares integer vectors lane by lane."""
    return tl.arange(0, CHUNK).to(tl.float32)


@device_function
def lower(matrix: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """Keep the entries that lie at least GAP below the diagonal."""
    return tl.where(positions()[:, None] >= (positions() + GAP)[None, :], matrix, 0.0)


@device_function
def decay(gates: tl.tensor, count: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """`lower(exp(gates[i] - gates[j]), GAP)`. The other differences are positive, so they are dropped before `exp`."""
    rows = tl.where(positions() < count, positions(), -1.0)
    kept = rows[:, None] >= (positions() + GAP)[None, :]
    return tl.exp(tl.where(kept, gates[:, None] - gates[None, :], float("-inf")))


@device_function
def last_gate(gates: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The logarithm of keep."""
    return tl.load(gates + tl.maximum(count - 1, 0))


@device_function
def state_decays(gates: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """read and write, from the pointer to a chunk's gates."""
    cumulated = read_scalars(gates, count)
    return tl.exp(cumulated), tl.exp(last_gate(gates, count) - cumulated)
