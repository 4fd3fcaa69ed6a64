import torch
import torch.nn.functional as F
from torch import Tensor

from hp_eager._checks import check_choice, check_dtype, check_floating, check_same_device, check_shape
from hp_eager._packing import check_cu_seqlens, sequence_numbers
from hp_eager._values import check_boundaries_if_readable
from hp_eager.precision import compute_dtype


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Filter each feature along the sequence: `out[t] = activation(bias + sum_k weight[k] * x[t - (K - 1 - k)])`.

    x is `[B, S, H]`, and zero before the start of a sequence; weight is `[K, H]`; bias is `[H]`. activation is None
    or "silu". cu_seqlens, `[n + 1]`, cuts a batch of one into sequences. Returns x's shape and dtype.
    """
    check_causal_conv1d(x, weight, bias, activation, cu_seqlens)
    check_boundaries_if_readable(cu_seqlens, x.shape[1])
    dtype, length = compute_dtype(x, weight, bias), x.shape[1]
    tokens, out = x.to(dtype), torch.zeros_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    sequence = None if cu_seqlens is None else sequence_numbers(cu_seqlens, length)[:, None]
    for lag, tap in enumerate(weight.to(dtype).flip(0)):
        earlier = _delay(tokens, lag)
        if sequence is not None:
            earlier = earlier.where(_delay(sequence, lag) == sequence, 0)
        out = out + tap * earlier
    if bias is not None:
        out = out + bias.to(dtype)
    return (out if activation is None else F.silu(out)).to(x.dtype)


def _delay(tokens: Tensor, lag: int) -> Tensor:
    """`[..., S, H]` moved `lag` tokens later, with zeros in front."""
    zeros = tokens.new_zeros(*tokens.shape[:-2], lag, tokens.shape[-1])
    return torch.cat([zeros, tokens], -2)[..., : tokens.shape[-2], :]


def aggregate_hidden(input_tensor: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    """The filter of `causal_conv1d`, sequence first, with zero outputs where `mask` is False.

    input_tensor is `[S, B, H]`; weight is `[K, H]`; mask is bool `[B, S]` or None. A masked token still feeds the
    tokens after it. Returns input_tensor's shape and dtype.
    """
    check_aggregate_hidden(input_tensor, weight, mask)
    out = causal_conv1d(input_tensor.transpose(0, 1), weight)
    if mask is not None:
        out = out.where(mask[:, :, None], 0)
    return out.transpose(0, 1).contiguous()


def check_causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None
) -> None:
    check_floating(x=x)
    check_shape("x", x, ["B", "S", "H"])
    _check_weight(weight, x.shape[2])
    if bias is not None:
        check_floating(bias=bias)
        check_shape("bias", bias, [x.shape[2]])
    check_same_device(x=x, weight=weight, bias=bias)
    check_choice("activation", activation, (None, "silu"))
    check_cu_seqlens(cu_seqlens, "x", x)


def check_aggregate_hidden(input_tensor: Tensor, weight: Tensor, mask: Tensor | None) -> None:
    check_floating(input_tensor=input_tensor)
    check_shape("input_tensor", input_tensor, ["S", "B", "H"])
    length, batch, width = input_tensor.shape
    _check_weight(weight, width)
    if mask is not None:
        check_dtype("mask", mask, [torch.bool])
        check_shape("mask", mask, [batch, length])
    check_same_device(input_tensor=input_tensor, weight=weight, mask=mask)


def _check_weight(weight: Tensor, width: int) -> None:
    check_floating(weight=weight)
    check_shape("weight", weight, ["K", width])
    if weight.shape[0] == 0:
        raise ValueError("weight must have at least one tap, but its window K is 0")
