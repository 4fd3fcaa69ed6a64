import math
from typing import Any

import torch
from torch import Tensor

from hp_eager._checks import check_dtype, check_flag, check_number, check_same_device, check_shape
from hp_eager._head import check_head, entropy_of, finite, project, scale_and_cap
from hp_eager.precision import compute_dtype


def linear_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, *, beta: float = 0.5,
    temperature: float = 1.0, mask: Tensor | None = None, bias: Tensor | None = None,
    teacher_bias: Tensor | None = None, logit_scale: float = 1.0, teacher_logit_scale: float = 1.0,
    softcap: float | None = None, teacher_softcap: float | None = None, return_entropy: bool = False,
) -> Any:  # fmt: skip
    """Each token's divergence between a teacher's distribution p and a student's q, in fp32 (or float64).

    It is KL(p, q) at `beta` 0, KL(q, p) at 1, and otherwise `beta KL(p, m) + (1 - beta) KL(q, m)`, where
    `m = beta p + (1 - beta) q`. Each side's logits are those of `linear_log_probs`. hidden is `[..., H]` and weight
    `[V, H]`; the teacher's H may differ, and it gets no gradient. The result is `[...]`, and 0 where the boolean `mask`
    is False. With `return_entropy` it is a pair, whose second is the student's entropy, without a gradient.
    """
    check_linear_divergence(
        hidden, weight, teacher_hidden, teacher_weight, beta, temperature, mask, bias, teacher_bias, logit_scale,
        teacher_logit_scale, softcap, teacher_softcap, return_entropy,
    )  # fmt: skip
    dtype = compute_dtype(hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias)
    student = scale_and_cap(project(hidden, weight, bias, dtype), logit_scale, softcap)
    teacher = project(teacher_hidden, teacher_weight, teacher_bias, dtype).detach()
    teacher = scale_and_cap(teacher, teacher_logit_scale, teacher_softcap)
    log_q, log_p = (finite((logits / temperature).log_softmax(-1)) for logits in (student, teacher))
    if beta == 0:
        divergence = _kl(log_p, log_q)
    elif beta == 1:
        divergence = _kl(log_q, log_p)
    else:
        log_m = torch.stack((log_p + math.log(beta), log_q + math.log1p(-beta))).logsumexp(0)
        divergence = beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)
    results = [divergence, entropy_of(log_q.detach())] if return_entropy else [divergence]
    if mask is not None:
        results = [result.masked_fill(~mask, 0) for result in results]
    return tuple(results) if return_entropy else results[0]


def _kl(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    return (log_probs.exp() * (log_probs - other_log_probs)).sum(-1)


def check_linear_divergence(
    hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor, beta: float, temperature: float,
    mask: Tensor | None, bias: Tensor | None, teacher_bias: Tensor | None, logit_scale: float,
    teacher_logit_scale: float, softcap: float | None, teacher_softcap: float | None, return_entropy: bool,
) -> None:  # fmt: skip
    check_head(hidden, weight, bias, logit_scale, softcap)
    check_head(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap, "teacher_")
    check_shape("teacher_hidden", teacher_hidden, [*hidden.shape[:-1], "H"])
    check_shape("teacher_weight", teacher_weight, [weight.shape[0], "H"])
    if mask is not None:
        check_dtype("mask", mask, (torch.bool,))
        check_shape("mask", mask, hidden.shape[:-1])
    check_same_device(hidden=hidden, teacher_hidden=teacher_hidden, mask=mask)
    check_number("beta", beta, at_least=0)
    if beta > 1:
        raise ValueError(f"beta must be at most 1, not {beta}")
    check_number("temperature", temperature, above=0)
    check_flag("return_entropy", return_entropy)
