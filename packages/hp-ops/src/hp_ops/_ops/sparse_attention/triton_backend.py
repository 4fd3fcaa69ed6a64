"""Matrix products and the softmax are separate kernels, joined by a scratch of fixed size.

One kernel would have to hold a query's whole `[heads, width]` sum on chip: 128 KiB at DeepSeek-V4's sizes. Cutting it
by heads would repeat the gathers and the atomic adds, which move far more bytes than the scratch does.
The atomic adds have a kernel of their own, because Ascend cannot be trusted with them beside a product.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import KIB, Chip
from hp_ops._core.determinism import must_repeat_exactly
from hp_ops._core.key_table import check_in_range, listed_gradient_dtype
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import MAX_ROW_STRIDE
from hp_ops._core.mixed_kernels import gathered_kib, mixed_kernel_options, must_rewrite_gathers, shortest_row
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import MIN_BLOCK, block_size, ceil_div, grid, spans

_launch = Launcher(f"{__package__}.triton_kernels")
# Bytes of scratch in one pass. At DeepSeek-V4's sizes, 4,096 queries are then three spans forward and six backward.
_SCRATCH = 320 << 20
# The most keys in a tile. It does not follow the number listed, which grows during generation.
_KEYS = 64


def refuse_sparse_attention_with_sink(chip: Chip, key_value: Tensor, sparse_indices: Tensor, **_: Any) -> str | None:
    if max(key_value.shape[3], sparse_indices.shape[2]) > MAX_ROW_STRIDE:
        return f"the head size and the number of listed keys must be at most {MAX_ROW_STRIDE}"
    if key_value.requires_grad and torch.is_grad_enabled() and must_repeat_exactly():
        return "it sums key_value's gradient with atomics, and torch.use_deterministic_algorithms is on"
    return None


def _columns(query: Tensor, operands: torch.dtype) -> int:
    # Bytes of a row that one gather takes. A GPU keeps three stages of each operand in its shared memory. On a 950,
    # `key_gradients` would overflow the unified buffer with 1024.
    chip = chip_of(query)
    row_bytes = {"gpu": 128, "950": 512, "unknown": 512}.get(chip.generation, 1024)
    return block_size(max(query.shape[-1], shortest_row(chip)), row_bytes // operands.itemsize)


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

    def _keys_in(self, kib: int) -> int:
        """How many keys make a tile of so many KiB."""
        return min(kib * KIB // (_columns(self.query, self.query.dtype) * self.query.itemsize), _KEYS)

    def _tiling(self, keys: int, summed_over: str) -> tuple[int, dict[str, Any]]:
        """The grid and tile of a matrix product, whose tasks are the tiles of the two axes that it keeps."""
        (tasks, heads, width), chip = self.query.shape, chip_of(self.query)
        sizes = {"HEADS": heads, "KEYS": self.indices.shape[1], "COLUMNS": width}
        tile = {"HEADS": block_size(heads, 64), "KEYS": keys, "COLUMNS": _columns(self.query, self.query.dtype)}
        for axis in sizes.keys() - {summed_over}:
            tasks *= ceil_div(sizes[axis], tile[axis])
        return grid(chip, tasks, uses_dot=chip.generation != "gpu"), tile

    def multiply(self, kernel: str, *tensors: Tensor | None, summed_over: str) -> None:
        """Launch a matrix product with the listed keys."""
        (tokens, heads, width), chip = self.query.shape, chip_of(self.query)
        programs, tile = self._tiling(self._keys_in(gathered_kib(chip)), summed_over)
        _launch(
            kernel, programs,
            *tensors, self.tokens.start, tokens, self.sequence, self.length, heads, self.indices.shape[1], width,
            ascend=mixed_kernel_options(chip, single_buffered=self.query.dtype == torch.float32),
            PADDING=_KEYS, **tile, REWRITE=must_rewrite_gathers(chip),
        )  # fmt: skip

    def add_key_gradients(self, d_scores: Tensor, weights: Tensor, d_out: Tensor, d_table: Tensor) -> None:
        """The listed keys' gradients take the room of the scratch's fp32 buffers, as many queries at once as fit."""
        room, first = _SCRATCH * 4 // (4 + self.query.itemsize), self.tokens.start
        query_bytes = self.indices.shape[1] * self.query.shape[2] * listed_gradient_dtype(self.query.dtype).itemsize
        for rows in spans(len(self.query), ceil_div(room, query_bytes)):
            tokens = slice(first + rows.start, first + rows.stop)
            part = replace(self, tokens=tokens, query=self.query[rows], indices=self.indices[rows])
            part._add_at_once(d_scores[rows], weights[rows], d_out[rows], d_table)

    def _add_at_once(self, d_scores: Tensor, weights: Tensor, d_out: Tensor, d_table: Tensor) -> None:
        (tokens, heads, width), listed, chip = self.query.shape, self.indices.shape[1], chip_of(self.query)
        d_listed = self.query.new_empty(tokens, listed, width, dtype=listed_gradient_dtype(self.query.dtype))
        programs, tile = self._tiling(_KEYS, "HEADS")
        _launch(
            "key_gradients", programs, d_scores, self.query, weights, d_out, d_listed, tokens, heads, listed, width,
            **tile,
        )  # fmt: skip
        keys, columns = self._keys_in(16), tile["COLUMNS"]
        _launch(
            "add_to_keys", grid(chip, tokens * ceil_div(listed, keys) * ceil_div(width, columns)),
            d_listed, self.indices, d_table, self.tokens.start, tokens, self.sequence, self.length, listed, width,
            PADDING=_KEYS, KEYS=keys, COLUMNS=columns, GPU=chip.generation == "gpu",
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
    for tokens in spans(len(query), ceil_div(_SCRATCH, query_bytes)):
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
    d_out = d_out.flatten(0, 1)
    sink_terms = d_out.new_empty(d_out.shape[:2], dtype=torch.float32)
    d_table, d_keys = _zero_table(query, key_value, torch.float32) if key_value_trains else (None, None)
    for span in _spans(query, key_value, sparse_indices, 2):
        rows, table, indices = span.query, span.table, span.indices
        d_rows = d_out[span.tokens].to(rows.dtype).contiguous()
        scores, d_weights = span.scratch(torch.float32), span.scratch(torch.float32)
        weights, d_scores = span.scratch(rows.dtype), span.scratch(rows.dtype)
        span.multiply("dots_with_keys", rows, d_rows, table, indices, scores, d_weights, summed_over="COLUMNS")
        span.softmax(scale, scores, d_weights, sinks.contiguous(), weights, d_scores, sink_terms[span.tokens])
        del scores, d_weights
        if d_query is not None:
            d_span = d_query.flatten(0, 1)[span.tokens]
            span.multiply("sums_of_keys", d_scores, table, indices, d_span, summed_over="KEYS")
        if d_table is not None:
            span.add_key_gradients(d_scores, weights, d_rows, d_table)
        del weights, d_scores
    d_sinks.copy_(sink_terms.sum(0))
    if d_key_value is not None and d_keys is not None:
        d_key_value.copy_(d_keys)
