"""The self-check's case: fewer tokens, and a head of just enough classes and features for two tiles of each."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hp_ops._self_check.operand import Operand, few_tokens, narrowed, normal

_CLASSES, _WIDTH = 2048, 512


def small_places(hidden: Operand, tokens: int) -> list[int]:
    return few_tokens(hidden.shape[:-1], tokens)


def small_head(
    places: Sequence[int], hidden: Operand, weight: Operand, bias: Operand | None, logit_scale: float,
    softcap: float | None, temperature: float,
) -> dict[str, Any]:  # fmt: skip
    """A head whose logits have a spread of about 1 when they reach the softmax."""
    classes, width = narrowed(weight.shape[0], _CLASSES), narrowed(weight.shape[1], _WIDTH)
    spread = temperature / logit_scale
    return {
        "hidden": hidden.resized(*places, width),
        "weight": weight.resized(classes, width, values=normal(width**-0.5 * spread)),
        "softcap": softcap and 2.0 * temperature,  # These logits would not reach a real model's cap.
        "bias": bias and bias.resized(classes, values=normal(spread)),
    }


def labelled_head(
    tokens: int, hidden: Operand, weight: Operand, labels: Operand, bias: Operand | None, logit_scale: float,
    softcap: float | None, ignore_index: int, temperature: float = 1.0, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    # A batch that is short beside the width leaves its gradients to the backward, and a long one does not.
    is_short = 4 * math.prod(labels.shape) <= weight.dtype.itemsize * weight.shape[1]
    width = narrowed(weight.shape[1], _WIDTH)
    places = small_places(hidden, tokens // 4 if is_short else tokens * max(width // 64, 1))
    head = small_head(places, hidden, weight, bias, logit_scale, softcap, temperature)

    def some_ignored(draw: Any, shape: Sequence[int]) -> Tensor:
        drawn: Tensor = draw.integers(0, head["weight"].shape[0], *shape)
        drawn.view(-1)[1::4] = ignore_index
        return drawn

    return {**head, "labels": labels.resized(*places, values=some_ignored)}


def linear_log_probs(tokens: int, metrics: tuple[str, ...], **arguments: Any) -> dict[str, Any]:
    # No kernel of ours takes the argmax, and rounded logits may tie where the reference's do not.
    summed = tuple(name for name in metrics if name not in ("argmax", "is_top1"))
    return {**labelled_head(tokens, **arguments), "metrics": summed}
