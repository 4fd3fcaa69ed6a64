"""Matrix products and the softmax are separate kernels, joined by a scratch of fixed size.

One kernel would have to hold a query's whole `[heads, width]` sum on chip: 128 KiB at DeepSeek-V4's sizes. Cutting it
by heads would repeat the gathers and the atomic adds, which move far more bytes than the scratch does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.determinism import must_repeat_exactly
from hp_ops._core.key_table import check_in_range
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import MIN_BLOCK, block_size, ceil_div, grid, spans

_launch = Launcher(f"{__package__}.triton_kernels")
# Bytes of scratch in one pass. At DeepSeek-V4's sizes, 4,096 queries are then three spans forward and six backward.
_SCRATCH = 320 << 20
# Keys in a tile. It does not follow the number listed, which grows during generation.
_KEYS = 64


def refuse_sparse_attention_with_sink(chip: Chip, key_value: Tensor, sparse_indices: Tensor, **_: Any) -> str | None:
    if max(key_value.shape[3], sparse_indices.shape[2]) > MAX_ROW_STRIDE:
        return f"the head size and the number of listed keys must be at most {MAX_ROW_STRIDE}"
    if key_value.requires_grad and torch.is_grad_enabled() and must_repeat_exactly():
        return "it sums key_value's gradient with atomics, and torch.use_deterministic_algorithms is on"
    return None


def _columns(query: Tensor, operands: torch.dtype) -> int:
    # Bytes of a row that one gather takes. A GPU keeps three stages of each operand in its shared memory. On a 950,
    # `add_to_keys` would overflow the unified buffer with 1024.
    row_bytes = {"gpu": 128, "950": 512, "unknown": 512}.get(chip_of(query).generation, 1024)
    return block_size(query.shape[-1], row_bytes // operands.itemsize)


def _zero_table(query: Tensor, key_value: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Zeros in the padded form that the kernels take, and the part of them that stands for `key_value`."""
    batch, _, length, width = key_value.shape
    columns = _columns(query, torch.promote_types(query.dtype, key_value.dtype))
    table = key_value.new_zeros(batch, 1, length + _KEYS, ceil_div(width, columns) * columns, dtype=dtype)
    return table, table[:, :, :length, :width]


@dataclass(frozen=True)
class _Span:
    """Some consecutive queries of the flattened batch, and the launches over them."""

    tokens: slice
    sequence: int
    length: int
    query: Tensor  # [T,N,D]
    table: Tensor  # from `_zero_table`, in the query's dtype
    indices: Tensor  # [T,K]

    def scratch(self, dtype: torch.dtype) -> Tensor:
        return self.query.new_empty(*self.query.shape[:2], self.indices.shape[1], dtype=dtype)

    def multiply(self, kernel: str, *tensors: Tensor | None, summed_over: str, **constants: bool) -> None:
        """Launch a matrix product, whose tasks are the tiles of the two axes that it does not sum over."""
        (tokens, heads, width), listed, chip = self.query.shape, self.indices.shape[1], chip_of(self.query)
        sizes = {"HEADS": heads, "KEYS": listed, "COLUMNS": width}
        tile = {"HEADS": block_size(heads, 64), "KEYS": _KEYS, "COLUMNS": _columns(self.query, self.query.dtype)}
        tasks = tokens
        for axis in sizes.keys() - {summed_over}:
            tasks *= ceil_div(sizes[axis], tile[axis])
        _launch(
            kernel, grid(chip, tasks, uses_dot=chip.generation != "gpu"),
            *tensors, self.tokens.start, tokens, self.sequence, self.length, heads, listed, width, **tile, **constants,
        )  # fmt: skip

    def softmax(self, scale: float, scores: Tensor, d_weights: Tensor | None, *tensors: Tensor | None) -> None:
        tokens, heads, listed = scores.shape
        _launch(
            "softmax", grid(chip_of(scores), tokens * ceil_div(heads, MIN_BLOCK)),
            scores, d_weights, self.indices, *tensors, tokens, self.length, heads, listed, scale,
            HEADS=MIN_BLOCK, KEYS=128,
        )  # fmt: skip


def _spans(query: Tensor, key_value: Tensor, indices: Tensor, scratch_pairs: int) -> Iterator[_Span]:
    """A pass holds `scratch_pairs` pairs of buffers, one in fp32 and one in the operands' dtype."""
    _, heads, sequence, _ = query.shape
    dtype = torch.promote_types(query.dtype, key_value.dtype)
    table, keys = _zero_table(query, key_value, dtype)
    keys.copy_(key_value)
    query, indices = query.transpose(1, 2).flatten(0, 1), indices.flatten(0, 1)
    query_bytes = scratch_pairs * (4 + dtype.itemsize) * heads * indices.shape[1]
    for tokens in spans(len(query), max(_SCRATCH // query_bytes, 1)):
        rows = query[tokens].to(dtype).contiguous()
        yield _Span(tokens, sequence, key_value.shape[2], rows, table, indices[tokens].contiguous())


def sparse_attention_forward(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor, sinks: Tensor, scale: float, out: Tensor
) -> None:
    check_in_range("sparse_indices", sparse_indices, key_value.shape[2])
    if sparse_indices.numel() == 0 or key_value.numel() == 0:
        out.zero_()
        return
    for span in _spans(query, key_value, sparse_indices, 1):
        scores, weights = span.scratch(torch.float32), span.scratch(span.query.dtype)
        span.multiply("dots_with_keys", span.query, None, span.table, span.indices, scores, None, summed_over="COLUMNS")
        span.softmax(scale, scores, None, sinks.contiguous(), weights, None, None)
        rows = out.flatten(0, 1)[span.tokens]
        span.multiply("sums_of_keys", weights, span.table, span.indices, rows, summed_over="KEYS")
        del scores, weights


def sparse_attention_backward(
    d_out: Tensor,
    query: Tensor,
    key_value: Tensor,
    sparse_indices: Tensor,
    sinks: Tensor,
    scale: float,
    query_trains: bool,
    key_value_trains: bool,
    d_query: Tensor | None,
    d_key_value: Tensor | None,
    d_sinks: Tensor,
) -> None:
    if sparse_indices.numel() == 0 or key_value.numel() == 0:
        for gradient in (d_query, d_key_value, d_sinks):
            if gradient is not None:
                gradient.zero_()
        return
    d_out, on_gpu = d_out.flatten(0, 1), chip_of(query).generation == "gpu"
    sink_terms = d_out.new_empty(d_out.shape[:2], dtype=torch.float32)
    d_table, d_keys = _zero_table(query, key_value, torch.float32) if key_value_trains else (None, None)
    for span in _spans(query, key_value, sparse_indices, 2):
        rows, table, indices = span.query, span.table, span.indices
        d_rows = d_out[span.tokens].to(rows.dtype).contiguous()
        scores, d_weights = span.scratch(torch.float32), span.scratch(torch.float32)
        weights, d_scores = span.scratch(rows.dtype), span.scratch(rows.dtype)
        span.multiply("dots_with_keys", rows, d_rows, table, indices, scores, d_weights, summed_over="COLUMNS")
        span.softmax(scale, scores, d_weights, sinks.contiguous(), weights, d_scores, sink_terms[span.tokens])
        if d_query is not None:
            d_span = d_query.flatten(0, 1)[span.tokens]
            span.multiply("sums_of_keys", d_scores, table, indices, d_span, summed_over="KEYS")
        if d_table is not None:
            span.multiply(
                "add_to_keys", d_scores, rows, weights, d_rows, indices, d_table, summed_over="HEADS", RELAXED=on_gpu
            )
        del scores, d_weights, weights, d_scores
    d_sinks.copy_(sink_terms.sum(0))
    if d_key_value is not None and d_keys is not None:
        d_key_value.copy_(d_keys)
