"""A block that fits on chip is read once a pass. A wider one is read twice: for its sums, then tile by tile."""

import torch
from torch import Tensor

from hp_ops._core.launch import Launcher
from hp_ops._core.layout import unit_stride
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import Tile, ceil_div, grid, previous_power_of_2, row_tile, warps
from hp_ops._ops.attention_residuals.common import query_of, split_query_gradient

_launch = Launcher(f"{__package__}.triton_kernels")
# Each group of tokens reads the query and writes its own fp32 gradient of it; this keeps both small beside the blocks.
_MIN_GROUP_TOKENS = 8
# What a tile's element takes on chip. A GPU has no second buffers.
_FORWARD_BYTES, _GPU_BYTES = 48, 32


def _tile(ascend_bytes: int, *tensors: Tensor) -> Tile:
    """Over tokens and features. A row too wide for one tile is cut so as to waste few lanes."""
    chip, width = chip_of(tensors[0]), tensors[0].shape[-1]
    bytes_per_element = _GPU_BYTES if chip.generation == "gpu" else ascend_bytes
    # Offsets within a tile are 32-bit.
    max_rows = min(previous_power_of_2(2**31 // max(width, *(tensor.stride(0) for tensor in tensors))), 64)
    tile = row_tile(chip, width, bytes_per_element, max_rows=max_rows)
    if width <= tile.columns:
        return tile
    return row_tile(chip, width, bytes_per_element, whole_rows=False, max_rows=max_rows)


def _strides(prefix: Tensor, history: Tensor) -> tuple[int, int, int]:
    return prefix.stride(0), history.stride(0), history.stride(1)


def _groups(prefix: Tensor, tile: Tile, min_tokens: int) -> tuple[int, int]:
    """Into how many groups the tokens are dealt, and the grid. A task is one group's share of one column tile."""
    (tokens, width), chip = prefix.shape, chip_of(prefix)
    column_tiles = ceil_div(width, tile.columns)
    groups = min(max(chip.vector_cores // column_tiles, 1), ceil_div(tokens, max(tile.rows, min_tokens)))
    return groups, grid(chip, groups * column_tiles)


def _block_dots(prefix: Tensor, history: Tensor, other: Tensor, *, squares: bool) -> Tensor:
    """`[1 or 2, N + 1, T]`: each block's dot with its row of `other`, `[T, H]`; and with itself."""
    tokens, blocks, width = history.shape
    tile = _tile(_FORWARD_BYTES, prefix, history, other)
    shares = prefix.new_empty(1 + squares, ceil_div(width, tile.columns), blocks + 1, tokens, dtype=torch.float32)
    groups, programs = _groups(prefix, tile, 1)
    _launch(
        "block_dots", programs,
        prefix, history, other, shares[0], shares[1] if squares else None,
        *_strides(prefix, history), other.stride(0), *history.shape, groups,
        ROWS=tile.rows, COLUMNS=tile.columns, warps=warps(tile.rows * tile.columns),
    )  # fmt: skip
    return shares.sum(1)


def attention_residuals_forward(
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    normalize_values: bool,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
) -> None:
    prefix, history, query = unit_stride(prefix), unit_stride(history), query_of(projection, norm_weight, rstd.dtype)
    tile = _tile(_FORWARD_BYTES, prefix, history)
    dots = squares = None
    if prefix.shape[1] > tile.columns:
        dots, squares = _block_dots(prefix, history, query.expand_as(prefix), squares=True)
    groups, programs = _groups(prefix, tile, _MIN_GROUP_TOKENS // 2)
    _launch(
        "forward", programs,
        prefix, history, query, dots, squares, out, rstd, scores,
        *_strides(prefix, history), *history.shape, groups, norm_eps,
        NORMALIZE=normalize_values, ROWS=tile.rows, COLUMNS=tile.columns, warps=warps(tile.rows * tile.columns),
    )  # fmt: skip


def attention_residuals_backward(
    d_out: Tensor,
    prefix: Tensor,
    history: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    out: Tensor,
    rstd: Tensor,
    scores: Tensor,
    normalize_values: bool,
    history_trains: bool,
    query_trains: bool,
    d_prefix: Tensor,
    d_history: Tensor | None,
    d_projection: Tensor | None,
    d_norm_weight: Tensor | None,
) -> None:
    d_out, prefix, history = unit_stride(d_out), unit_stride(prefix), unit_stride(history)
    width, probabilities = prefix.shape[1], scores.softmax(0)
    tile = Tile(1, _tile(40 + 4 * d_out.element_size(), prefix).columns)
    pulls = None
    if width > tile.columns:
        of_d_out = probabilities * rstd if normalize_values else probabilities
        pulls = _block_dots(prefix, history, d_out, squares=False)[0].mul_(of_d_out)
    groups, programs = _groups(prefix, tile, _MIN_GROUP_TOKENS)
    partials = rstd.new_empty(groups, width) if query_trains else None
    _launch(
        "backward", programs,
        d_out, prefix, history, query_of(projection, norm_weight, rstd.dtype), out.contiguous(),
        rstd.contiguous(), scores.contiguous(), probabilities.contiguous(), scores.argmax(0).int(),
        pulls, None if pulls is None else pulls.sum(0), d_prefix, d_history, partials,
        d_out.stride(0), *_strides(prefix, history), *history.shape, groups,
        NORMALIZE=normalize_values, COLUMNS=tile.columns, warps=warps(tile.columns),
    )  # fmt: skip
    if partials is not None and d_projection is not None and d_norm_weight is not None:
        split_query_gradient(partials.sum(0), projection, norm_weight, d_projection, d_norm_weight)
