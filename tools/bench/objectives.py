"""Post-training objectives on a head, twice each: written on our operators, and as Liger's chunked losses."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hp_ops
from hp_ops._conformance.cases import Draw
from hp_ops._conformance.compare import with_leaves
from tools.bench.workload import Step, peak_bytes

_DPO_BETA, _KL_BETA, _CLIP = 0.1, 0.04, 0.2
# The other model is DPO's and GRPO's reference, or the teacher.
FROZEN = ("other_hidden", "other_weight", "advantages")


def batch(draw: Draw, sequences: int, length: int, width: int, classes: int) -> dict[str, Tensor]:
    """The first quarter of each sequence is a prompt. For DPO the first half of the sequences are the chosen ones."""
    labels = draw.integers(0, classes, sequences, length)
    labels[:, : length // 4] = -100
    hidden, weight = draw(sequences, length, width), draw(classes, width, scale=width**-0.5)
    return {
        "hidden": hidden,
        "weight": weight,
        "other_hidden": hidden + draw(sequences, length, width, scale=0.5),
        "other_weight": weight.clone(),
        "labels": labels,
        "advantages": draw(sequences, dtype=torch.float32),
    }


def loss_and_peak(function: Callable[..., Tensor], inputs: dict[str, Tensor]) -> tuple[float, int]:
    """One forward and backward on the CPU. The peak counts the gradients, but not the inputs."""
    losses: list[Tensor] = []

    def run(**leaves: Tensor) -> Tensor:
        losses.append(function(**leaves).float())
        return losses[0]

    peak = peak_bytes(Step(run, with_leaves(inputs, FROZEN), [torch.ones(())], None), "cpu")
    return losses[0].item(), peak


def _log_probs(
    hidden: Tensor, weight: Tensor, other_hidden: Tensor, other_weight: Tensor, labels: Tensor, **_: Tensor
) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        reference = hp_ops.linear_log_probs(other_hidden, other_weight, labels)
    return hp_ops.linear_log_probs(hidden, weight, labels), reference


def _dpo(**inputs: Tensor) -> Tensor:
    policy, reference = _log_probs(**inputs)
    chosen, rejected = (policy - reference).sum(1).chunk(2)
    return -torch.nn.functional.logsigmoid(_DPO_BETA * (chosen - rejected)).mean()


def _grpo(**inputs: Tensor) -> Tensor:
    policy, reference = _log_probs(**inputs)
    counted, advantages = inputs["labels"] != -100, inputs["advantages"][:, None]
    ratios, gaps = (policy - policy.detach()).exp(), reference - policy
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    losses = _KL_BETA * (gaps.exp() - gaps - 1) - gains
    return ((losses * counted).sum(1) / counted.sum(1)).mean()


def _jsd(
    hidden: Tensor, weight: Tensor, other_hidden: Tensor, other_weight: Tensor, labels: Tensor, **_: Tensor
) -> Tensor:
    counted = labels != -100
    divergences: Tensor = hp_ops.linear_divergence(hidden, weight, other_hidden, other_weight, mask=counted)
    return divergences.sum() / counted.sum()


def _liger(name: str, **options: Any) -> Any:
    return getattr(importlib.import_module("liger_kernel.chunked_loss"), f"LigerFusedLinear{name}Loss")(**options)


def _liger_dpo(
    hidden: Tensor, weight: Tensor, other_hidden: Tensor, other_weight: Tensor, labels: Tensor, advantages: Tensor,
    compiled: bool = False,
) -> Any:  # fmt: skip
    loss = _liger("DPO", beta=_DPO_BETA, compiled=compiled)
    return loss(weight, hidden, labels, ref_input=other_hidden, ref_weight=other_weight)[0]


def _liger_grpo(
    hidden: Tensor, weight: Tensor, other_hidden: Tensor, other_weight: Tensor, labels: Tensor, advantages: Tensor,
    compiled: bool = False,
) -> Any:  # fmt: skip
    loss = _liger("GRPO", beta=_KL_BETA, epsilon_low=_CLIP, epsilon_high=_CLIP, loss_type="grpo", compiled=compiled)
    operands = (hidden, weight, labels.clamp(min=0), (labels != -100).float(), advantages)
    return loss(*operands, ref_input=other_hidden, ref_weight=other_weight)[0]


def _liger_jsd(
    hidden: Tensor, weight: Tensor, other_hidden: Tensor, other_weight: Tensor, labels: Tensor, advantages: Tensor,
    compiled: bool = False,
) -> Any:  # fmt: skip
    loss = _liger("JSD", weight_hard_loss=0.0, weight_soft_loss=1.0, compiled=compiled)
    return loss(hidden.flatten(0, 1), weight, other_hidden.flatten(0, 1), other_weight, labels.flatten())


class Objective(NamedTuple):
    """Each takes a `batch` by keyword, and returns the loss. Liger's also takes `compiled`."""

    ours: Callable[..., Tensor]
    liger: Callable[..., Tensor]


OBJECTIVES = {
    "DPO": Objective(_dpo, _liger_dpo),
    "GRPO": Objective(_grpo, _liger_grpo),
    "JSD": Objective(_jsd, _liger_jsd),
}
