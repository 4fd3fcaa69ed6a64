"""Addressing for the hyper-connection kernels, whose tokens each have n residual streams. It imports Triton.

`LANES` is n rounded up to a power of two.
"""

import triton.language as tl

from hp_ops._core.triton_language import device_function, offset_of


@device_function
def stream_pointers(
    base: tl.tensor, row: tl.tensor, stride: tl.tensor, width: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[ROWS, LANES, len(columns)]` pointers, from token `row` on. A token's streams lie `width` apart."""
    within_token = tl.arange(0, LANES)[None, :, None] * width + columns[None, None, :]
    return base + offset_of(row, stride) + (tl.arange(0, ROWS)[:, None, None] * stride + within_token)
