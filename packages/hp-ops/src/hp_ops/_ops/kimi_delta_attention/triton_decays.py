"""A chunk's decays, for a block of key features.

Each exponent is a sum of g over a span of tokens, so a tile of them is a matrix of zeros and ones times g. The cube
core reads both straight from memory. `spans` holds those matrices: one for each level, then write's, then read's.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, dot
from hp_ops._ops.gated_delta_rule import chunks as gated_chunks
from hp_ops._ops.gated_delta_rule.triton_tiles import CHUNK, positions, read_matrix, read_tokens
from hp_ops._ops.kimi_delta_attention import chunks

MIN_LOG_DECAY = tl.constexpr(gated_chunks.MIN_LOG_DECAY)
LEVELS = tl.constexpr(chunks.LEVELS)
WRITE, READ = tl.constexpr(chunks.LEVELS), tl.constexpr(chunks.LEVELS + 1)


@device_function
def product(left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Of fp32 tiles. Both sides are intermediates, so in parts it would take four products and more vector work."""
    if PRECISION is None:
        result = dot(left, right)
    else:
        result = tl.dot(left, right, input_precision=PRECISION)
    return result


@device_function
def read_spans(spans: tl.tensor, number: tl.tensor) -> tl.tensor:
    return read_matrix(spans, number * CHUNK, CHUNK)


@device_function
def decays(
    spans: tl.tensor, number: tl.tensor, g: tl.tensor, stride: tl.tensor, start: tl.tensor, count: tl.tensor,
    column: tl.tensor, key_size: tl.tensor, KEYS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[CHUNK, KEYS]`: a level's factors, or write or read. `g` points at a head's first feature of token 0."""
    gates = read_tokens(g, stride, start, count, column, key_size, KEYS)
    return tl.exp(product(read_spans(spans, number), gates, PRECISION))


@device_function
def halves(count: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The number of each token's half of a block, at this level."""
    # Without `count`, the compiler would keep the masks of all levels outside a kernel's loop, and overflow.
    return tl.minimum(tl.arange(0, CHUNK), count) >> level


@device_function
def is_later(half: tl.tensor) -> tl.tensor:
    return (half & 1).to(tl.float32)[:, None] > 0


@device_function
def parted(matrix: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Keep the pairs that lie in the two halves of one block, in both triangles."""
    other = half + 1 - 2 * (half & 1)
    return tl.where(other.to(tl.float32)[:, None] == half.to(tl.float32)[None, :], matrix, 0.0)


@device_function
def diagonal(matrix: tl.tensor) -> tl.tensor:
    """Keep the pairs that no level parts: each token with itself."""
    return tl.where(positions()[:, None] == positions()[None, :], matrix, 0.0)
