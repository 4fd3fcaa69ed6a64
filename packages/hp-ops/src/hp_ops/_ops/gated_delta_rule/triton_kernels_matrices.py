"""The two matrices of a chunk."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, dot, kernel, widen
from hp_ops._ops.gated_delta_rule.triton_parts import pair_products, part_of, write_matrix_parts
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    decay,
    locate,
    lower,
    place,
    positions,
    read_matrix,
    read_scalars,
    write_matrix,
    write_scalars,
)

_DOUBLINGS = tl.constexpr(CHUNK.value.bit_length() - 1)


@device_function
def _joining(system: tl.tensor, count: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The entries that join two neighbouring diagonal blocks of `2 ** level` rows into one."""
    # Without `count`, CANN 8.5's compiler would keep a tile for each level outside the kernel's loop, and overflow.
    block = tl.minimum(tl.arange(0, CHUNK), count) >> level
    partner = ((block & 1) * block - 1).to(tl.float32)  # an odd block's left neighbour; -1 for an even one
    return tl.where(partner[:, None] == block.to(tl.float32)[None, :], system, 0.0)


@device_function
def _invert(system: tl.tensor, count: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`(I + system)^-1` of a strictly lower matrix, by doubling the inverted diagonal blocks.

    `[[A, 0], [C, B]]` has the inverse `[[A', 0], [-B' C A', B']]`, and one step does that for all pairs of blocks in
    two products. Every intermediate is a part of the result. The power series takes as many products, but its terms
    reach 1e17 and must cancel when the keys repeat.
    """
    identity = tl.where(positions()[:, None] == positions()[None, :], 1.0, 0.0)
    inverse = identity - _joining(system, count, 0)
    if PRECISION is not None:
        # For a GPU's tensor cores. Unrolled, this loop would not fit in the registers.
        for level in range(1, _DOUBLINGS):
            joined = tl.dot(_joining(system, count, level), inverse, input_precision=PRECISION)
            inverse = tl.dot(inverse, identity - joined, input_precision=PRECISION)
    else:
        for level in tl.static_range(1, _DOUBLINGS):
            inverse = dot(inverse, identity - dot(_joining(system, count, level), inverse))
    return inverse


@device_function
def write_inverse(
    inverse: tl.tensor, at: tl.tensor, count: tl.tensor, system: tl.tensor, PARTS: tl.constexpr, PRECISION: tl.constexpr
) -> None:
    solved = _invert(system, count, PRECISION)
    if PARTS == 2:
        # The empty upper triangle keeps the low part, transposed.
        solved += tl.trans(widen(part_of(solved, inverse.dtype.element_ty, 1)))
    write_matrix(inverse, at, count, solved)


@kernel
def chunk_inverses(
    k: tl.tensor, k_factors: tl.tensor, g: tl.tensor, beta: tl.tensor, gates: tl.tensor, inverse: tl.tensor,
    k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor,
    KEYS: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one chunk of one value head. Keeping the keys' product for a whole group overflows on CANN 8.5."""
    heads = key_heads * group
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        keys, at = k + head // group * key_size, place(head, tokens, start)
        factors = read_scalars(k_factors + place(head // group, tokens, start), count)
        cumulated = tl.cumsum(read_scalars(g + at, count), 0)
        write_scalars(gates + at, count, cumulated)
        system = pair_products(keys, k_stride, keys, k_stride, start, count, key_size, KEYS, 1, 1)
        system *= decay(cumulated, count, 1) * (read_scalars(beta + at, count) * factors)[:, None] * factors[None, :]
        write_inverse(inverse, at, count, system, PARTS, PRECISION)


@kernel
def inverse_parts(
    inverse: tl.tensor, parts: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor, heads: tl.tensor
) -> None:
    """Separate the two triangles of an inverse that is saved in bf16."""
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        saved = widen(read_matrix(inverse, place(head, tokens, start), count))
        write_matrix(parts, place(2 * head, tokens, start), count, lower(saved, 0))
        write_matrix(parts, place(2 * head + 1, tokens, start), count, lower(tl.trans(saved), 1))


@kernel
def chunk_scores(
    q: tl.tensor, k: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor, gates: tl.tensor, scores: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, KEYS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one chunk of one key head, whose value heads share the product of q and k."""
    for task in range(tl.program_id(0), chunks * key_heads, tl.num_programs(0)):
        key_head = task % key_heads
        start, count = locate(table, task // key_heads)
        feature, key_at = key_head * key_size, place(key_head, tokens, start)
        products = pair_products(q + feature, q_stride, k + feature, k_stride, start, count, key_size, KEYS, 1, 1)
        products *= read_scalars(q_factors + key_at, count)[:, None] * read_scalars(k_factors + key_at, count)[None, :]
        for member in range(group):
            head = key_head * group + member
            decayed = products * decay(read_scalars(gates + place(head, tokens, start), count), count, 0)
            write_matrix_parts(scores, head, tokens, start, count, decayed, PARTS)
