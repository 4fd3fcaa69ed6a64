"""DeepSeek-V4's attention, on `cann_ops_transformer.sparse_flash_mla`. The library gives it no autograd."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.vendor import dense, needs_gradient, ops_transformer, ops_transformer_absence
from hp_ops._ops.sparse_attention.ascendc_lists import kernel_lists, keys_refusal, lists_refusal, residual

OP, WINDOW = "sparse_flash_mla", 128
_WIDTH = 512
# The kernel has one form for each ratio: the first takes lists of entries, and the second takes every entry.
_LISTED_RATIO, _WHOLE_RATIO, _LIST_WIDTHS = 4, 128, (512, 1024)
_MASKS = {
    "ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_left": WINDOW - 1, "ori_win_right": 0,
    "layout_q": "BSND", "layout_kv": "BSND",
}  # fmt: skip


def refusal(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor | None, window_key_value: Tensor,
    window_size: int, window_mask: Tensor | None, compress_ratio: int, query_offset: int, **_: Any,
) -> str | None:  # fmt: skip
    if query.shape[3] != _WIDTH:
        return f"its kernel takes heads of {_WIDTH} features beside a window, not {query.shape[3]}"
    if window_size != WINDOW:
        return f"its kernel takes a window of {WINDOW}, not {window_size}"
    if window_mask is not None:
        return "its kernel takes no window_mask"
    if sinks is None:
        return "its kernel needs sinks beside a window"
    if torch.are_deterministic_algorithms_enabled() and needs_gradient(query, key_value, sinks, window_key_value):
        return "its backward fails under torch.use_deterministic_algorithms, even with warn_only"
    reason = None
    if key_value.shape[2] > 0:
        reason = _entries_refusal(query.shape[2], key_value.shape[2], sparse_indices, compress_ratio, query_offset)
    return reason or ops_transformer_absence(OP, f"{OP}_metadata", f"{OP}_grad")


def _entries_refusal(length: int, entries: int, lists: Tensor | None, ratio: int, query_offset: int) -> str | None:
    if ratio != _LISTED_RATIO and (ratio != _WHOLE_RATIO or lists is not None):
        return f"its kernel takes a compress_ratio of {_LISTED_RATIO}, or of {_WHOLE_RATIO} without sparse_indices"
    if query_offset:
        return "its kernel is given no query_offset with compressed keys"
    reason = keys_refusal(entries, length, ratio)
    return reason or (lists_refusal(lists, length // ratio, _LIST_WIDTHS) if ratio == _LISTED_RATIO else None)


def _if_any(entries: Tensor) -> Tensor | None:
    return entries if entries.shape[1] else None


class _SparseFlashMla(torch.autograd.Function):
    """The query is `[B,S,N,D]`, the window and the entries `[B,L,1,D]`, and the lists `[B,S,1,K]`."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, window: Tensor, entries: Tensor, sinks: Tensor, lists: Tensor | None,
        ratio: int, scale: float,
    ) -> Tensor:  # fmt: skip
        batch, length, heads, width = query.shape
        left_over = residual(query, length, ratio)
        metadata = ops_transformer().sparse_flash_mla_metadata(
            heads, 1, width, cmp_residual_kv=left_over, batch_size=batch, max_seqlen_q=length,
            max_seqlen_ori_kv=window.shape[1], max_seqlen_cmp_kv=entries.shape[1],
            ori_topk=0, cmp_topk=0 if lists is None else lists.shape[3], cmp_ratio=ratio, has_ori_kv=True,
            has_cmp_kv=entries.shape[1] > 0, **_MASKS,
        )  # fmt: skip
        ctx.options = {"softmax_scale": scale, "cmp_ratio": ratio, **_MASKS}
        # The library's Python function goes round the dispatcher, where a selective checkpoint could not keep it.
        results: tuple[Tensor, Tensor] = torch.ops.cann_ops_transformer.sparse_flash_mla(
            query, ori_kv=window, cmp_kv=_if_any(entries), cmp_sparse_indices=lists, cmp_residual_kv=left_over,
            sinks=sinks, metadata=metadata, return_softmax_lse=True, **ctx.options,
        )  # fmt: skip
        ctx.save_for_backward(query, window, entries, sinks, lists, left_over, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, window, entries, sinks, lists, left_over, out, log_sum = ctx.saved_tensors
        d_query, d_window, d_entries, d_sinks, *_ = ops_transformer().sparse_flash_mla_grad(
            query, dense(d_out), out, log_sum, ori_kv=window, cmp_kv=_if_any(entries), cmp_sparse_indices=lists,
            cmp_residual_kv=left_over, sinks=sinks, **ctx.options,
        )  # fmt: skip
        return (
            d_query,
            d_window,
            d_entries if entries.shape[1] else torch.zeros_like(entries),
            d_sinks,
            None,
            None,
            None,
        )


def attend(
    query: Tensor, key_value: Tensor, sparse_indices: Tensor | None, sinks: Tensor, scale: float,
    window_key_value: Tensor, compress_ratio: int, value_width: int | None, **_: Any,
) -> Tensor:  # fmt: skip
    query, window = dense(query.transpose(1, 2)), dense(window_key_value.transpose(1, 2))
    seen = query.shape[1] // compress_ratio if key_value.shape[2] else 0
    entries, ratio = dense(key_value[:, :, :seen].transpose(1, 2)), compress_ratio if seen else 1
    lists = kernel_lists(sparse_indices, query, ratio, _LIST_WIDTHS) if ratio == _LISTED_RATIO else None
    out: Tensor = _SparseFlashMla.apply(query, window, entries, dense(sinks.float()), lists, ratio, float(scale))  # type: ignore[no-untyped-call]
    return out if value_width is None else out[..., :value_width]
