"""The gradients of the inputs.

Those of the gates and beta are sums over many tasks. Each writes a term of its own, `[terms, heads, tokens]`, and
the last kernel adds them in order: no atomics, so a run repeats bit for bit.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, widen
from hp_ops._ops.gated_delta_rule.triton_parts import matrix_times, read_state_sum, read_token_sum, times_state
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    last_gate,
    locate,
    place,
    positions,
    read_scalars,
    read_tokens,
    state_decays,
    write_scalars,
    write_tokens,
)

_STATE_PIECE = tl.constexpr(2048)


@kernel
def query_gradient(
    q: tl.tensor, k: tl.tensor, d_out: tl.tensor, states: tl.tensor, d_qk: tl.tensor, q_factors: tl.tensor,
    gates: tl.tensor, d_q: tl.tensor, d_gates: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, d_out_stride: tl.tensor,
    table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one block of a key head's features in one chunk."""
    blocks, heads = tl.cdiv(key_size, KEYS), key_heads * group
    for task in range(tl.program_id(0), chunks * key_heads * blocks, tl.num_programs(0)):
        chunk, key_head, block = task // blocks // key_heads, task // blocks % key_heads, task % blocks
        start, count = locate(table, chunk)
        feature, column, key_at = key_head * key_size, block * KEYS, place(key_head, tokens, start)
        d_queries = tl.zeros((CHUNK, KEYS), tl.float32)
        queries = widen(read_tokens(q + feature, q_stride, start, count, column, key_size, KEYS))
        factors = read_scalars(q_factors + key_at, count)
        for member in range(group):
            head = key_head * group + member
            d_read = times_state(
                d_out + head * value_size, d_out_stride, start, count, states, chunk * heads + head,
                column, key_size, value_size, KEYS, VALUES, 1, PARTS,
            )  # fmt: skip
            d_read *= tl.exp(read_scalars(gates + place(head, tokens, start), count))[:, None]
            term = place(block * heads + head, tokens, start)
            write_scalars(d_gates + term, count, tl.sum(d_read * queries, 1) * factors)
            d_queries += d_read
        # The factors come after the loop, because CANN 9.0 cannot add an fp32 product straight to a loop's result.
        d_queries *= factors[:, None]
        keys = read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS)
        d_queries += matrix_times(d_qk, key_head, tokens, start, count, keys, PARTS, 1, False)
        write_tokens(d_q + feature, key_heads * key_size, start, count, column, key_size, d_queries)


@kernel
def key_gradient(
    q: tl.tensor, k: tl.tensor, updates: tl.tensor, d_errors: tl.tensor, states: tl.tensor, d_states: tl.tensor,
    d_qk: tl.tensor, d_kk: tl.tensor, k_factors: tl.tensor, gates: tl.tensor, beta: tl.tensor,
    d_k: tl.tensor, recalled: tl.tensor, written: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A task is one block of a key head's features in one chunk.

    `recalled` gets the gradients of the logarithms of read, short of a factor of beta, and `written` those of write.
    """
    blocks, heads = tl.cdiv(key_size, KEYS), key_heads * group
    width = heads * PARTS * value_size
    for task in range(tl.program_id(0), chunks * key_heads * blocks, tl.num_programs(0)):
        chunk, key_head, block = task // blocks // key_heads, task // blocks % key_heads, task % blocks
        start, count = locate(table, chunk)
        feature, column, key_at = key_head * key_size, block * KEYS, place(key_head, tokens, start)
        wide_keys = widen(read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS))
        d_keys = tl.zeros((CHUNK, KEYS), tl.float32)
        factors = read_scalars(k_factors + key_at, count)
        for member in range(group):
            head = key_head * group + member
            number, at = chunk * heads + head, place(head, tokens, start)
            term = place(block * heads + head, tokens, start)
            read, write = state_decays(gates + at, count)
            d_recall = times_state(
                d_errors + head * PARTS * value_size, width, start, count, states, number,
                column, key_size, value_size, KEYS, VALUES, PARTS, PARTS,
            )  # fmt: skip
            write_scalars(recalled + term, count, tl.sum(d_recall * wide_keys, 1) * -read * factors)
            d_keys -= d_recall * (read * read_scalars(beta + at, count))[:, None]
            d_write = times_state(
                updates + head * PARTS * value_size, width, start, count, d_states, number,
                column, key_size, value_size, KEYS, VALUES, PARTS, PARTS,
            )  # fmt: skip
            write_scalars(written + term, count, tl.sum(d_write * wide_keys, 1) * write * factors)
            d_keys += d_write * write[:, None]
        d_keys *= factors[:, None]
        queries = read_tokens(q + feature, q_stride, start, count, column, key_size, KEYS)
        d_pairs = matrix_times(d_qk, key_head, tokens, start, count, queries, PARTS, 1, True)
        keys = read_tokens(k + feature, k_stride, start, count, column, key_size, KEYS)
        d_pairs = matrix_times(d_kk, key_head, tokens, start, count, keys, PARTS, 1, False, d_pairs)
        write_tokens(d_k + feature, key_heads * key_size, start, count, column, key_size, d_keys + d_pairs)


@device_function
def _add_terms(first: tl.tensor, terms: tl.tensor, heads: tl.tensor, tokens: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((CHUNK,), tl.float32)
    for term in range(terms):
        total += read_scalars(first + place(term * heads, tokens, 0), count)
    return total


@device_function
def through_values(
    v: tl.tensor, d_errors: tl.tensor, d_v: tl.tensor, v_stride: tl.tensor, head: tl.tensor, heads: tl.tensor,
    start: tl.tensor, count: tl.tensor, value_size: tl.tensor, rates: tl.tensor, d_rates: tl.tensor,
    VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Back through `beta * V`: writes a chunk of `d_v`, and returns `d_rates` with beta's term added."""
    feature, width = head * value_size, heads * value_size
    for column in range(0, value_size, VALUES):
        d_error = read_token_sum(d_errors, head, heads, start, count, column, value_size, VALUES, PARTS)
        values = widen(read_tokens(v + feature, v_stride, start, count, column, value_size, VALUES))
        d_rates += tl.sum(d_error * values, 1)
        write_tokens(d_v + feature, width, start, count, column, value_size, d_error * rates[:, None])
    return d_rates


@kernel
def value_and_gate_gradients(
    v: tl.tensor, d_errors: tl.tensor, states: tl.tensor, d_states: tl.tensor, gates: tl.tensor, beta: tl.tensor,
    gate_terms: tl.tensor, beta_term: tl.tensor, recalled: tl.tensor, written: tl.tensor,
    d_v: tl.tensor, d_g: tl.tensor, d_beta: tl.tensor,
    v_stride: tl.tensor, blocks: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, key_size: tl.tensor, value_size: tl.tensor, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`recalled` and `written` have a term for each of the keys' `blocks`, and `gate_terms` has two more."""
    state_size = key_size * value_size
    for task in range(tl.program_id(0), chunks * heads, tl.num_programs(0)):
        head = task % heads
        start, count = locate(table, task // heads)
        at = place(head, tokens, start)
        rates, d_reads = read_scalars(beta + at, count), _add_terms(recalled + at, blocks, heads, tokens, count)
        d_rates = read_scalars(beta_term + at, count) + d_reads
        d_rates = through_values(
            v, d_errors, d_v, v_stride, head, heads, start, count, value_size, rates, d_rates, VALUES, PARTS
        )
        write_scalars(d_beta + at, count, d_rates)

        d_keep = tl.zeros((_STATE_PIECE,), tl.float32)
        for first in range(0, state_size, _STATE_PIECE):
            before = read_state_sum(states, task, state_size, first, _STATE_PIECE, PARTS)
            d_keep += before * read_state_sum(d_states, task, state_size, first, _STATE_PIECE, PARTS)
        d_gates = _add_terms(gate_terms + at, blocks + 2, heads, tokens, count) + d_reads * rates
        d_writes = _add_terms(written + at, blocks, heads, tokens, count)
        from_here_on = positions()[:, None] >= positions()[None, :]
        d_spanning = tl.sum(tl.where(from_here_on, d_gates[:, None], d_writes[:, None]), 0)
        write_scalars(d_g + at, count, d_spanning + tl.sum(d_keep) * tl.exp(last_gate(gates + at, count)))
