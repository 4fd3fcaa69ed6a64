"""Back through the two matrices of a chunk, to the plain products `q k^T` and `k k^T`, summed over value heads."""

import triton.language as tl

from hp_ops._core.triton_language import device_function, kernel
from hp_ops._ops.gated_delta_rule.triton_parts import pair_products, write_matrix_parts
from hp_ops._ops.gated_delta_rule.triton_tiles import (
    CHUNK,
    decay,
    locate,
    lower,
    place,
    read_scalars,
    write_scalars,
)


@device_function
def _gate_gradient(pairs: tl.tensor) -> tl.tensor:
    """From that of `gates[i] - gates[j]`."""
    return tl.sum(pairs, 1) - tl.sum(pairs, 0)


@kernel
def score_gradients(
    q: tl.tensor, k: tl.tensor, d_out: tl.tensor, updates: tl.tensor, q_factors: tl.tensor, k_factors: tl.tensor,
    gates: tl.tensor, d_qk: tl.tensor, d_gates: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, d_out_stride: tl.tensor,
    table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """It multiplies q and k again, because the gates' gradient can cancel to less than the stored scores' error."""
    width = key_heads * group * PARTS * value_size
    for task in range(tl.program_id(0), chunks * key_heads, tl.num_programs(0)):
        key_head = task % key_heads
        start, count = locate(table, task // key_heads)
        feature, key_at = key_head * key_size, place(key_head, tokens, start)
        products = pair_products(q + feature, q_stride, k + feature, k_stride, start, count, key_size, KEYS, 1, 1)
        query_factors, key_factors = read_scalars(q_factors + key_at, count), read_scalars(k_factors + key_at, count)
        d_products = tl.zeros((CHUNK, CHUNK), tl.float32)
        for member in range(group):
            head = key_head * group + member
            at = place(head, tokens, start)
            d_scaled = pair_products(
                d_out + head * value_size, d_out_stride, updates + head * PARTS * value_size, width,
                start, count, value_size, VALUES, 1, PARTS,
            )  # fmt: skip
            d_scaled *= decay(read_scalars(gates + at, count), count, 0) * query_factors[:, None] * key_factors[None, :]
            d_products += d_scaled
            write_scalars(d_gates + at, count, _gate_gradient(lower(d_scaled * products, 1)))
        write_matrix_parts(d_qk, key_head, tokens, start, count, d_products, PARTS)


@kernel
def system_gradients(
    k: tl.tensor, d_errors: tl.tensor, updates: tl.tensor, k_factors: tl.tensor, gates: tl.tensor, beta: tl.tensor,
    d_kk: tl.tensor, d_gates: tl.tensor, d_beta: tl.tensor,
    k_stride: tl.tensor, table: tl.tensor, chunks: tl.tensor, tokens: tl.tensor,
    key_heads: tl.tensor, group: tl.tensor, key_size: tl.tensor, value_size: tl.tensor,
    KEYS: tl.constexpr, VALUES: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    width = key_heads * group * PARTS * value_size
    for task in range(tl.program_id(0), chunks * key_heads, tl.num_programs(0)):
        key_head = task % key_heads
        start, count = locate(table, task // key_heads)
        keys, key_at = k + key_head * key_size, place(key_head, tokens, start)
        products = pair_products(keys, k_stride, keys, k_stride, start, count, key_size, KEYS, 1, 1)
        factors = read_scalars(k_factors + key_at, count)
        d_products = tl.zeros((CHUNK, CHUNK), tl.float32)
        for member in range(group):
            head = key_head * group + member
            feature, at = head * PARTS * value_size, place(head, tokens, start)
            rates = read_scalars(beta + at, count)[:, None]
            d_scaled = pair_products(
                d_errors + feature, width, updates + feature, width, start, count, value_size, VALUES, PARTS, PARTS
            )
            d_scaled *= decay(read_scalars(gates + at, count), count, 1) * (-factors)[:, None] * factors[None, :]
            d_products += d_scaled * rates
            d_rates = d_scaled * products
            write_scalars(d_beta + at, count, tl.sum(d_rates, 1))
            write_scalars(d_gates + at, count, _gate_gradient(d_rates * rates))
        write_matrix_parts(d_kk, key_head, tokens, start, count, d_products + tl.trans(d_products), PARTS)
