from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand
from hp_ops._core.kernel_op import attention_op, gradient_like
from hp_ops._core.operator import Operator
from hp_ops._ops.attention.cuda import cuda_attention
from hp_ops._ops.attention.operands import attention_dtype, attention_scale
from hp_ops._ops.attention.sdpa import fused_sdpa


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`softmax(scale * query @ key.T) @ value` over the keys that each query sees; zeros if it sees none.

    query is `[B, N, Sq, D]`, key `[B, Nkv, Skv, D]` and value `[B, Nkv, Skv, Dv]`; returns `[B, N, Sq, Dv]`.
    The last query stands at the last key. A key is seen if every rule given allows it: `causal`, not after the
    query; `window`, fewer than so many places from it; `mask`, True; `cu_seqlens`, in the same sequence.
    `sinks`, `[N]`, is one more logit a head, unscaled, whose value is zero. No scores are saved.
    `cu_seqlens` may stay on the host, which spares the fused kernels a wait for the device.
    """
    return _OPERATOR(
        backend, query=query, key=key, value=value, causal=causal, scale=scale, window=window, sinks=sinks, mask=mask,
        cu_seqlens=cu_seqlens,
    )  # fmt: skip


def _laid_out_like(tensor: Tensor, features: int) -> Tensor:
    """Models keep `[B, N, S, D]` as a view of `[B, S, N, D]`; a result in the same order needs no copy."""
    order = (0, 2, 1, 3) if tensor.stride(1) < tensor.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted((*tensor.shape[:3], features), order, dtype=tensor.dtype, device=tensor.device)


@attention_op
def attention_forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None,
    causal: bool, scale: float, window: int | None, backend: str,
) -> Tensor:  # fmt: skip
    return _laid_out_like(query, value.shape[3])


@attention_op
def attention_backward(
    d_out: Tensor, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, mask: Tensor | None,
    cu_seqlens: Tensor | None, causal: bool, scale: float, window: int | None, trains: list[bool], backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    d_query, d_key, d_value = (
        _laid_out_like(tensor, tensor.shape[3]) if wanted else None
        for tensor, wanted in zip((query, key, value), trains, strict=False)
    )
    return d_query, d_key, d_value, gradient_like(sinks, trains[3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:9]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, mask, cu_seqlens = ctx.saved_tensors
    causal, scale, window = ctx.options
    trains = list(ctx.needs_input_grad[:4])
    return attention_backward(
        d_out, query, key, value, sinks, mask, cu_seqlens, causal, scale, window, trains, ctx.backend
    )


def _fused(
    backend: str, query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float | None, window: int | None,
    sinks: Tensor | None, mask: Tensor | None, cu_seqlens: Tensor | None,
) -> Tensor:  # fmt: skip
    query, key, value = autocast_operand(query), autocast_operand(key), autocast_operand(value)
    dtype, scale = attention_dtype(query, key, value), attention_scale(query, scale)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    causal = True if causal else False  # noqa: SIM210  Dynamo in torch 2.7 cannot call `bool` on a symbolic value.
    if window is not None and window >= max(query.shape[2], key.shape[2]):
        window = None
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
    if sinks is None and cu_seqlens is None:
        out = fused_sdpa(query, key, value, mask, causal, scale, window)
        if out is not None:
            return out
    out = cuda_attention(query, key, value, sinks, mask, cu_seqlens, causal, scale, window)
    if out is not None:
        return out
    cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(query.device)
    return attention_forward(query, key, value, sinks, mask, cu_seqlens, causal, scale, window, backend)


attention_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.attention, _fused)
