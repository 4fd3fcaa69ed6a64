"""What the references of a language model's head share: its logits, and the checks of its operands."""

import torch
from torch import Tensor

from hp_eager._checks import (
    INDEX_DTYPES,
    check_dtype,
    check_floating,
    check_has_features,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager.precision import autocast_operand, without_autocast


def project(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`hidden @ weight.T + bias` in `dtype`, `[..., V]`, from the operands that autocast would give a Linear."""
    hidden, weight = autocast_operand(hidden), autocast_operand(weight)
    bias = None if bias is None else autocast_operand(bias)
    with without_autocast(hidden):
        logits = hidden.to(dtype) @ weight.to(dtype).T
    return logits if bias is None else logits + bias.to(dtype)


def scale_and_cap(logits: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    scaled = logits if logit_scale == 1 else logits * logit_scale
    return scaled if softcap is None else softcap * torch.tanh(scaled / softcap)


def finite(log_probs: Tensor) -> Tensor:
    """A class whose logit is -inf has no probability. This makes its `p * log(p)` zero instead of NaN."""
    return log_probs.clamp_min(-1e30)


def entropy_of(log_probs: Tensor) -> Tensor:
    """`[...]` from `[..., V]`."""
    return -(log_probs.exp() * finite(log_probs)).sum(-1)


def check_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None, prefix: str = ""
) -> None:
    """Errors name each argument with `prefix` before it."""
    check_floating(**{f"{prefix}hidden": hidden, f"{prefix}weight": weight})
    check_has_features(f"{prefix}hidden", hidden)
    check_shape(f"{prefix}weight", weight, ["V", hidden.shape[-1]])
    if weight.numel() == 0:
        raise ValueError(f"{prefix}weight must not be empty, but its shape is {list(weight.shape)}")
    if bias is not None:
        check_floating(**{f"{prefix}bias": bias})
        check_shape(f"{prefix}bias", bias, weight.shape[:1])
    check_same_device(**{f"{prefix}hidden": hidden, f"{prefix}weight": weight, f"{prefix}bias": bias})
    check_number(f"{prefix}logit_scale", logit_scale, above=0)
    if softcap is not None:
        check_number(f"{prefix}softcap", softcap, above=0)


def check_labels(hidden: Tensor, labels: Tensor, ignore_index: int) -> None:
    check_dtype("labels", labels, INDEX_DTYPES)
    check_shape("labels", labels, hidden.shape[:-1])
    check_same_device(hidden=hidden, labels=labels)
    check_integer("ignore_index", ignore_index)
