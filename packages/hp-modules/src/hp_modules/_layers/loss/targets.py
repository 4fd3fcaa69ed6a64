"""The token that each position should predict, and the figures that follow from it and whole logits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

IGNORED = -100


def next_tokens(labels: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """`labels` `[..., T]`, moved one position to the left."""
    # Ascend pads int64 on its slow AI CPU.
    return torch.cat((labels[..., 1:], torch.full_like(labels[..., :1], ignore_index)), -1)


def targets_of(options: Mapping[str, Any]) -> Tensor:
    """Flattened. `options` has `labels`, and perhaps the loss function's other arguments."""
    targets: Tensor | None = options.get("shift_labels")
    if targets is None:
        targets = next_tokens(options["labels"], options.get("ignore_index", IGNORED))
    return targets.flatten()


def accuracy_of(predictions: Tensor, options: Mapping[str, Any]) -> Tensor:
    targets = targets_of(options).to(predictions.device)
    counted = targets != options.get("ignore_index", IGNORED)
    accuracy: Tensor = ((predictions.flatten() == targets) & counted).sum() / counted.sum().clamp_min(1)
    return accuracy


def log_probs_of(logits: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
    """What `linear_log_probs` gives, `[...]`, from logits `[..., V]` that exist anyway."""
    targets = targets_of(options).to(logits.device).view(logits.shape[:-1])
    ignored = targets == options.get("ignore_index", IGNORED)
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    log_probs = log_p.gather(-1, targets.masked_fill(ignored, 0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp_min(torch.finfo(log_p.dtype).min)).sum(-1)  # A logit may be -inf.
    return {"log_probs": log_probs.masked_fill(ignored, 0), "entropy": entropy.masked_fill(ignored, 0)}
