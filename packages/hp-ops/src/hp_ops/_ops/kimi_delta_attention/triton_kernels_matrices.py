"""What the scans need of each chunk: its matrices, and its decayed queries and keys."""

import triton.language as tl

from hp_ops._core.triton_language import kernel, widen
from hp_ops._ops.gated_delta_rule.triton_kernels_matrices import write_inverse
from hp_ops._ops.gated_delta_rule.triton_parts import pair_products, write_matrix_parts, write_token_parts
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    locate,
    lower,
    place,
    positions,
    read_matrix,
    read_scalars,
    read_tokens,
    write_features,
    write_matrix,
    write_tokens,
)
from hp_ops._ops.kimi_delta_attention.triton_decays import (
    LEVELS,
    MIN_LOG_DECAY,
    READ,
    WRITE,
    decays,
    diagonal,
    halves,
    is_later,
    parted,
    product,
)


@kernel
def raise_gates(
    given: tl.tensor, g: tl.tensor, stride: tl.tensor, tokens: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """g in fp32 and finite, since `spans` multiplies it by zeros."""
    blocks = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tl.cdiv(tokens, CHUNK) * blocks, tl.num_programs(0)):
        start, column = task // blocks * CHUNK, task % blocks * COLUMNS
        count = tokens - start
        gates = widen(read_tokens(given, stride, start, count, column, width, COLUMNS))
        write_tokens(g, width, start, count, column, width, tl.where(gates < MIN_LOG_DECAY, MIN_LOG_DECAY, gates))


@kernel
def fill_spans(spans: tl.tensor) -> None:
    """A program fills one matrix. For write the whole chunk is an earlier half, and for read a later one."""
    number = tl.program_id(0)
    half = tl.arange(0, CHUNK) >> number
    later = ((half + tl.where(number == READ, 1, 0)) & 1).to(tl.float32)[:, None]
    spanned = tl.where(positions()[None, :] <= positions()[:, None], later, 1.0 - later)
    together = half.to(tl.float32)[:, None] == half.to(tl.float32)[None, :]
    write_matrix(spans, number * CHUNK, CHUNK, tl.where(together, spanned, 0.0))


@kernel
def chunk_pairs(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, spans: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor,
    pairs: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor,
    KEYS: tl.constexpr, UNROLL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one chunk of one value head.

    One product serves both triangles: its rows are the later tokens' queries and the earlier tokens' keys.
    """
    heads = key_heads * group
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        feature, key_at = head // group * key_size, place(head // group, tokens, start)
        # A sum along rows would be cheaper, but would keep the compiler from dividing the kernel between two cores.
        total = pair_products(q + feature, q_stride, k + feature, k_stride, start, count, key_size, KEYS, 1, 1)
        total = diagonal(total)
        for column in range(0, key_size, KEYS):
            queries = widen(read_tokens(q + feature, q_stride, start, count, column, key_size, KEYS))
            keys = widen(read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS))
            for first in range(0, LEVELS, UNROLL):
                for step in tl.static_range(UNROLL):
                    half = halves(count, first + step)
                    factors = decays(
                        spans,
                        first + step,
                        g + head * key_size,
                        heads * key_size,
                        start,
                        count,
                        column,
                        key_size,
                        KEYS,
                        PRECISION,
                    )
                    rows = tl.where(is_later(half), queries, keys) * factors
                    total += parted(product(rows, tl.trans(keys * factors), PRECISION), half)
        query_factors, key_factors = read_scalars(q_factors + key_at, count), read_scalars(k_factors + key_at, count)
        total *= tl.where(positions()[:, None] >= positions()[None, :], query_factors[:, None], key_factors[:, None])
        write_matrix(pairs, place(head, tokens, start), count, total * key_factors[None, :])


@kernel
def chunk_inverses(
    pairs: tl.tensor, beta: tl.tensor, inverse: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, PARTS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        start, count = locate(table, task // heads)
        at = place(task % heads, tokens, start)
        system = tl.trans(read_matrix(pairs, at, count)) * read_scalars(beta + at, count)[:, None]
        write_inverse(inverse, at, count, lower(system, 1), PARTS, PRECISION)


@kernel
def score_parts(
    pairs: tl.tensor, scores: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        both = read_matrix(pairs, place(head, tokens, start), count)
        write_matrix_parts(scores, head, tokens, start, count, lower(both, 0), PARTS)


@kernel
def decayed_tokens(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, spans: tl.tensor,
    decayed_q: tl.tensor, decayed_k: tl.tensor, keep: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor,
    KEYS: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """`decayed_q` gets `read * Q`. `decayed_k`, `[tokens, 2, heads, PARTS, key_size]`, gets `read * K`, `write * K`."""
    blocks, heads = tl.cdiv(key_size, KEYS), key_heads * group
    for task in range(tl.program_id(0), chunks * heads * blocks, tl.num_programs(0)):
        number, column = task // blocks, task % blocks * KEYS
        head = number % heads
        start, count = locate(table, number // heads)
        feature, gates, width = head // group * key_size, g + head * key_size, heads * key_size
        read = decays(spans, READ, gates, width, start, count, column, key_size, KEYS, PRECISION)
        write_features(keep, number, column, key_size, tl.sum(tl.where(positions()[:, None] < CHUNK - 1, 0.0, read), 0))
        queries = widen(read_tokens(q + feature, q_stride, start, count, column, key_size, KEYS))
        write_token_parts(decayed_q, head, heads, start, count, column, key_size, queries * read, PARTS)
        keys = widen(read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS))
        write_token_parts(decayed_k, head, 2 * heads, start, count, column, key_size, keys * read, PARTS)
        write = decays(spans, WRITE, gates, width, start, count, column, key_size, KEYS, PRECISION)
        write_token_parts(decayed_k, heads + head, 2 * heads, start, count, column, key_size, keys * write, PARTS)
