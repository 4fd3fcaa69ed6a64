from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import hp_eager
from hp_ops._core.operator import Operator
from hp_ops._ops.linear_divergence.gradients import linear_divergence_forward
from hp_ops._ops.linear_log_probs import fp16
from hp_ops._ops.linear_log_probs.formula import counted_first, head_of, what_trains
from hp_ops._ops.linear_log_probs.vocabulary import Share, name_and_classes, run_shared

# A row of the logits' gradient sums to at most twice the range of log(q / m). fp16's gain leaves room for this range.
_LOG_RATIOS = 64


def linear_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, beta: float = 0.5,
    temperature: float = 1.0, mask: Tensor | None = None, bias: Tensor | None = None,
    teacher_bias: Tensor | None = None, logit_scale: float = 1.0, teacher_logit_scale: float = 1.0,
    softcap: float | None = None, teacher_softcap: float | None = None, return_entropy: bool = False,
    backend: str = "auto",
) -> Any:  # fmt: skip
    """Each token's divergence between a teacher's distribution p and a student's q, in fp32, without whole logits.

    It is KL(p, q) at `beta` 0, KL(q, p) at 1, and otherwise `beta KL(p, m) + (1 - beta) KL(q, m)`, where
    `m = beta p + (1 - beta) q`. Each side's logits are those of `linear_log_probs`. hidden is `[..., H]` and weight
    `[V, H]`; the teacher's H may differ, and it gets no gradient. The result is `[...]`, and 0 where the boolean `mask`
    is False. With `return_entropy` it is a pair, whose second is the student's entropy, without a gradient.
    It skips the tokens outside a mask, for one wait for the device.
    """
    return _OPERATOR(
        backend, hidden=hidden, weight=weight, teacher_hidden=teacher_hidden, teacher_weight=teacher_weight, beta=beta,
        temperature=temperature, mask=mask, bias=bias, teacher_bias=teacher_bias, logit_scale=logit_scale,
        teacher_logit_scale=teacher_logit_scale, softcap=softcap, teacher_softcap=teacher_softcap,
        return_entropy=return_entropy,
    )  # fmt: skip


def head_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *,
    group: "dist.ProcessGroup | None" = None, classes: int | None = None, **options: Any,
) -> Any:  # fmt: skip
    """`linear_divergence` with these `options`, for two heads that ranks share alike, as `head_loss` explains."""
    operands = (hidden, weight, teacher_hidden, teacher_weight)
    return run_shared(_OPERATOR, linear_divergence, group, classes, *operands, **options)


def _fused(
    backend: str, hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float,
    temperature: float, mask: Tensor | None, bias: Tensor | None, teacher_bias: Tensor | None, logit_scale: float,
    teacher_logit_scale: float, softcap: float | None, teacher_softcap: float | None, return_entropy: bool,
    share: Share | None = None,
) -> Any:  # fmt: skip
    student = head_of(hidden, weight, bias, logit_scale, softcap, temperature)
    teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    teacher = head_of(
        teacher_hidden.detach(),
        teacher_weight.detach(),
        teacher_bias,
        teacher_logit_scale,
        teacher_softcap,
        temperature,
    )
    order = torch.arange(student.hidden.shape[0], device=hidden.device) if mask is None else counted_first(mask)
    hidden_trains = what_trains(student)[0]
    gain = fp16.logit_gain(student.weight, _LOG_RATIOS) if hidden_trains and fp16.is_used(student) else None
    divergence, entropy, *_ = linear_divergence_forward(
        student.hidden, student.weight, student.bias, teacher.hidden, teacher.weight, teacher.bias,
        None if mask is None else mask.flatten(), order, gain, student.scale, student.softcap, teacher.scale,
        teacher.softcap, beta, return_entropy, hidden_trains, *name_and_classes(share, weight), backend,
    )  # fmt: skip
    divergence = divergence.view(hidden.shape[:-1])
    return divergence if entropy is None else (divergence, entropy.view(hidden.shape[:-1]))


_OPERATOR = Operator(hp_eager.linear_divergence, _fused)
