"""The two matrices of a chunk. A task is one chunk of one key head, whose value heads share the product of keys."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, dot, kernel
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    decay,
    locate,
    pair_products,
    place,
    positions,
    read_scalars,
    write_matrix,
    write_scalars,
)

_DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)


@device_function
def _joining(system: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The entries that join two neighbouring diagonal blocks of `2 ** level` rows into one."""
    block = tl.arange(0, CHUNK) >> level
    partner = ((block & 1) * block - 1).to(tl.float32)  # an odd block's left neighbour; -1 for an even one
    return tl.where(partner[:, None] == block.to(tl.float32)[None, :], system, 0.0)


@device_function
def _invert(system: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`(I + system)^-1` of a strictly lower matrix, by doubling the inverted diagonal blocks.

    `[[A, 0], [C, B]]` has the inverse `[[A', 0], [-B' C A', B']]`, and one step does that for all pairs of blocks in
    two products. Every intermediate is a part of the result. The power series takes as many products, but its terms
    reach 1e17 and must cancel when the keys repeat.
    """
    identity = tl.where(positions()[:, None] == positions()[None, :], 1.0, 0.0)
    inverse = identity - _joining(system, 0)
    if PRECISION is not None:
        # For a GPU's tensor cores. Unrolled, this loop would not fit in the registers.
        for level in range(1, _DOUBLINGS):
            joined = tl.dot(_joining(system, level), inverse, input_precision=PRECISION)
            inverse = tl.dot(inverse, identity - joined, input_precision=PRECISION)
    else:
        for level in tl.static_range(1, _DOUBLINGS):
            inverse = dot(inverse, identity - dot(_joining(system, level), inverse))
    return inverse


@kernel
def chunk_inverses(
    k: tl.tensor, k_factors: tl.tensor, g: tl.tensor, beta: tl.tensor, gates: tl.tensor, inverse: tl.tensor,
    k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, KEYS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tl.program_id(0), chunks * key_heads, tl.num_programs(0)):
        key_head = task % key_heads
        start, count = locate(table, task // key_heads)
        keys = k + key_head * key_size
        factors = read_scalars(k_factors + place(key_head, tokens, start), count)
        products = pair_products(keys, k_stride, keys, k_stride, start, count, key_size, KEYS)
        products *= factors[:, None] * factors[None, :]
        for member in range(group):
            at = place(key_head * group + member, tokens, start)
            cumulated = tl.cumsum(read_scalars(g + at, count), 0)
            write_scalars(gates + at, count, cumulated)
            system = products * decay(cumulated, count, 1) * read_scalars(beta + at, count)[:, None]
            write_matrix(inverse, at, count, _invert(system, PRECISION))


@kernel
def chunk_scores(
    q: tl.tensor, k: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tl.program_id(0), chunks * key_heads, tl.num_programs(0)):
        key_head = task % key_heads
        start, count = locate(table, task // key_heads)
        feature, key_at = key_head * key_size, place(key_head, tokens, start)
        products = pair_products(q + feature, q_stride, k + feature, k_stride, start, count, key_size, KEYS)
        products *= read_scalars(q_factors + key_at, count)[:, None] * read_scalars(k_factors + key_at, count)[None, :]
        for member in range(group):
            at = place(key_head * group + member, tokens, start)
            write_matrix(scores, at, count, products * decay(read_scalars(gates + at, count), count, 0))
