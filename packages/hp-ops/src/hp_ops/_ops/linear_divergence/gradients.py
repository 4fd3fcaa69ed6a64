"""The divergence's custom ops and their autograd formula.

The forward multiplies out hidden's gradient, so the backward makes the logits again only for a head that trains.
"""

from typing import Any

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._ops.linear_divergence.passes import TABLE_ROWS, gradient_factor
from hp_ops._ops.linear_log_probs.formula import finished, in_token_order
from hp_ops._ops.linear_log_probs.softmax import new_table


@KernelOp
def linear_divergence_forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, teacher_hidden: Tensor, teacher_weight: Tensor,
    teacher_bias: Tensor | None, mask: Tensor | None, order: Tensor, gain: Tensor | None,
    scale: float, softcap: float | None, teacher_scale: float, teacher_softcap: float | None, beta: float,
    return_entropy: bool, hidden_trains: bool, group: str, classes: int, backend: str,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor | None]:  # fmt: skip
    """hidden is `[T, H]`, and `order` lists the tokens with those outside `mask` last. `gain` is that of `fp16`.

    Returns the divergences and the student's entropy. The rest is for the backward, and in `order`: how many tokens
    count, on the host; a table of their sums; and hidden's unscaled gradient.

    If `group` names a process group, both weights and both biases are this rank's share of the `classes`.
    """
    dtype = compute_dtype(hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias)
    return (
        hidden.new_empty(hidden.shape[0], dtype=dtype),
        hidden.new_empty(hidden.shape[0], dtype=dtype) if return_entropy else None,
        torch.empty((), dtype=torch.int64, device="cpu"),
        new_table(hidden, TABLE_ROWS, dtype),
        gradient_like(hidden, hidden_trains),
    )


@KernelOp
def linear_divergence_backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, teacher_hidden: Tensor, teacher_weight: Tensor,
    teacher_bias: Tensor | None, order: Tensor, count: Tensor, table: Tensor, factors: Tensor,
    scale: float, softcap: float | None, teacher_scale: float, teacher_softcap: float | None, beta: float,
    wanted: list[bool], backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The student's gradients, hidden's in `order`. `factors` is the incoming gradient times `gradient_factor`."""
    return gradient_like(hidden, wanted[0]), gradient_like(weight, wanted[1]), gradient_like(bias, wanted[2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))
    # Under `torch.vmap` a forward cannot tell that a mapped hidden trains.
    ctx.left = [ctx.needs_input_grad[0] and output[4] is None, *ctx.needs_input_grad[1:3]]
    # A frozen head's backward needs nothing of the teacher, whose weight may be a copy that autocast made.
    teacher = inputs[3:6] if any(ctx.left) else (None, None, None)
    ctx.save_for_backward(*inputs[:3], *teacher, *inputs[6:9], *output[2:])
    ctx.options = inputs[9:14]


def _backward(ctx: Any, d_divergence: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, *others = ctx.saved_tensors
    mask, order, gain, count, table, early = others
    scale, softcap, teacher_scale, teacher_softcap, beta = ctx.options
    factors = d_divergence * gradient_factor(beta, scale)
    if mask is not None:
        factors = torch.where(mask, factors, 0)
    d_hidden = d_weight = d_bias = None
    if any(ctx.left):
        d_hidden, d_weight, d_bias = linear_divergence_backward(
            hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, order, count, table, factors,
            scale, softcap, teacher_scale, teacher_softcap, beta, ctx.left, ctx.backend,
        )  # fmt: skip
    if early is not None:
        d_hidden = finished(early, order, factors, gain, ctx.backend)
    elif d_hidden is not None:
        d_hidden = in_token_order(d_hidden, order)
    return d_hidden, d_weight, d_bias


linear_divergence_forward.differentiate(_save, _backward)
