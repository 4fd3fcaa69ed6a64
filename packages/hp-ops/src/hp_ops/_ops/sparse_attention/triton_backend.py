"""Each step is a launch over a span of queries, and the steps hand on their results through a scratch.

The platform gathers the blocks of rows, and makes every product whose result has the operands' dtype. Our kernels make
the products with fp32 results, the softmax, and the atomic adds. None of them has both products and vector work, so on
an A2 or A3 no core waits for another.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.determinism import must_repeat_exactly
from hp_ops._core.key_table import gather_rows
from hp_ops._core.launch import SINGLE_BUFFERED, Launcher
from hp_ops._core.mixed_kernels import mixed_kernel_options, must_rewrite_gathers, shortest_row
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import block_size, ceil_div, grid, previous_power_of_2
from hp_ops._ops.sparse_attention.blocks import ALIGNMENT, PADDING, Scratch, Span, spans_of
from hp_ops._ops.sparse_attention.pattern import Pattern

_launch = Launcher(f"{__package__}.triton_kernels")
# The widest keys of which a cube core's L1 buffer holds a tile of 256.
_HELD_WIDTH = 512
# The scores that the softmax holds on chip, and the heads for which it reads a query's counts once.
_SOFTMAX_TILE, _SOFTMAX_HEADS = 4096, 16
# A tile of 256 rows, of keys or of scores, then has offsets of 32 bits.
_LONGEST = 2**22


def refuse_sparse_attention_with_sink(
    chip: Chip, key_value: Tensor, sparse_indices: Tensor | None, window_key_value: Tensor | None, **_: Any
) -> str | None:
    tables = [key_value] if window_key_value is None else [key_value, window_key_value]
    rows = sum([table.shape[2] for table in tables])
    if max(key_value.shape[3], rows, 0 if sparse_indices is None else sparse_indices.shape[2]) > _LONGEST:
        return f"the head size, the number of keys and the number listed must be at most {_LONGEST}"
    if key_value.shape[0] * (rows + PADDING) >= 2**31:
        return "the batch must have fewer than 2^31 keys"
    trains = key_value.requires_grad or tables[-1].requires_grad
    if trains and torch.is_grad_enabled() and must_repeat_exactly():
        return "it sums key_value's gradient with atomics, and torch.use_deterministic_algorithms is on"
    return None


def _padded_table(pattern: Pattern) -> Tensor:
    """`[B * (L + PADDING), D]`, in the dtype of the products."""
    batch, _, length, width = pattern.key_value.shape
    dtype = torch.promote_types(pattern.query.dtype, pattern.key_value.dtype)
    table = pattern.key_value.new_zeros(batch, length + PADDING, width, dtype=dtype)
    table[:, :length] = pattern.key_value[:, 0]
    return table.flatten(0, 1)


def _by_block(span: Span, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """The span's part of `[B,S,N,D]`, as `[blocks, queries of a block * N, D]`."""
    return tokens[span.samples, span.tokens].to(dtype).contiguous().view(len(span.rows), -1, tokens.shape[3])


def _multiply_into(tokens: Tensor, span: Span, factors: Tensor, keys: Tensor) -> None:
    """Write `factors @ keys` to the span's part of `[B,S,N,D]`."""
    part = tokens[span.samples, span.tokens]
    if part.is_contiguous() and part.dtype == keys.dtype:
        torch.bmm(factors, keys, out=part.view(len(keys), -1, keys.shape[2]))
    else:
        part.copy_(torch.bmm(factors, keys).view(part.shape))


def _dots(span: Span, rows: Tensor, keys: Tensor) -> Tensor:
    """`rows @ keys.mT` in fp32. The platform would round it to half precision, which the softmax magnifies."""
    if rows.dtype == torch.float32:
        return torch.bmm(rows, keys.mT)
    (blocks, height, width), listed, chip = rows.shape, keys.shape[1], chip_of(rows)
    dots = rows.new_empty(blocks, height, listed, dtype=torch.float32)
    arguments = (rows, keys, dots, blocks, height, listed, width)
    is_a2_or_a3 = chip.generation in ("A2", "A3", "host")  # The interpreter takes their branches.
    if is_a2_or_a3 and span.shares_blocks and height % 128 == 0 and width <= _HELD_WIDTH:
        programs = grid(chip, blocks * height // 128 * ceil_div(listed, 256), uses_dot=True)
        _launch(
            "dots_with_held_keys", programs, *arguments,
            ascend=SINGLE_BUFFERED, ROWS=64, KEYS=256, COLUMNS=block_size(width, _HELD_WIDTH),
        )  # fmt: skip
        return dots
    # A 950 passes masked tiles through its vector cores' buffer, and a GPU keeps three stages in shared memory.
    is_gpu, tall, wide = chip.generation == "gpu", 64 if height <= 64 else 128, 256 if is_a2_or_a3 else 128
    _launch(
        "dots_with_keys", grid(chip, blocks * ceil_div(height, tall) * ceil_div(listed, wide), uses_dot=not is_gpu),
        *arguments, ascend=mixed_kernel_options(chip, single_buffered=False),
        ROWS=tall, KEYS=wide, COLUMNS=64 if is_gpu else 128,
        # For a 950, CANN 9.0's compiler cannot transpose a masked tile as it was loaded.
        REWRITE=chip.generation == "950" and must_rewrite_gathers(chip),
    )  # fmt: skip
    return dots


def _softmax(
    pattern: Pattern, span: Span, sinks: Tensor, scale: float, scores: Tensor, d_weights: Tensor | None,
    *results: Tensor | None,
) -> None:  # fmt: skip
    (tokens, listed), heads, chip = span.counts.shape, pattern.query.shape[1], chip_of(scores)
    # The tile follows the lists and not the blocks, so that a call compiles one kernel for each pass.
    keys = 1024 if pattern.indices is not None and pattern.indices.shape[2] > 128 else 256
    capacity = _SOFTMAX_TILE // 2 if chip.generation == "gpu" else _SOFTMAX_TILE
    _launch(
        "softmax", grid(chip, tokens * ceil_div(heads, _SOFTMAX_HEADS)),
        scores, d_weights, span.counts, sinks, *results, tokens, heads, listed, span.counts.stride(0), scale,
        GROUP=_SOFTMAX_HEADS, HEADS=capacity // keys, KEYS=keys,
    )  # fmt: skip


def _row_tiles(query: Tensor) -> tuple[int, int]:
    """A row is scattered in whole tiles of the first size, and then one of the second: 576 is 512 and 64."""
    width, chip = query.shape[3], chip_of(query)
    columns = min(previous_power_of_2(max(width, shortest_row(chip))), 128 if chip.generation == "gpu" else 512)
    return columns, block_size(max(width % columns, shortest_row(chip)), columns) if width % columns else 0


def _add_to_keys(query: Tensor, span: Span, d_keys: Tensor, d_table: Tensor) -> None:
    chip, count, (columns, tail) = chip_of(query), span.rows.numel(), _row_tiles(query)
    _launch(
        "add_to_keys", grid(chip, count // ALIGNMENT), d_keys, span.rows, d_table, count, d_keys.shape[2],
        KEYS=ALIGNMENT, COLUMNS=columns, TAIL=tail, GPU=chip.generation == "gpu",
    )  # fmt: skip


def sparse_attention_forward(
    query: Tensor, key_value: Tensor, sinks: Tensor, sparse_indices: Tensor | None, window_mask: Tensor | None,
    entries: int, window_size: int, compress_ratio: int, query_offset: int, scale: float, out: Tensor,
) -> None:  # fmt: skip
    pattern = Pattern(query, key_value, sparse_indices, window_mask, entries, window_size, compress_ratio, query_offset)
    pattern.check()
    _, heads, length, width = query.shape
    if pattern.listed(length) == 0 or key_value.numel() == 0:
        out.zero_()
        return
    table, sinks = _padded_table(pattern), sinks.contiguous()
    size = table.itemsize
    for span in spans_of(pattern, Scratch(score=4 + size, row=width * size, query=heads * width * size)):
        keys = gather_rows(table, span.rows)
        scores = _dots(span, _by_block(span, query.transpose(1, 2), keys.dtype), keys)
        weights = torch.empty_like(scores, dtype=keys.dtype)
        _softmax(pattern, span, sinks, scale, scores, None, weights, None, None)
        _multiply_into(out, span, weights, keys)
        del keys, scores, weights


def sparse_attention_backward(
    d_out: Tensor, query: Tensor, key_value: Tensor, sinks: Tensor, sparse_indices: Tensor | None,
    window_mask: Tensor | None, entries: int, window_size: int, compress_ratio: int, query_offset: int, scale: float,
    query_trains: bool, key_value_trains: bool, d_query: Tensor | None, d_key_value: Tensor | None, d_sinks: Tensor,
) -> None:  # fmt: skip
    pattern = Pattern(query, key_value, sparse_indices, window_mask, entries, window_size, compress_ratio, query_offset)
    batch, heads, length, width = query.shape
    if pattern.listed(length) == 0 or key_value.numel() == 0:
        for gradient in (d_query, d_key_value, d_sinks):
            if gradient is not None:
                gradient.zero_()
        return
    table, sinks, (columns, tail) = _padded_table(pattern), sinks.contiguous(), _row_tiles(query)
    size, sink_terms, done = table.itemsize, sinks.new_empty(batch * length, heads, dtype=torch.float32), 0
    padded_width = width // columns * columns + tail
    d_table = table.new_zeros(len(table), padded_width, dtype=torch.float32) if key_value_trains else None
    for span in spans_of(pattern, Scratch(score=8 + 2 * size, row=width * size, query=2 * heads * width * size)):
        keys = gather_rows(table, span.rows)
        rows, d_rows = _by_block(span, query.transpose(1, 2), keys.dtype), _by_block(span, d_out, keys.dtype)
        scores, d_weights = _dots(span, rows, keys), _dots(span, d_rows, keys)
        weights, d_scores = torch.empty_like(scores, dtype=keys.dtype), torch.empty_like(scores, dtype=keys.dtype)
        _softmax(pattern, span, sinks, scale, scores, d_weights, weights, d_scores, sink_terms[done:])
        done += len(span.counts)
        del scores, d_weights
        if d_query is not None:
            _multiply_into(d_query, span, d_scores, keys)
        if d_table is not None:
            # The keys' buffer takes their gradient, as keys and as values. This joins whichever is smaller: the
            # results of the two products, or their operands.
            if span.shares_blocks:
                torch.bmm(d_scores.mT, rows, out=keys).baddbmm_(weights.mT, d_rows)
            else:
                torch.bmm(torch.cat((d_scores, weights), 1).mT, torch.cat((rows, d_rows), 1), out=keys)
            _add_to_keys(query, span, keys, d_table)
        del keys, rows, d_rows, weights, d_scores
    d_sinks.copy_(sink_terms.sum(0))
    if d_key_value is not None and d_table is not None:
        d_key_value.copy_(d_table.view(batch, 1, -1, padded_width)[:, :, :-PADDING, :width])
