"""The self-check's case: fewer tokens, and a head of just enough classes and features for two tiles of each."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hp_ops._self_check.operand import Operand, few_tokens, narrowed, normal

_CLASSES, _WIDTH = 2048, 512


def linear_cross_entropy(
    tokens: int, hidden: Operand, weight: Operand, labels: Operand, bias: Operand | None, logit_scale: float,
    softcap: float | None, ignore_index: int, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    classes, width = narrowed(weight.shape[0], _CLASSES), narrowed(weight.shape[1], _WIDTH)
    # A batch that is short beside the width leaves its gradients to the backward, and a long one does not.
    is_short = 4 * math.prod(labels.shape) <= weight.dtype.itemsize * weight.shape[1]
    places = few_tokens(labels.shape, tokens // 4 if is_short else tokens * max(width // 64, 1))

    def some_ignored(draw: Any, shape: Sequence[int]) -> Tensor:
        drawn: Tensor = draw.integers(0, classes, *shape)
        drawn.view(-1)[1::4] = ignore_index
        return drawn

    return {
        "hidden": hidden.resized(*places, width),
        "weight": weight.resized(classes, width, values=normal(width**-0.5 / logit_scale)),
        "labels": labels.resized(*places, values=some_ignored),
        "softcap": softcap and 2.0,  # These logits would not reach a real model's cap.
        "bias": bias and bias.resized(classes, values=normal(1 / logit_scale)),
    }
