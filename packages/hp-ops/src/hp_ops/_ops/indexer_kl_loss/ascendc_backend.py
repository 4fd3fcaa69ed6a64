"""`cann_ops_transformer.sparse_lightning_indexer_kl_loss_grad`, which is given the teacher and returns no loss."""

from typing import Any

import torch
from torch import Tensor

from hp_eager.precision import without_autocast
from hp_ops._core.chips import Chip
from hp_ops._core.vendor import a2_kernel_refusal, dense, load_torch_npu, ops_transformer, ops_transformer_absence
from hp_ops._ops.indexer_kl_loss.torch_backend import teacher_of
from hp_ops._ops.sparse_attention.ascendc_lists import kernel_lists, keys_refusal, lists_refusal, residual

load = load_torch_npu

_OP = "sparse_lightning_indexer_kl_loss_grad"
_WIDTH, _HEADS, _MAX_RATIO, _LIST_WIDTHS = 128, (8, 16, 32, 64), 128, (512, 1024, 2048)


def refuse_indexer_kl_loss(
    chip: Chip, index_query: Tensor, index_key: Tensor, topk_indices: Tensor, tp_context: object,
    compress_ratio: int, **_: Any,
) -> str | None:  # fmt: skip
    reason = a2_kernel_refusal(chip, _OP, index_query, index_key)
    if reason is not None:
        return reason
    length, heads, width = index_query.shape[1:]
    if not 0 < compress_ratio <= min(_MAX_RATIO, length):
        return f"its kernel does not look for padding, so it needs a compress_ratio, of at most {_MAX_RATIO} and S"
    if tp_context is not None:
        return "its kernel takes no tp_context"
    if width != _WIDTH or heads not in _HEADS:
        return f"its kernel takes 8, 16, 32 or 64 heads of {_WIDTH} features, not {heads} of {width}"
    reason = keys_refusal(index_key.shape[1], length, compress_ratio)
    reason = reason or lists_refusal(topk_indices, length // compress_ratio, _LIST_WIDTHS)
    return reason or ops_transformer_absence(_OP, f"{_OP}_metadata")


class _KlLoss(torch.autograd.Function):
    """`factor` times the sum over queries. The key is `[B,C,1,D]`, and the lists and the teacher are `[B,S,1,K]`."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, weight: Tensor, lists: Tensor, teacher: Tensor, ratio: int, factor: float
    ) -> Tensor:
        batch, length, heads, width = query.shape
        mask = {
            "cmp_residual_k": residual(query, length, ratio), "layout_q": "BSND", "layout_k": "BSND",
            "mask_mode": 3, "cmp_ratio": ratio,
        }  # fmt: skip
        metadata = ops_transformer().sparse_lightning_indexer_kl_loss_grad_metadata(
            heads, 1, width, batch_size=batch, max_seqlen_q=length, max_seqlen_k=key.shape[1], topk=lists.shape[3],
            **mask,
        )  # fmt: skip
        d_query, d_key, d_weight, student = ops_transformer().sparse_lightning_indexer_kl_loss_grad(
            query, key, weight, lists, teacher, metadata=metadata, **mask
        )
        for rows in (d_query, d_weight):  # The kernel may leave unwritten the rows of queries that see no key.
            rows[:, : ratio - 1] = 0
        gradients = zip((d_query, d_key, d_weight), ctx.needs_input_grad[:3], strict=True)
        ctx.save_for_backward(*(gradient if trains else None for gradient, trains in gradients))
        ctx.factor = factor
        # The kernel returns the softmax and not its logarithm, so a share that underflows counts as the least one.
        student = student.masked_fill_(lists < 0, 1).clamp_min_(torch.finfo(torch.float32).tiny)
        loss: Tensor = (torch.xlogy(teacher, teacher) - teacher * student.log_()).sum() * factor
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        # With an axis, the fp32 scale is not rounded to half precision before the product.
        scale = (d_loss * ctx.factor).view(1)
        return *(None if each is None else each * scale for each in ctx.saved_tensors), None, None, None, None


def indexer_kl_loss(
    index_query: Tensor, index_key: Tensor, merge_weight: Tensor, attention_query: Tensor, compressed_key: Tensor,
    topk_indices: Tensor, sinks: Tensor, attention_scale: float, loss_coeff: float, query_chunk_size: int,
    compress_ratio: int, **_: Any,
) -> Tensor:  # fmt: skip
    batch, length = index_query.shape[:2]
    lists = kernel_lists(topk_indices, index_query, compress_ratio, _LIST_WIDTHS)
    with torch.no_grad(), without_autocast(index_query):
        teacher = teacher_of(attention_query, compressed_key, lists[:, :, 0], sinks, attention_scale, query_chunk_size)
    student = (index_query, index_key[:, : length // compress_ratio, None], merge_weight.float())
    factor = loss_coeff / (batch * length)
    loss: Tensor = _KlLoss.apply(*map(dense, student), lists, teacher.view(lists.shape), compress_ratio, factor)  # type: ignore[no-untyped-call]
    return loss
