"""A delta net's decay. Kimi's has an fp32 value for each key feature, so it is computed again and never saved."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from hp_modules._core.forwards import call_stock
from hp_modules._core.fusion import settings_of
from hp_modules._core.guards import are_plain, has_hooks
from hp_modules._core.recompute import note_result
from hp_modules._recognition.dtypes import HALVES
from hp_modules._recognition.forget_gates import ForgetGateForm

_SHOWN_DTYPES = (torch.float32, *HALVES)


def forget_gate_forward(gate: nn.Module, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """From `[B, S, D]` to `[B, S, H, K]`."""
    form = settings_of(gate, ForgetGateForm)
    log_rate, bias = getattr(gate, form.log_rate), getattr(gate, form.bias)
    is_ordinary = not args and not kwargs and are_plain(x, log_rate, bias) and x.dim() == 3
    if not is_ordinary or any(each.dtype not in _SHOWN_DTYPES for each in (x, log_rate, bias)):
        return call_stock(gate, x, *args, **kwargs)
    projected = x
    for name in form.projections:
        projected = getattr(gate, name)(projected)
    rate, dtype = log_rate.float().exp().view(-1, 1), x.dtype if form.casts else torch.float32
    operands = projected.unflatten(-1, (len(rate), -1)), rate, bias.float().view(len(rate), -1)
    decay: Tensor = _Decay.apply(form.bound, dtype, *operands)  # type: ignore[no-untyped-call]
    if not has_hooks(gate):  # A hook may change the result unseen, and FSDP's frees the bias before it is needed.
        note_result(decay, functools.partial(_decay, form.bound, dtype), *operands)
    return decay


def forgetting_at(starts: Tensor, g: Tensor) -> Tensor:
    """g, `[B, S, H]` or `[B, S, H, K]`, with a total decay where bool `starts`, `[B, S]`, begins a sample."""
    operands = g, starts.to(g.device).view(*starts.shape, *[1] * (g.dim() - 2))
    forget = functools.partial(torch.masked_fill, value=-math.inf)
    out = forget(*operands)
    note_result(out, forget, *operands)
    return out


def _decay(bound: float | None, dtype: torch.dtype, x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
    """x is `[B, S, H, K]`; rate is fp32 `[H, 1]`; bias is fp32 `[H, K]`."""
    if bound is None:
        return functional.softplus(x + bias).mul_(-rate).to(dtype)
    return (x + bias).mul_(rate).sigmoid_().mul_(bound).to(dtype)


class _Decay(torch.autograd.Function):
    """`_decay`, which saves only its inputs."""

    @staticmethod
    def forward(ctx: Any, bound: float | None, dtype: torch.dtype, x: Tensor, rate: Tensor, bias: Tensor) -> Tensor:
        ctx.bound = bound
        ctx.save_for_backward(x, rate, bias)
        return _decay(bound, dtype, x, rate, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, rate, bias = ctx.saved_tensors
        rate_trains, bias_trains = ctx.needs_input_grad[3:]
        z, d_rate = x + bias, None
        if ctx.bound is None:
            if rate_trains:
                d_rate = -functional.softplus(z).mul_(d_out).sum_to_size(rate.shape)
            d_z = z.sigmoid_().mul_(d_out).mul_(-rate)
        else:
            slope = torch.ops.aten.sigmoid_backward(d_out.to(z.dtype), (z * rate).sigmoid_())
            if rate_trains:
                d_rate = ctx.bound * z.mul_(slope).sum_to_size(rate.shape)
            d_z = slope.mul_(ctx.bound * rate)
        return None, None, d_z.to(x.dtype), d_rate, d_z.sum_to_size(bias.shape) if bias_trains else None
