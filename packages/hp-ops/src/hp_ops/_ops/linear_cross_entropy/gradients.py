"""The summed loss's custom ops and their autograd formula, which makes no product that a Linear would not.

The forward multiplies out the gradients for an incoming gradient of 1, and the backward scales them.
"""

from typing import Any

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, contiguous_like, gradient_like
from hp_ops._ops.linear_log_probs import fp16
from hp_ops._ops.linear_log_probs.chunks import Head, logits_dtype
from hp_ops._ops.linear_log_probs.formula import counted_first, finished, in_token_order, is_short, scaled, what_trains
from hp_ops._ops.linear_log_probs.gradients import linear_log_probs_backward
from hp_ops._ops.linear_log_probs.softmax import new_table
from hp_ops._ops.linear_log_probs.vocabulary import Share, first_class, name_and_classes


@KernelOp
def linear_cross_entropy_forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, feature_gains: Tensor | None, ignore_index: int, logit_scale: float, softcap: float | None,
    predict: str, wanted: list[bool], group: str, classes: int, backend: str,
) -> tuple[
    Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None
]:  # fmt: skip
    """hidden is `[T, H]`, and `order` lists the tokens with the ignored ones last. The gains are those of `fp16`.

    Returns the sum of the losses; how many tokens count, on the host; their `Sums`; and the likeliest classes of the
    tokens that `predict` names: "counted", "all" or "none". Then come the unscaled gradients that `wanted` asks for: of
    hidden, weight, bias and the logits. The first and the last have their rows in `order`.

    If `group` names a process group, weight and bias are this rank's share of the `classes`.
    """
    dtype, tokens = compute_dtype(hidden, weight, bias), hidden.shape[0]
    return (
        hidden.new_empty((), dtype=dtype),
        torch.empty((), dtype=torch.int64, device="cpu"),
        new_table(hidden, 2, dtype),
        None if predict == "none" else hidden.new_empty(tokens, dtype=torch.int64),
        gradient_like(hidden, wanted[0]),
        gradient_like(weight, wanted[1]),
        weight.new_empty(weight.shape[0], dtype=dtype) if wanted[2] else None,
        hidden.new_empty((tokens, weight.shape[0]), dtype=logits_dtype(hidden, weight)) if wanted[3] else None,
    )


@KernelOp
def linear_cross_entropy_backward(
    hidden: Tensor, weight: Tensor, order: Tensor, feature_gains: Tensor | None, d_losses: Tensor, count: Tensor,
    d_logits: Tensor, hidden_trains: bool, backend: str,
) -> tuple[Tensor | None, Tensor]:  # fmt: skip
    """Multiplies out the logits' gradient: hidden's as the forward would return it, and weight's for `d_losses`.

    Both are still multiplied by the gains.
    """
    return gradient_like(hidden, hidden_trains), contiguous_like(weight)


def summed_loss(
    head: Head, labels: Tensor, counted: Tensor, ignore_index: int, predict: str, share: Share | None, backend: str
) -> tuple[Tensor, Tensor | None]:
    """The sum of the losses, and the predictions `[T]`. labels is `[T]`, and `counted` is 1.0 where one counts."""
    hidden_trains, weight_trains, bias_trains = what_trains(head)
    wanted = [hidden_trains, weight_trains, bias_trains, False]
    if weight_trains and is_short(head):
        wanted = [False, False, bias_trains, True]
    gain = fp16.logit_gain(head.weight) if any(wanted) and fp16.is_used(head) else None
    feature_gains = fp16.feature_gains(head.hidden, counted) if gain is not None and wanted[1] else None
    loss, _, _, predictions, *_ = linear_cross_entropy_forward(
        head.hidden, head.weight, head.bias, labels, counted_first(counted), gain, feature_gains, ignore_index,
        head.scale, head.softcap, predict, wanted, *name_and_classes(share, head.weight), backend,
    )  # fmt: skip
    return loss, predictions


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))
    ctx.save_for_backward(*inputs[:7], *output[1:3], *output[4:])
    ctx.options, ctx.retained = (*inputs[7:10], first_class(*inputs[12:14])), False


def _backward(ctx: Any, d_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, labels, order, gain, feature_gains, count, table, *gradients = ctx.saved_tensors
    (d_hidden, d_weight, d_bias, d_logits), (ignore_index, logit_scale, softcap, first) = gradients, ctx.options
    early = (d_hidden, d_weight, d_bias) if d_logits is None else (d_logits, d_logits, d_bias)
    trains = list(ctx.needs_input_grad[:3])
    # Under `torch.vmap` a forward cannot tell that a mapped operand trains.
    if any(wanted and gradient is None for wanted, gradient in zip(trains, early, strict=True)):
        d_hidden, d_weight, d_bias = linear_log_probs_backward(
            hidden, weight, bias, labels, order, count, table, None, -d_loss.expand(labels.shape), None, logit_scale,
            softcap, first, trains, ctx.backend,
        )  # fmt: skip
        return None if d_hidden is None else in_token_order(d_hidden, order), d_weight, d_bias

    counted = labels != ignore_index
    d_losses = torch.where(counted, d_loss * logit_scale, 0)
    unit = d_losses.new_ones(()) if gain is None else 1 / gain
    # With every label ignored, a mean's incoming gradient is infinite, and the result must still be zero.
    factor = torch.where(counted.any(), d_loss * logit_scale * unit, 0)
    if d_weight is not None:
        # A graph that is used once donates this buffer, as torch.compile's do, so the gradient never exists twice.
        ctx.retained = ctx.retained or torch._C._autograd._get_current_graph_task_keep_graph()
        factors = factor.expand(weight.shape[1]) if feature_gains is None else factor / feature_gains
        d_weight = scaled(d_weight, factors, ctx.backend, in_place=not ctx.retained)
    if d_logits is not None:
        gains = None if gain is None else fp16.feature_gains(hidden, d_losses)
        d_hidden, d_weight = linear_cross_entropy_backward(
            hidden, weight, order, gains, d_losses, count, d_logits, trains[0], ctx.backend
        )
        if gains is not None:
            d_weight = scaled(d_weight, unit / gains, ctx.backend)
    if d_hidden is not None:
        d_hidden = finished(d_hidden, order, d_losses, gain, ctx.backend)
    return d_hidden, d_weight, None if d_bias is None else (d_bias * factor).to(bias.dtype)


linear_cross_entropy_forward.differentiate(_save, _backward)
