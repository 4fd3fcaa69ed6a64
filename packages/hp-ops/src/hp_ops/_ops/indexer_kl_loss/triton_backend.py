"""Kernels gather each query's keys, multiply them in the inputs' precision, and sum over the heads on chip.

A head's softmax needs all its logits before the heads can be summed, and they do not fit on chip: 128 KiB a query at
DeepSeek-V4's sizes. Their exponentials pass through a scratch, which moves a quarter of the bytes of a second gather.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.determinism import must_repeat_exactly
from hp_ops._core.key_table import check_in_range, listed_gradient_dtype
from hp_ops._core.launch import Launcher
from hp_ops._core.layout import unit_stride
from hp_ops._core.mixed_kernels import gathered_kib, shortest_row
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import block_size, ceil_div, grid, spans
from hp_ops._ops.lightning_indexer import listed_keys
from hp_ops._ops.lightning_indexer.listed_keys import PADDING, Listing, head_tile, padded, tile_side
from hp_ops._ops.lightning_indexer.scoring import ReduceSum

_launch = Launcher(f"{__package__}.triton_kernels")
# Terms of the teacher's softmax held at once: 32 MiB in half precision, to stay in the L2 cache.
_TERMS = 1 << 24
# The gradients of listed keys that wait to be added to the table. They too should stay in that cache.
_KEY_GRADIENT_BYTES = 64 << 20
# Listed keys in a span of queries. Each has a table row, a mass, a score and a gradient: 16 MiB in all.
_SLOTS = 1 << 20
_DIVERGENCE_ROWS = 8
# A tile holds at least 16 whole heads of the attention.
_ATTENTION_ROW_BYTES = 2048


def refuse_indexer_kl_loss(
    chip: Chip, index_query: Tensor, index_key: Tensor, attention_query: Tensor, compressed_key: Tensor,
    topk_indices: Tensor, tp_context: object, **_: Any,
) -> str | None:  # fmt: skip
    if index_key.requires_grad and torch.is_grad_enabled() and must_repeat_exactly():
        return "it sums index_key's gradient with atomics, and torch.use_deterministic_algorithms is on"
    widest = _ATTENTION_ROW_BYTES // torch.promote_types(attention_query.dtype, compressed_key.dtype).itemsize
    if compressed_key.shape[2] > widest:
        return f"its tiles hold attention heads of at most {widest} values, not {compressed_key.shape[2]}"
    return listed_keys.size_refusal(index_key, topk_indices.shape[2]) or (
        None if tp_context is None else listed_keys.tracing_refusal(index_query, "tp_context")
    )


def indexer_kl_loss_forward(
    index_query: Tensor, index_key: Tensor, merge_weight: Tensor, attention_query: Tensor, compressed_key: Tensor,
    topk_indices: Tensor, sinks: Tensor, attention_scale: float, loss_coeff: float, query_chunk_size: int,
    trains: list[bool], loss: Tensor, d_query: Tensor | None, d_key: Tensor | None, d_weight: Tensor | None,
    reduce_sum: ReduceSum | None = None,
) -> None:  # fmt: skip
    (batch, sequence, listed), length = topk_indices.shape, index_key.shape[1]
    check_in_range("topk_indices", topk_indices, length)
    if loss_coeff == 0 or topk_indices.numel() == 0 or length == 0:
        for output in (loss, d_query, d_key, d_weight):
            if output is not None:
                output.zero_()
        return
    index_query, attention_query = unit_stride(index_query), unit_stride(attention_query).transpose(1, 2)
    index_table = listed_keys.table_of(index_key, index_query)
    attention_table = listed_keys.table_of(compressed_key, attention_query)
    d_table, d_keys = (None, None) if d_key is None else listed_keys.new_table(index_key, torch.float32)
    indices, weights, sinks = topk_indices.flatten(0, 1), merge_weight.flatten(0, 1), sinks.float().contiguous()
    losses, factor = loss.new_empty(batch * sequence), loss_coeff / (batch * sequence)
    chunks = max(_SLOTS // (padded(listed) * query_chunk_size), 1)
    for tokens in spans(len(indices), chunks * query_chunk_size):
        listing, own_weights = Listing.of(indices[tokens], tokens.start, sequence, length), weights[tokens].contiguous()
        count, slots = listing.table_rows.shape
        # Kernels skip the tiles of padding. Other ranks are sent zeros for those.
        sums = loss.new_empty(count, 2, slots) if reduce_sum is None else loss.new_zeros(count, 2, slots)
        _write_mass(listing, attention_query, attention_table, sinks, attention_scale, sums)
        listing.write_scores(index_query, index_table, own_weights, sums[:, 1])
        if reduce_sum is not None:
            for chunk in spans(count, query_chunk_size):
                part = sums[chunk, :, :listed]
                part.copy_(reduce_sum(part.contiguous()))
        d_scores = loss.new_empty(count, slots) if any(trains) else None
        _launch(
            "divergence", grid(chip_of(loss), ceil_div(count, _DIVERGENCE_ROWS)),
            sums, listing.table_rows, losses[tokens], d_scores, count, slots, ROWS=_DIVERGENCE_ROWS, PADDING=PADDING,
        )  # fmt: skip
        if d_scores is not None:
            _write_gradients(
                listing, index_query, index_table, own_weights, d_scores, factor, d_query, d_table, d_weight
            )
        del listing, sums, d_scores
    torch.mul(losses.sum(), factor, out=loss)
    if d_key is not None and d_keys is not None:
        d_key.copy_(d_keys)


def _write_mass(listing: Listing, query: Tensor, table: Tensor, sinks: Tensor, scale: float, sums: Tensor) -> None:
    """Fill `sums[:, 0]` up to each extent with the attention of `[B,S,N,Da]` queries, summed over the heads."""
    (count, _, slots), chip = sums.shape, chip_of(sums)
    most_heads = tile_side(table, 64, ascend_kib=64, gpu_kib=128 // table.itemsize)
    heads = block_size(max(query.shape[2], shortest_row(chip)), most_heads)
    keys = tile_side(table, 64, ascend_kib=gathered_kib(chip), gpu_kib=16)
    head_tiles = max(ceil_div(query.shape[2], heads), 1)
    step = min(max(_TERMS // (head_tiles * slots * heads), 1), count)
    # Terms lie in [0, 1], where fp16 has three more bits than bf16.
    terms = sums.new_empty(step, head_tiles, slots, heads, dtype=torch.float16 if table.itemsize == 2 else sums.dtype)
    parts = terms, sums.new_empty(step, head_tiles, slots // keys, heads), sums.new_empty(step, head_tiles, heads)
    for tokens in spans(count, step):
        part = listing.part(tokens)
        part.multiply(
            _launch, "attention_terms", query, table, sinks, float(scale), *parts, tasks=head_tiles,
            PADDING=PADDING, HEADS=heads, KEYS=keys,
        )  # fmt: skip
        _launch(
            "attention_mass", grid(chip, len(part.extents)),
            *parts, part.extents, sums[tokens], len(part.extents), query.shape[2], slots, HEADS=heads, KEYS=keys,
        )  # fmt: skip


def _write_gradients(
    listing: Listing, query: Tensor, table: Tensor, weights: Tensor, d_scores: Tensor, factor: float,
    d_query: Tensor | None, d_table: Tensor | None, d_weight: Tensor | None,
) -> None:  # fmt: skip
    """Fill the listing's rows of the whole `d_query` and `d_weight`, and add to `d_table`."""
    (count, slots), chip, columns = d_scores.shape, chip_of(query), table.shape[1]
    heads, keys = head_tile(query, table), tile_side(table, 64, ascend_kib=16, gpu_kib=8)
    head_tiles, step, d_listed = ceil_div(query.shape[2], heads), count, None
    on_gpu = chip.generation == "gpu"
    if d_table is not None:
        dtype = listed_gradient_dtype(table.dtype)
        step = min(max(_KEY_GRADIENT_BYTES // (head_tiles * slots * columns * dtype.itemsize), 1), count)
        d_listed = table.new_empty(step, head_tiles, slots, columns, dtype=dtype)
    for tokens in spans(count, step):
        part = listing.part(tokens)
        d_rows, d_weights = (
            None if whole is None else whole.flatten(0, 1)[part.first :] for whole in (d_query, d_weight)
        )
        part.multiply(
            _launch, "student_gradients", query, table, weights[tokens], d_scores[tokens], factor,
            d_rows, d_listed, d_weights, tasks=head_tiles, warps=8, GPU=on_gpu, HEADS=heads, KEYS=keys,
        )  # fmt: skip
        if d_listed is not None:
            _launch(
                "add_to_keys", grid(chip, len(part.extents)),
                d_listed, part.table_rows, part.extents, d_table, factor, len(part.extents), head_tiles, slots,
                KEYS=keys, COLUMNS=columns, GPU=on_gpu,
            )  # fmt: skip
