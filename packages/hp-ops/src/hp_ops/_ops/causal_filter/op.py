"""Two operators on one filter. Its ops see `[B, S, H]`; `sequence_first` only lays out their results."""

from typing import Any

from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.operator import Operator


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Filter each feature along the sequence: `out[t] = activation(bias + sum_k weight[k] * x[t - (K - 1 - k)])`.

    x is `[B, S, H]`, and zero before the start of a sequence; weight is `[K, H]`; bias is `[H]`. activation is None
    or "silu". cu_seqlens, `[n + 1]`, cuts a batch of one into sequences. Returns x's shape and dtype.
    Saves only its inputs.
    """
    return _CAUSAL_CONV1D(backend, x=x, weight=weight, bias=bias, activation=activation, cu_seqlens=cu_seqlens)


def aggregate_hidden(input_tensor: Tensor, weight: Tensor, mask: Tensor | None, *, backend: str = "auto") -> Tensor:
    """The filter of `causal_conv1d`, sequence first, with zero outputs where `mask` is False.

    input_tensor is `[S, B, H]`; weight is `[K, H]`; mask is bool `[B, S]` or None. A masked token still feeds the
    tokens after it. Returns input_tensor's shape and dtype. Saves only its inputs.
    """
    return _AGGREGATE_HIDDEN(backend, input_tensor=input_tensor, weight=weight, mask=mask)


def _tokens_like(tokens: Tensor, sequence_first: bool) -> Tensor:
    batch, _, width = tokens.shape
    if sequence_first:
        return tokens.new_empty_strided(tokens.shape, (width, batch * width, 1))
    return tokens.new_empty(tokens.shape)


@KernelOp
def causal_filter_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    sequence_first: bool,
    backend: str,
) -> Tensor:
    return _tokens_like(x, sequence_first)


@KernelOp
def causal_filter_backward(
    d_out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    sequence_first: bool,
    filter_trains: bool,
    backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return _tokens_like(x, sequence_first), gradient_like(weight, filter_trains), gradient_like(bias, filter_trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.silu, ctx.sequence_first, _ = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
    x, weight, bias, mask, cu_seqlens = ctx.saved_tensors
    filter_trains = any(ctx.needs_input_grad[1:3])
    return causal_filter_backward(
        d_out, x, weight, bias, mask, cu_seqlens, ctx.silu, ctx.sequence_first, filter_trains, ctx.backend
    )


def _fused_conv1d(
    backend: str, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None
) -> Tensor:
    return causal_filter_forward(x, weight, bias, None, cu_seqlens, activation == "silu", False, backend)


def _fused_aggregate(backend: str, input_tensor: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    out = causal_filter_forward(input_tensor.transpose(0, 1), weight, None, mask, None, False, True, backend)
    return out.transpose(0, 1)


causal_filter_forward.differentiate(_save, _backward)
_CAUSAL_CONV1D = Operator(hp_eager.causal_conv1d, _fused_conv1d)
_AGGREGATE_HIDDEN = Operator(hp_eager.aggregate_hidden, _fused_aggregate)
