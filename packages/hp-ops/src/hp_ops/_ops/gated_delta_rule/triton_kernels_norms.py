"""The L2 norm of q and k. Normalized copies never exist: the other kernels scale rows and columns by `factors`.

A tile here is whole rows of one head. Nothing depends on where a sequence ends.
"""

import triton.language as tl

from hp_ops._core.triton_language import kernel, load, offset_of, store, tile_pointers


@kernel
def norm_factors(
    x: tl.tensor, factors: tl.tensor, stride: tl.tensor, tokens: tl.tensor, heads: tl.tensor, size: tl.tensor,
    scale: tl.tensor, eps: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    for task in range(tl.program_id(0), tl.cdiv(tokens, ROWS) * heads, tl.num_programs(0)):
        row, head = task // heads * ROWS, task % heads
        rows, columns = row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
        live = (rows < tokens)[:, None] & (columns < size)[None, :]
        values = load(tile_pointers(x + head * size, row, stride, columns, ROWS), live)
        store(
            factors + offset_of(head, tokens) + rows, scale * tl.rsqrt(tl.sum(values * values, 1) + eps), rows < tokens
        )


@kernel
def norm_gradient(
    x: tl.tensor, d_direct: tl.tensor, d_x: tl.tensor, stride: tl.tensor, tokens: tl.tensor, heads: tl.tensor,
    size: tl.tensor, eps: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """`d_direct` took the factors for constants; the true gradient is its part that leaves the norm unchanged."""
    for task in range(tl.program_id(0), tl.cdiv(tokens, ROWS) * heads, tl.num_programs(0)):
        row, head = task // heads * ROWS, task % heads
        columns = tl.arange(0, COLUMNS)
        live = (row + tl.arange(0, ROWS) < tokens)[:, None] & (columns < size)[None, :]
        values = load(tile_pointers(x + head * size, row, stride, columns, ROWS), live)
        direct = load(tile_pointers(d_direct + head * size, row, heads * size, columns, ROWS), live)
        along = tl.sum(values * direct, 1) / (tl.sum(values * values, 1) + eps)
        pointers = tile_pointers(d_x + head * size, row, heads * size, columns, ROWS)
        store(pointers, direct - values * along[:, None], live)
