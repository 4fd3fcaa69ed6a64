from typing import Literal, overload

import torch
from torch import Tensor

from hp_eager._checks import check_choice, check_flag
from hp_eager._head import check_head, check_labels, project, scale_and_cap
from hp_eager.precision import compute_dtype


@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = ..., logit_scale: float = ...,
    softcap: float | None = ..., ignore_index: int = ..., reduction: str = ..., return_accuracy: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = ..., logit_scale: float = ...,
    softcap: float | None = ..., ignore_index: int = ..., reduction: str = ..., return_accuracy: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = ..., logit_scale: float = ...,
    softcap: float | None = ..., ignore_index: int = ..., reduction: str = ..., return_accuracy: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, logit_scale: float = 1.0,
    softcap: float | None = None, ignore_index: int = -100, reduction: str = "mean", return_accuracy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """The cross entropy of the logits `hidden @ weight.T`, in fp32 (float64 for float64 inputs).

    hidden is `[..., H]`, weight `[V, H]`, bias `[V]` and labels `[...]`; labels are not shifted. In full, the logits
    are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`. "none" returns `[...]`.
    "mean" divides by the number of labels that count, and gives NaN when none does, as torch's own loss does.
    With `return_accuracy` the result is `(loss, accuracy)`: an fp32 scalar without a gradient, the share of the labels
    that count which equal `logits.argmax(-1)`, and 0 when none counts.
    """
    check_linear_cross_entropy(
        hidden, weight, labels, bias, logit_scale, softcap, ignore_index, reduction, return_accuracy
    )
    rows = hidden.reshape(labels.numel(), hidden.shape[-1])
    logits = project(rows, weight, bias, compute_dtype(hidden, weight, bias))
    capped = scale_and_cap(logits, logit_scale, softcap)
    loss = torch.nn.functional.cross_entropy(
        capped, labels.flatten().long(), ignore_index=ignore_index, reduction=reduction
    )
    if reduction == "none":
        loss = loss.view(labels.shape)
    if return_accuracy:
        return loss, _token_accuracy(logits.argmax(-1).view(labels.shape), labels, ignore_index)
    return loss


def _token_accuracy(predictions: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """The share of the labels that count which equal their prediction, or 0. Both tensors are `[...]`."""
    counted = labels != ignore_index
    return ((predictions == labels) & counted).sum().float() / counted.sum().clamp_min(1)


def check_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None,
    ignore_index: int, reduction: str, return_accuracy: bool,
) -> None:  # fmt: skip
    check_head(hidden, weight, bias, logit_scale, softcap)
    check_labels(hidden, labels, ignore_index)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_flag("return_accuracy", return_accuracy)
