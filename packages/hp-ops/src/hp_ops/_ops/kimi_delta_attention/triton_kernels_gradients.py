"""The gradients that are local to a chunk. Each kernel writes its own terms of beta's, so none needs an atomic."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, widen
from hp_ops._ops.gated_delta_rule.triton_kernels_inputs import through_values
from hp_ops._ops.gated_delta_rule.triton_parts import pair_products, times_state
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    locate,
    place,
    positions,
    read_features,
    read_matrix,
    read_scalars,
    read_state,
    read_tokens,
    write_features,
    write_matrix,
    write_scalars,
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
    read_spans,
)


@kernel
def pair_gradients(
    d_out: tl.tensor, d_errors: tl.tensor, updates: tl.tensor, pairs: tl.tensor, q_factors: tl.tensor,
    k_factors: tl.tensor, beta: tl.tensor, d_pairs: tl.tensor, d_diagonal: tl.tensor, d_beta: tl.tensor,
    d_out_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, value_size: tl.tensor, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`d_pairs` is `[heads, 2, tokens, CHUNK]`: the gradient of `pairs` before the factors, and its transpose."""
    heads = key_heads * group
    width = heads * PARTS * value_size
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        feature, at, key_at = head * PARTS * value_size, place(head, tokens, start), place(head // group, tokens, start)
        key_factors, above = read_scalars(k_factors + key_at, count), positions()[:, None] < positions()[None, :]
        d_system = -pair_products(
            updates + feature, width, d_errors + feature, width, start, count, value_size, VALUES, PARTS, PARTS
        )
        write_scalars(d_beta + at, count, tl.sum(tl.where(above, d_system * read_matrix(pairs, at, count), 0.0), 0))
        d_system *= key_factors[:, None] * read_scalars(beta + at, count)[None, :]
        d_scores = pair_products(
            d_out + head * value_size, d_out_stride, updates + feature, width,
            start, count, value_size, VALUES, 1, PARTS,
        )  # fmt: skip
        d_scores *= read_scalars(q_factors + key_at, count)[:, None]
        d_both = tl.where(above, d_system, d_scores) * key_factors[None, :]
        write_scalars(d_diagonal + at, count, tl.sum(diagonal(d_both), 0))
        write_matrix(d_pairs, place(2 * head, tokens, start), count, d_both)
        write_matrix(d_pairs, place(2 * head + 1, tokens, start), count, tl.trans(d_both))


@device_function
def _state_rows(
    states: tl.tensor, number: tl.tensor, row: tl.tensor, key_size: tl.tensor, column: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = widen(read_state(states, number * PARTS, row, key_size, column, value_size, KEYS, VALUES))
    if PARTS == 2:
        total += widen(read_state(states, number * PARTS + 1, row, key_size, column, value_size, KEYS, VALUES))
    return total


@kernel
def value_and_keep_gradients(
    v: tl.tensor, d_errors: tl.tensor, states: tl.tensor, d_states: tl.tensor, keep: tl.tensor, beta: tl.tensor,
    d_v: tl.tensor, d_keep: tl.tensor, d_beta: tl.tensor, v_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`d_keep` gets the gradient of keep's logarithm."""
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        at = place(head, tokens, start)
        rates, d_rates = read_scalars(beta + at, count), tl.zeros((CHUNK,), tl.float32)
        d_rates = through_values(
            v, d_errors, d_v, v_stride, head, heads, start, count, value_size, rates, d_rates, VALUES, PARTS
        )
        write_scalars(d_beta + at, count, d_rates)
        for row in range(0, key_size, KEYS):
            total = tl.zeros((KEYS, VALUES), tl.float32)
            for column in range(0, value_size, VALUES):
                before = _state_rows(states, task, row, key_size, column, value_size, KEYS, VALUES, PARTS)
                total += before * _state_rows(d_states, task, row, key_size, column, value_size, KEYS, VALUES, PARTS)
            kept = read_features(keep, task, row, key_size, KEYS)
            write_features(d_keep, task, row, key_size, tl.sum(total, 1) * kept)


@kernel
def through_pairs(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, spans: tl.tensor, d_pairs: tl.tensor, d_diagonal: tl.tensor,
    q_term: tl.tensor, k_term: tl.tensor, gate_term: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor,
    KEYS: tl.constexpr, UNROLL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Back through the products of `chunk_pairs`, to terms of the gradients of q, k and the cumulated gates.

    A task is one block of a value head's key features in one chunk.
    """
    blocks, heads = tl.cdiv(key_size, KEYS), key_heads * group
    width = heads * key_size
    for task in range(tl.program_id(0), chunks * heads * blocks, tl.num_programs(0)):
        head, column = task // blocks % heads, task % blocks * KEYS
        start, count = locate(table, task // blocks // heads)
        feature, own, at = head // group * key_size, head * key_size, place(2 * head, tokens, start)
        queries = widen(read_tokens(q + feature, q_stride, start, count, column, key_size, KEYS))
        keys = widen(read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS))
        d_queries = tl.zeros((CHUNK, KEYS), tl.float32)
        d_later = tl.zeros((CHUNK, KEYS), tl.float32)
        d_earlier = tl.zeros((CHUNK, KEYS), tl.float32)
        for first in range(0, LEVELS, UNROLL):
            for step in tl.static_range(UNROLL):
                factors = decays(spans, first + step, g + own, width, start, count, column, key_size, KEYS, PRECISION)
                half = halves(count, first + step)
                later = is_later(half)
                d_rows = product(parted(read_matrix(d_pairs, at, count), half), keys * factors, PRECISION) * factors
                d_queries += tl.where(later, d_rows, 0.0)
                d_earlier += tl.where(later, 0.0, d_rows)
                rows = tl.where(later, queries, keys) * factors
                d_columns = product(parted(read_matrix(d_pairs, at + tokens, count), half), rows, PRECISION) * factors
                d_later += tl.where(later, d_columns, 0.0)
                d_earlier += tl.where(later, 0.0, d_columns)
        d_cumulated = queries * d_queries + keys * (d_later - d_earlier)
        write_tokens(gate_term + own, width, start, count, column, key_size, d_cumulated)

        # A token's score with itself spans no decay.
        d_own = read_scalars(d_diagonal + place(head, tokens, start), count)[:, None]
        write_tokens(q_term + own, width, start, count, column, key_size, d_queries + d_own * keys)
        write_tokens(k_term + own, width, start, count, column, key_size, d_later + d_earlier + d_own * queries)


@kernel
def through_states(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, spans: tl.tensor, d_out: tl.tensor, d_errors: tl.tensor,
    updates: tl.tensor, states: tl.tensor, d_states: tl.tensor, d_keep: tl.tensor,
    q_term: tl.tensor, k_term: tl.tensor, gate_term: tl.tensor,
    q_factors: tl.tensor, k_factors: tl.tensor, beta: tl.tensor, given_g: tl.tensor,
    d_q: tl.tensor, d_k: tl.tensor, d_g: tl.tensor, d_beta: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, d_out_stride: tl.tensor, g_stride: tl.tensor,
    table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """It has the tasks of `through_pairs`, and adds that kernel's terms. `d_beta` has a term for each block."""
    blocks, heads = tl.cdiv(key_size, KEYS), key_heads * group
    width, parts_width = heads * key_size, heads * PARTS * value_size
    for task in range(tl.program_id(0), chunks * heads * blocks, tl.num_programs(0)):
        number, block = task // blocks, task % blocks
        head, column = number % heads, block * KEYS
        start, count = locate(table, number // heads)
        feature, own, key_at = head // group * key_size, head * key_size, place(head // group, tokens, start)
        key_factors = read_scalars(k_factors + key_at, count)[:, None]

        read = decays(spans, READ, g + own, width, start, count, column, key_size, KEYS, PRECISION)
        d_queries = times_state(
            d_out + head * value_size, d_out_stride, start, count, states, number,
            column, key_size, value_size, KEYS, VALUES, 1, PARTS,
        )  # fmt: skip
        d_queries *= read * read_scalars(q_factors + key_at, count)[:, None]
        d_read = d_queries * widen(read_tokens(q + feature, q_stride, start, count, column, key_size, KEYS))
        d_read += read_tokens(gate_term + own, width, start, count, column, key_size, KEYS)
        d_queries += read_tokens(q_term + own, width, start, count, column, key_size, KEYS)
        write_tokens(d_q + own, width, start, count, column, key_size, d_queries)

        d_keys = times_state(
            d_errors + head * PARTS * value_size, parts_width, start, count, states, number,
            column, key_size, value_size, KEYS, VALUES, PARTS, PARTS,
        )  # fmt: skip
        d_keys *= read * -key_factors
        keys = widen(read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS))
        write_scalars(d_beta + place(block * heads + head, tokens, start), count, tl.sum(d_keys * keys, 1))
        d_keys *= read_scalars(beta + place(head, tokens, start), count)[:, None]
        d_read += d_keys * keys
        d_keys += read_tokens(k_term + own, width, start, count, column, key_size, KEYS)

        d_written = times_state(
            updates + head * PARTS * value_size, parts_width, start, count, d_states, number,
            column, key_size, value_size, KEYS, VALUES, PARTS, PARTS,
        )  # fmt: skip
        d_written *= decays(spans, WRITE, g + own, width, start, count, column, key_size, KEYS, PRECISION) * key_factors
        write_tokens(d_k + own, width, start, count, column, key_size, d_keys + d_written)

        d_gates = product(tl.trans(read_spans(spans, READ)), d_read, PRECISION)
        d_gates += product(tl.trans(read_spans(spans, WRITE)), d_written * keys, PRECISION)
        d_gates += read_features(d_keep, number, column, key_size, KEYS)[None, :]
        raised = widen(read_tokens(given_g + own, g_stride, start, count, column, key_size, KEYS)) < MIN_LOG_DECAY
        write_tokens(d_g + own, width, start, count, column, key_size, tl.where(raised, 0.0, d_gates))
