"""The self-check's case: fewer tokens, and two heads of just enough classes and features for two tiles of each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hp_ops._ops.linear_log_probs.small_case import small_head, small_places
from hp_ops._self_check.operand import Operand


def _mostly_set(_: Any, shape: Sequence[int]) -> Tensor:
    mask = torch.ones(tuple(shape), dtype=torch.bool)
    mask.view(-1)[1::4] = False
    return mask


def linear_divergence(
    tokens: int, hidden: Operand, weight: Operand, teacher_hidden: Operand, teacher_weight: Operand,
    mask: Operand | None, bias: Operand | None, teacher_bias: Operand | None, logit_scale: float,
    teacher_logit_scale: float, softcap: float | None, teacher_softcap: float | None, temperature: float, **_: Any,
) -> dict[str, Any]:  # fmt: skip
    places = small_places(hidden, tokens)
    student = small_head(places, hidden, weight, bias, logit_scale, softcap, temperature)
    teacher = small_head(
        places, teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap, temperature
    )
    return {
        **student,
        **{f"teacher_{name}": value for name, value in teacher.items()},
        "mask": mask and mask.resized(*places, values=_mostly_set),
    }
