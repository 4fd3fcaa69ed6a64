"""The chunked form of Kimi delta attention: that of `gated_delta_rule/chunks.py`, with gates for each key feature.

read and write are now `[CHUNK, K]` and scale the elements of Q and K, and keep scales the state's rows. But the decay
between two tokens lies inside the sum over features:

    scores[i, j] = sum(q[i] * k[j] * exp(g[j + 1] + ... + g[i]))          and overlap likewise, with k[i]

That is a matrix product only once the decay is cut into a factor for i and one for j. A cut between the two tokens
makes both at most 1, and nothing overflows. So halve the chunk, and halve the halves, down to single tokens. Each pair
is parted at exactly one of these `LEVELS`, by the middle of a block that holds both. At that level:

    factors[t] = exp(sum of g from the middle up to t)                    for t in the later half
    factors[t] = exp(sum of g from after t up to the middle)              for t in the earlier half
    scores     = (factors * Q) (factors * K)^T                            at the pairs that the level parts

Every exponent is summed directly, and is never a difference of cumulated gates. A strong decay therefore costs the
weak ones after it no precision.

`pairs`, which is saved, holds scores on and below its diagonal, and overlap, transposed, above it.

Backward, a token's gradient has a term as the later token of its pairs, `d_later`, and one as the earlier, `d_earlier`.
Its cumulated gates get `q * d_later_q + k * (d_later_k - d_earlier_k)`, feature by feature.
"""

from hp_ops._ops.gated_delta_rule.chunks import CHUNK

LEVELS = CHUNK.bit_length() - 1  # A half of a block has `2 ** level` tokens.
