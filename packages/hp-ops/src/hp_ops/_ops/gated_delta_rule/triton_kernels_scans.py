"""The walks along a sequence. A state's columns are independent, so a task keeps a block of them on chip, in fp32.

With `DECAYED`, each key feature has its own decay, which cannot be applied to a product's rows. Then q and k come
decayed, in parts, for each value head, and `gates` is each chunk's keep, `[chunks, heads, key_size]`.
"""

from collections.abc import Mapping
from typing import Any

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel, widen
from hp_ops._ops.gated_delta_rule.chunks import CHUNK
from hp_ops._ops.gated_delta_rule.triton_parts import matrix_times, tokens_times, write_state_parts, write_token_parts
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    last_gate,
    locate,
    place,
    read_features,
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


@device_function
def _key_features(
    head: tl.tensor, heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, PARTS: tl.constexpr, DECAYED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where, in a token's row, a value head finds the q and k that read the state, and the k that writes it."""
    if DECAYED:
        reading, writing = head * PARTS * key_size, (heads + head) * PARTS * key_size
    else:
        reading, writing = head // group * key_size, head // group * key_size
    return reading, writing


@device_function
def _row_decays(gates: tl.tensor, at: tl.tensor, count: tl.tensor, DECAYED: tl.constexpr) -> tuple[Any, Any]:
    """read and write, as far as q and k do not hold them."""
    if DECAYED:
        read, write = 1.0, 1.0
    else:
        read, write = state_decays(gates + at, count)
    return read, write


@device_function
def _kept(
    state: tl.tensor, gates: tl.tensor, at: tl.tensor, count: tl.tensor, number: tl.tensor, key_size: tl.tensor,
    columns: tl.tensor, DECAYED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """keep times a block of the state of this `number` among all chunks'. The block has this many live `columns`."""
    if DECAYED:
        keep = read_features(gates, number, 0, key_size, state.shape[0])[:, None]
    else:
        # Ascend hands a scalar that its vector unit computes to the cube core too, and both wait. So keep is a vector.
        live = tl.arange(0, state.shape[1]).to(tl.float32) < columns
        keep = tl.exp(tl.where(live, last_gate(gates + at, count), 0.0))[None, :]
    return state * keep


@kernel
def scan(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor,
    gates: tl.tensor, beta: tl.tensor, inverse: tl.tensor, scores: tl.tensor, initial: tl.tensor,
    out: tl.tensor, final: tl.tensor, states: tl.tensor, updates: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    table: tl.tensor, firsts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr, DECAYED: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass writes `out` and no state. The backward pass replays it for `states` and `updates` instead."""
    blocks = tl.cdiv(value_size, VALUES)
    for task in range(tl.program_id(0), sequences * heads * blocks, tl.num_programs(0)):
        number, column = task // blocks, task % blocks * VALUES
        sequence, head = number // heads, number % heads
        reading, writing = _key_features(head, heads, group, key_size, PARTS, DECAYED)
        feature = head * value_size
        state = _first_state(initial, number, key_size, column, value_size, KEYS, VALUES)
        for chunk in tl.range(tl.load(firsts + sequence), tl.load(firsts + sequence + 1), num_stages=STAGES):
            start, count = locate(table, chunk)
            at, key_at = place(head, tokens, start), place(head // group, tokens, start)
            read, write = _row_decays(gates, at, count, DECAYED)
            key_factors = read_scalars(k_factors + key_at, count)

            recalled = tokens_times(k + reading, k_stride, start, count, key_size, state, KEYS, PARTS, DECAYED, False)
            values = widen(read_tokens(v + feature, v_stride, start, count, column, value_size, VALUES))
            errors = (values - recalled * (read * key_factors)[:, None]) * read_scalars(beta + at, count)[:, None]
            update = matrix_times(inverse, head, tokens, start, count, errors, PARTS, PARTS, False)

            if out is None:
                write_state_parts(states, chunk * heads + head, key_size, column, value_size, state, PARTS)
                write_token_parts(updates, head, heads, start, count, column, value_size, update, PARTS)
            else:
                result = tokens_times(q + reading, q_stride, start, count, key_size, state, KEYS, PARTS, DECAYED, False)
                result *= (read * read_scalars(q_factors + key_at, count))[:, None]
                result += matrix_times(scores, head, tokens, start, count, update, PARTS, PARTS, False)
                write_tokens(out + feature, heads * value_size, start, count, column, value_size, result)

            written = update * (write * key_factors)[:, None]
            state = _kept(state, gates, at, count, chunk * heads + head, key_size, value_size - column, DECAYED)
            state += tokens_times(k + writing, k_stride, start, count, key_size, written, KEYS, PARTS, DECAYED, True)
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
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr, DECAYED: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`d_states` gets the gradient of the state after each chunk."""
    blocks = tl.cdiv(value_size, VALUES)
    for task in range(tl.program_id(0), sequences * heads * blocks, tl.num_programs(0)):
        number, column = task // blocks, task % blocks * VALUES
        sequence, head = number // heads, number % heads
        reading, writing = _key_features(head, heads, group, key_size, PARTS, DECAYED)
        feature = head * value_size
        d_state = _first_state(d_final, number, key_size, column, value_size, KEYS, VALUES)
        end = tl.load(firsts + sequence + 1)
        for step in tl.range(0, end - tl.load(firsts + sequence), num_stages=STAGES):
            chunk = end - 1 - step
            start, count = locate(table, chunk)
            at, key_at = place(head, tokens, start), place(head // group, tokens, start)
            read, write = _row_decays(gates, at, count, DECAYED)
            key_factors = read_scalars(k_factors + key_at, count)
            write_state_parts(d_states, chunk * heads + head, key_size, column, value_size, d_state, PARTS)

            d_result = read_tokens(d_out + feature, d_out_stride, start, count, column, value_size, VALUES)
            d_update = tokens_times(k + writing, k_stride, start, count, key_size, d_state, KEYS, PARTS, DECAYED, False)
            d_update *= (write * key_factors)[:, None]
            d_update += matrix_times(scores, head, tokens, start, count, d_result, PARTS, 1, True)
            d_error = matrix_times(inverse, head, tokens, start, count, d_update, PARTS, PARTS, True)
            write_token_parts(d_errors, head, heads, start, count, column, value_size, d_error, PARTS)

            d_read = widen(read_tokens(d_out + feature, d_out_stride, start, count, column, value_size, VALUES))
            d_read *= (read * read_scalars(q_factors + key_at, count))[:, None]
            d_recalled = d_error * (-read * key_factors * read_scalars(beta + at, count))[:, None]
            d_change = tokens_times(
                k + reading, k_stride, start, count, key_size, d_recalled, KEYS, PARTS, DECAYED, True
            )
            d_change = tokens_times(
                q + reading, q_stride, start, count, key_size, d_read, KEYS, PARTS, DECAYED, True, d_change
            )
            d_state = (
                _kept(d_state, gates, at, count, chunk * heads + head, key_size, value_size - column, DECAYED)
                + d_change
            )
        if d_initial is not None:
            write_state(d_initial, number, key_size, column, value_size, d_state)
