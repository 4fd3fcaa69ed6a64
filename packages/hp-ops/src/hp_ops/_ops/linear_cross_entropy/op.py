from typing import Any, Literal, overload

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand, compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._core.operator import Operator


@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = ..., reduction: str = ...,
    return_accuracy: Literal[False] = ..., backend: str = ...,
) -> Tensor: ...  # fmt: skip
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = ..., reduction: str = ...,
    return_accuracy: Literal[True], backend: str = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = ..., reduction: str = ...,
    return_accuracy: bool, backend: str = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    return_accuracy: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """The cross entropy of the logits `hidden @ weight.T`, in fp32, holding one tile of them at a time.

    hidden is `[..., H]`, weight `[V, H]` and labels `[...]`; labels are not shifted. "none" returns `[...]`.
    "mean" divides by the number of labels that count, and gives NaN when none does, as torch's own loss does.
    With `return_accuracy` the result is `(loss, accuracy)`: an fp32 scalar without a gradient, the share of the labels
    that count which equal `logits.argmax(-1)`, and 0 when none counts.
    Saves its inputs and one fp32 value a token; backward computes the logits again.
    """
    return _OPERATOR(
        backend, hidden=hidden, weight=weight, labels=labels, ignore_index=ignore_index, reduction=reduction,
        return_accuracy=return_accuracy,
    )  # fmt: skip


@KernelOp
def linear_cross_entropy_forward(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, predict: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each token's loss, the log of its softmax denominator and, with `predict`, its most likely class."""
    dtype = compute_dtype(hidden, weight)
    return (
        hidden.new_empty(labels.shape, dtype=dtype),
        hidden.new_empty(labels.shape, dtype=dtype),
        hidden.new_empty(labels.shape, dtype=torch.int64) if predict else None,
    )


@KernelOp
def linear_cross_entropy_backward(
    d_losses: Tensor,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    log_sums: Tensor,
    ignore_index: int,
    hidden_trains: bool,
    weight_trains: bool,
    backend: str,
) -> tuple[Tensor | None, Tensor | None]:
    return gradient_like(hidden, hidden_trains), gradient_like(weight, weight_trains)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    hidden, weight, labels, ctx.ignore_index, _, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(hidden, weight, labels, output[1])


def _backward(ctx: Any, d_losses: Tensor, *_: None) -> tuple[Tensor | None, Tensor | None]:
    hidden, weight, labels, log_sums = ctx.saved_tensors
    hidden_trains, weight_trains = ctx.needs_input_grad[:2]
    return linear_cross_entropy_backward(
        d_losses, hidden, weight, labels, log_sums, ctx.ignore_index, hidden_trains, weight_trains, ctx.backend
    )


def _fused(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    return_accuracy: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    losses, _, predictions = linear_cross_entropy_forward(
        autocast_operand(hidden), autocast_operand(weight), labels, ignore_index, return_accuracy, backend
    )
    loss = losses if reduction == "none" else losses.sum()
    if reduction == "mean":
        loss = loss / (labels != ignore_index).sum()
    if predictions is None:
        return loss
    counted = labels != ignore_index
    return loss, ((predictions == labels) & counted).sum().float() / counted.sum().clamp_min(1)


linear_cross_entropy_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.linear_cross_entropy, _fused)
