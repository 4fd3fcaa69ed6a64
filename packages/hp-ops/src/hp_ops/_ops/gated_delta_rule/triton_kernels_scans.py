"""The walks along a sequence. A state's columns are independent, so a task keeps a block of them on chip, in fp32."""

from collections.abc import Mapping
from typing import Any

import triton.language as tl

from hp_ops._core.triton_language import device_function, dot, kernel, narrow, widen
from hp_ops._ops.gated_delta_rule.chunks import CHUNK
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    locate,
    place,
    read_matrix,
    read_scalars,
    read_state,
    read_tokens,
    state_decays,
    write_state,
    write_tokens,
)


def assumed_contents(arguments: Mapping[str, Any]) -> dict[str, list[int]]:
    """A dry run works out these kernels' cost for sequences of equal length."""
    sequences = arguments["sequences"]
    chunks = -(-arguments["tokens"] // (sequences * CHUNK))
    return {"firsts": [chunks * sequence for sequence in range(sequences + 1)]}


@device_function
def _first_state(
    given: tl.tensor, number: tl.tensor, key_size: tl.tensor, column: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if given is None:
        state = tl.zeros((KEYS, VALUES), tl.float32)
    else:
        state = widen(read_state(given, number, 0, key_size, column, value_size, KEYS, VALUES))
    return state


@kernel
def scan(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor,
    gates: tl.tensor, beta: tl.tensor, inverse: tl.tensor, scores: tl.tensor, initial: tl.tensor,
    out: tl.tensor, final: tl.tensor, states: tl.tensor, updates: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    table: tl.tensor, firsts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass writes `out` and no state. The backward pass replays it for `states` and `updates` instead."""
    dtype: tl.constexpr = k.dtype.element_ty
    blocks, width = tl.cdiv(value_size, VALUES), heads * value_size
    for task in range(tl.program_id(0), sequences * heads * blocks, tl.num_programs(0)):
        number, column = task // blocks, task % blocks * VALUES
        sequence, head = number // heads, number % heads
        key_feature, feature = head // group * key_size, head * value_size
        state = _first_state(initial, number, key_size, column, value_size, KEYS, VALUES)
        for chunk in tl.range(tl.load(firsts + sequence), tl.load(firsts + sequence + 1), num_stages=STAGES):
            start, count = locate(table, chunk)
            at, key_at = place(head, tokens, start), place(head // group, tokens, start)
            read, write, keep = state_decays(gates + at, count)
            key_factors = read_scalars(k_factors + key_at, count)
            before = narrow(state, dtype)

            recalled = dot(read_tokens(k + key_feature, k_stride, start, count, 0, key_size, KEYS), before)
            values = widen(read_tokens(v + feature, v_stride, start, count, column, value_size, VALUES))
            errors = (values - recalled * (read * key_factors)[:, None]) * read_scalars(beta + at, count)[:, None]
            update = dot(read_matrix(inverse, at, count), narrow(errors, dtype))

            if out is None:
                write_state(states, chunk * heads + head, key_size, column, value_size, before)
                write_tokens(updates + feature, width, start, count, column, value_size, update)
            else:
                result = dot(read_tokens(q + key_feature, q_stride, start, count, 0, key_size, KEYS), before)
                result *= (read * read_scalars(q_factors + key_at, count))[:, None]
                result += dot(read_matrix(scores, at, count), narrow(update, dtype))
                write_tokens(out + feature, width, start, count, column, value_size, result)

            keys = read_tokens(k + key_feature, k_stride, start, count, 0, key_size, KEYS)
            state = state * keep + dot(tl.trans(keys), narrow(update * (write * key_factors)[:, None], dtype))
        if final is not None:
            write_state(final, number, key_size, column, value_size, state)


@kernel
def scan_back(
    q: tl.tensor, k: tl.tensor, d_out: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor,
    gates: tl.tensor, beta: tl.tensor, inverse: tl.tensor, scores: tl.tensor, d_final: tl.tensor,
    d_initial: tl.tensor, d_states: tl.tensor, d_errors: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, d_out_stride: tl.tensor,
    table: tl.tensor, firsts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`d_states` gets the gradient of the state after each chunk."""
    dtype: tl.constexpr = k.dtype.element_ty
    blocks, width = tl.cdiv(value_size, VALUES), heads * value_size
    for task in range(tl.program_id(0), sequences * heads * blocks, tl.num_programs(0)):
        number, column = task // blocks, task % blocks * VALUES
        sequence, head = number // heads, number % heads
        key_feature, feature = head // group * key_size, head * value_size
        d_state = _first_state(d_final, number, key_size, column, value_size, KEYS, VALUES)
        end = tl.load(firsts + sequence + 1)
        for step in tl.range(0, end - tl.load(firsts + sequence), num_stages=STAGES):
            chunk = end - 1 - step
            start, count = locate(table, chunk)
            at, key_at = place(head, tokens, start), place(head // group, tokens, start)
            read, write, keep = state_decays(gates + at, count)
            key_factors = read_scalars(k_factors + key_at, count)
            d_after = narrow(d_state, dtype)
            write_state(d_states, chunk * heads + head, key_size, column, value_size, d_after)

            d_result = read_tokens(d_out + feature, d_out_stride, start, count, column, value_size, VALUES)
            d_update = dot(read_tokens(k + key_feature, k_stride, start, count, 0, key_size, KEYS), d_after)
            d_update *= (write * key_factors)[:, None]
            d_update += dot(tl.trans(read_matrix(scores, at, count)), d_result)
            d_error = dot(tl.trans(read_matrix(inverse, at, count)), narrow(d_update, dtype))
            write_tokens(d_errors + feature, width, start, count, column, value_size, d_error)

            d_read = widen(d_result) * (read * read_scalars(q_factors + key_at, count))[:, None]
            queries = read_tokens(q + key_feature, q_stride, start, count, 0, key_size, KEYS)
            d_state = d_state * keep + dot(tl.trans(queries), narrow(d_read, dtype))
            d_recalled = d_error * (read * key_factors * read_scalars(beta + at, count))[:, None]
            keys = read_tokens(k + key_feature, k_stride, start, count, 0, key_size, KEYS)
            d_state -= dot(tl.trans(keys), narrow(d_recalled, dtype))
        if d_initial is not None:
            write_state(d_initial, number, key_size, column, value_size, d_state)
