"""The loss's custom ops and their autograd formula, which makes no product that a Linear and a softmax would not.

The forward multiplies out the gradients for an incoming gradient of 1, and the backward scales them.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.routes import is_plain_call
from hp_ops._core.simulation import is_dry_run
from hp_ops._ops.linear_cross_entropy import fp16, torch_backend, triton_backend
from hp_ops._ops.linear_cross_entropy.chunks import logits_dtype
from hp_ops._ops.moe_routing.slots import inverted


@KernelOp
def linear_cross_entropy_forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, feature_gains: Tensor | None, ignore_index: int, logit_scale: float, softcap: float | None,
    reduce: bool, predict: str, wanted: list[bool], group: str, classes: int, backend: str,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """hidden is `[T, H]`, and `order` lists the tokens with the ignored ones last. The gains are those of `fp16`.

    Returns the losses, or with `reduce` their sum; how many tokens count, on the host; and the likeliest classes of
    the tokens that `predict` names: "counted", "all" or "none". Then come the unscaled gradients that `wanted` asks
    for: of hidden, weight, bias and the logits. The first and the last have their rows in `order`.

    If `group` names a process group, weight and bias are this rank's share of the `classes`, and `reduce` must be set.
    """
    dtype, tokens = compute_dtype(hidden, weight, bias), hidden.shape[0]
    return (
        hidden.new_empty(() if reduce else (tokens,), dtype=dtype),
        torch.empty((), dtype=torch.int64, device="cpu"),
        None if predict == "none" else hidden.new_empty(tokens, dtype=torch.int64),
        gradient_like(hidden, wanted[0]),
        gradient_like(weight, wanted[1]),
        weight.new_empty(weight.shape[0], dtype=dtype) if wanted[2] else None,
        hidden.new_empty((tokens, weight.shape[0]), dtype=logits_dtype(hidden, weight)) if wanted[3] else None,
    )


@KernelOp
def linear_cross_entropy_backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, feature_gains: Tensor | None, d_losses: Tensor, count: Tensor, d_logits: Tensor | None,
    logit_scale: float, softcap: float | None, wanted: list[bool], backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients that the forward left: hidden's as it would return it, and those of weight and bias for `d_losses`.

    All are still multiplied by the gains. A missing `d_logits` is computed again.
    """
    d_bias = d_losses.new_empty(weight.shape[0]) if wanted[2] else None
    return gradient_like(hidden, wanted[0]), gradient_like(weight, wanted[1]), d_bias


def wanted_gradients(hidden: Tensor, weight: Tensor, bias: Tensor | None, reduce: bool) -> list[bool]:
    """Which of the gradients of hidden, weight, bias and the logits the forward should return."""
    hidden_trains, weight_trains, bias_trains = (
        torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)
    )
    # Below this length the weight's gradient is larger than the fp32 logits that an unfused loss holds until backward.
    is_short = 4 * hidden.shape[0] <= weight.element_size() * hidden.shape[1]
    if (weight_trains or (bias_trains and not reduce)) and is_short:
        return [False, False, bias_trains and reduce, True]
    return [hidden_trains, weight_trains and reduce, bias_trains and reduce, False]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))
    ctx.save_for_backward(*inputs[:7], output[1], *output[3:])
    ctx.options, ctx.retained = inputs[7:11], False


def _scaled(gradient: Tensor, factors: Tensor, backend: str, *, in_place: bool = True) -> Tensor:
    """gradient is `[R, H]`, and factors `[R, 1]` or `[H]`. torch would round a scalar factor to half precision."""
    if torch.compiler.is_compiling() or isinstance(gradient, FunctionalTensor):  # the compiler plans its own buffers
        return (gradient * factors).to(gradient.dtype)
    scaled = gradient if in_place else gradient.clone()
    # This runs outside a custom op, where a launch is hidden from autograd and from anything that traces.
    can_launch = not torch.is_grad_enabled() and (is_plain_call((scaled, factors)) or is_dry_run())
    scale = triton_backend.scale if backend == "triton" and can_launch else torch_backend.scale
    if factors.dim() == 2:
        scale(scaled, factors[:, 0], None)
    else:
        scale(scaled, None, factors)
    return scaled


def _backward(ctx: Any, d_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, labels, order, gain, feature_gains, count, *gradients = ctx.saved_tensors
    operands, (d_hidden, d_weight, d_bias, d_logits) = (hidden, weight, bias, labels, order, gain), gradients
    ignore_index, logit_scale, softcap, reduce = ctx.options
    hidden_trains, weight_trains, bias_trains = ctx.needs_input_grad[:3]

    counted = labels != ignore_index
    d_losses = torch.where(counted, d_loss * logit_scale, 0)
    unit = d_losses.new_ones(()) if gain is None else 1 / gain
    # With every label ignored, a mean's incoming gradient is infinite, and the result must still be zero.
    factor = torch.where(counted.any(), d_loss * logit_scale * unit, 0) if reduce else unit
    if d_weight is not None:
        # A graph that is used once donates this buffer, as torch.compile's do, so the gradient never exists twice.
        ctx.retained = ctx.retained or torch._C._autograd._get_current_graph_task_keep_graph()
        factors = factor.expand(weight.shape[1]) if feature_gains is None else factor / feature_gains
        d_weight = _scaled(d_weight, factors, ctx.backend, in_place=not ctx.retained)
    if d_bias is not None:
        d_bias = d_bias * factor

    unfinished = [
        hidden_trains and d_hidden is None,
        weight_trains and d_weight is None,
        bias_trains and d_bias is None,
    ]
    if any(unfinished):
        gains = fp16.feature_gains(hidden, d_losses) if gain is not None and unfinished[1] else None
        late_hidden, late_weight, late_bias = linear_cross_entropy_backward(
            *operands, gains, d_losses, count, d_logits, logit_scale, softcap, unfinished, ctx.backend
        )
        if late_hidden is not None:
            d_hidden = late_hidden
        if late_weight is not None:
            d_weight = late_weight
            if gains is not None:
                d_weight = _scaled(d_weight, unit / gains, ctx.backend)
        if late_bias is not None:
            d_bias = late_bias * unit

    if d_hidden is not None:
        d_hidden = d_hidden.index_select(0, inverted(order, torch.int32))
        d_hidden = _scaled(d_hidden, (d_losses * unit)[:, None], ctx.backend)
    return d_hidden, d_weight, None if d_bias is None else d_bias.to(bias.dtype)


linear_cross_entropy_forward.differentiate(_save, _backward)
