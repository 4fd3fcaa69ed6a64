"""DPO's loss, as trainers compute it from the whole logits of a policy and then of a frozen reference."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def paired_loss(forward: Callable[[Mapping[str, Any]], Any], batch: Mapping[str, Any], *, selective: bool) -> Tensor:
    """`batch` has the chosen samples and then the rejected ones. `forward` calls the model.

    The policy stands in for the reference, which has its shapes. The schedule adds the reference's own weights.
    With `selective`, as in ms-swift, only the labels' log-probabilities are computed, and not the whole log-softmax.
    """
    labels, inputs = batch["labels"], {name: value for name, value in batch.items() if name != "labels"}
    logits = forward(inputs).logits.float()  # A trainer holds these to the end, for its metrics.
    policy = _log_probabilities(logits, labels, selective)
    with torch.no_grad():
        reference = _log_probabilities(forward(inputs).logits.float(), labels, selective)
    chosen, rejected = (policy - reference).chunk(2)
    return -nn.functional.logsigmoid(chosen - rejected).mean()


def _log_probabilities(logits: Tensor, labels: Tensor, selective: bool) -> Tensor:
    """Of each whole sample, `[B]`."""
    if selective:
        labels = labels.roll(-1, 1)
        picked = logits.gather(2, labels[..., None].clamp_min(0))[..., 0]
        return ((picked - torch.stack([row.logsumexp(-1) for row in logits])) * (labels >= 0)).sum(-1)
    counted = labels[:, 1:] >= 0
    picked = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None].clamp_min(0))
    return (picked[..., 0] * counted).sum(-1)
