import torch
from torch import Tensor

from hp_eager._checks import (
    INDEX_DTYPES,
    check_choice,
    check_dtype,
    check_floating,
    check_has_features,
    check_integer,
    check_same_device,
    check_shape,
)
from hp_eager._precision import autocast_operand, compute_dtype, without_autocast


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The cross entropy of the logits `hidden @ weight.T`, in fp32 (float64 for float64 inputs).

    hidden is `[..., H]`, weight `[V, H]` and labels `[...]`; labels are not shifted. "none" returns `[...]`.
    "mean" divides by the number of labels that count, and gives NaN when none does, as torch's own loss does.
    """
    check_linear_cross_entropy(hidden, weight, labels, ignore_index, reduction)
    dtype = compute_dtype(hidden, weight)
    hidden, weight = autocast_operand(hidden), autocast_operand(weight)
    with without_autocast(hidden):
        logits = hidden.to(dtype).reshape(labels.numel(), hidden.shape[-1]) @ weight.to(dtype).T
        loss = torch.nn.functional.cross_entropy(
            logits, labels.flatten().long(), ignore_index=ignore_index, reduction=reduction
        )
    return loss.view(labels.shape) if reduction == "none" else loss


def check_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, reduction: str
) -> None:
    check_floating(hidden=hidden, weight=weight)
    check_has_features("hidden", hidden)
    check_shape("weight", weight, ["V", hidden.shape[-1]])
    if weight.numel() == 0:
        raise ValueError(f"weight must not be empty, but its shape is {list(weight.shape)}")
    check_dtype("labels", labels, INDEX_DTYPES)
    check_shape("labels", labels, hidden.shape[:-1])
    check_same_device(hidden=hidden, weight=weight, labels=labels)
    check_integer("ignore_index", ignore_index)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
