from typing import Literal, overload

import torch
from torch import Tensor

from hp_eager._checks import (
    INDEX_DTYPES,
    check_choice,
    check_dtype,
    check_flag,
    check_floating,
    check_has_features,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager.precision import autocast_operand, compute_dtype, without_autocast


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
    dtype = compute_dtype(hidden, weight, bias)
    hidden, weight = autocast_operand(hidden), autocast_operand(weight)
    bias = None if bias is None else autocast_operand(bias)
    with without_autocast(hidden):
        logits = hidden.to(dtype).reshape(labels.numel(), hidden.shape[-1]) @ weight.to(dtype).T
        if bias is not None:
            logits = logits + bias.to(dtype)
        scaled = logits if logit_scale == 1 else logits * logit_scale
        capped = scaled if softcap is None else softcap * torch.tanh(scaled / softcap)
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
    check_floating(hidden=hidden, weight=weight)
    check_has_features("hidden", hidden)
    check_shape("weight", weight, ["V", hidden.shape[-1]])
    if weight.numel() == 0:
        raise ValueError(f"weight must not be empty, but its shape is {list(weight.shape)}")
    check_dtype("labels", labels, INDEX_DTYPES)
    check_shape("labels", labels, hidden.shape[:-1])
    if bias is not None:
        check_floating(bias=bias)
        check_shape("bias", bias, weight.shape[:1])
    check_same_device(hidden=hidden, weight=weight, labels=labels, bias=bias)
    check_number("logit_scale", logit_scale, above=0)
    if softcap is not None:
        check_number("softcap", softcap, above=0)
    check_integer("ignore_index", ignore_index)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_flag("return_accuracy", return_accuracy)
