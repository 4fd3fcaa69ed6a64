from typing import Any, Protocol

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import compute_dtype, without_autocast
from hp_ops._core.first_order import first_order_only
from hp_ops._core.kernel_op import KernelOp, is_under_func_transform
from hp_ops._core.vendor_option import OperatorWithVendorOption
from hp_ops._ops.indexer_kl_loss import torch_backend, triton_backend

_Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


class TensorParallelContext(Protocol):
    def reduce_sum(self, tensor: Tensor, /) -> Tensor: ...


def indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    attention_query: Tensor,
    compressed_key: Tensor,
    topk_indices: Tensor,
    sinks: Tensor,
    *,
    attention_scale: float,
    loss_coeff: float,
    query_chunk_size: int = 256,
    tp_context: TensorParallelContext | None = None,
    compress_ratio: int = 0,
    backend: str = "auto",
) -> Tensor:
    """Teach the indexer the attention's ranking: `loss_coeff` times the mean over queries of KL(teacher || student).

    The student is the softmax of the indexer's scores over the keys that topk_indices, `[B,S,K]`, lists; negative
    indices are padding. The teacher is the attention to those keys beside the sinks, summed over heads and
    normalised. index_query is `[B,S,H,D]`, index_key `[B,C,D]` and merge_weight `[B,S,H]`; only they get gradients.
    attention_query is `[B,N,S,Da]`, compressed_key `[B,C,Da]` and sinks `[N]`. Where heads are sharded,
    `tp_context.reduce_sum` adds a tensor up over the ranks. Returns an fp32 scalar.
    A `compress_ratio` changes no result. It promises that topk_indices is what `compressed_causal_topk` returns for
    that ratio, with no offset and no bounds. Huawei's kernel takes no other lists.
    The forward computes the three gradients in fp32, and saves only those.
    """
    return _OPERATOR(
        backend, index_query=index_query, index_key=index_key, merge_weight=merge_weight,
        attention_query=attention_query, compressed_key=compressed_key, topk_indices=topk_indices, sinks=sinks,
        attention_scale=attention_scale, loss_coeff=loss_coeff, query_chunk_size=query_chunk_size,
        tp_context=tp_context, compress_ratio=compress_ratio,
    )  # fmt: skip


def _allocate(tensors: tuple[Tensor, ...], trains: list[bool]) -> _Outputs:
    dtype = compute_dtype(*tensors)
    d_query, d_key, d_weight = (
        tensor.new_empty(tensor.shape, dtype=dtype) if wanted else None
        for tensor, wanted in zip(tensors[:3], trains, strict=True)
    )
    return tensors[0].new_empty((), dtype=dtype), d_query, d_key, d_weight


@KernelOp
def indexer_kl_loss_forward(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    attention_query: Tensor,
    compressed_key: Tensor,
    topk_indices: Tensor,
    sinks: Tensor,
    attention_scale: float,
    loss_coeff: float,
    query_chunk_size: int,
    trains: list[bool],
    backend: str,
) -> _Outputs:
    """The loss, and its gradients for those of the first three arguments that `trains` marks."""
    return _allocate((index_query, index_key, merge_weight, attention_query, compressed_key, sinks), trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Outputs) -> None:
    # The gradients stay in the graph, so that a second derivative reaches its error through them.
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, d_loss: Tensor, *_: None) -> list[Tensor | None]:
    # Autograd rounds each to its argument's dtype, after any loss scale in d_loss has been applied.
    return [None if gradient is None else gradient * d_loss for gradient in ctx.saved_tensors]


class _AcrossRanks(torch.autograd.Function):
    """The same op for a tensor-parallel context, which as a Python object cannot enter a custom op."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> _Outputs:
        *inputs, backend, tp_context = arguments
        outputs = _allocate(arguments[:7], trains=inputs[-1])
        inputs += [*outputs, tp_context.reduce_sum]
        with without_autocast(inputs[0]):
            (triton_backend if backend == "triton" else torch_backend).indexer_kl_loss_forward(*inputs)
        ctx.set_materialize_grads(False)
        _save(ctx, arguments, outputs)
        return outputs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        gradients = [] if d_loss is None else _backward(ctx, d_loss)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _fused(
    backend: str,
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    attention_query: Tensor,
    compressed_key: Tensor,
    topk_indices: Tensor,
    sinks: Tensor,
    attention_scale: float,
    loss_coeff: float,
    query_chunk_size: int,
    tp_context: TensorParallelContext | None,
    **_: Any,
) -> Tensor:
    student = (index_query, index_key, merge_weight)
    teacher = (attention_query.detach(), compressed_key.detach(), topk_indices, sinks.detach())
    # Under torch.vmap a tensor does not show whether it needs a gradient.
    trains = [torch.is_grad_enabled() and (tensor.requires_grad or is_under_func_transform()) for tensor in student]
    arguments = (*student, *teacher, attention_scale, loss_coeff, query_chunk_size, trains)
    if tp_context is None:
        return indexer_kl_loss_forward(*arguments, backend)[0]
    loss: Tensor = _AcrossRanks.apply(*arguments, backend, tp_context)[0]  # type: ignore[no-untyped-call]
    return loss


indexer_kl_loss_forward.differentiate(_save, _backward)
_OPERATOR = OperatorWithVendorOption(hp_eager.indexer_kl_loss, _fused, "compress_ratio")
