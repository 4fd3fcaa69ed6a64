from functools import partial

import torch
from torch import Tensor

from hp_ops._core.tiling import row_spans
from hp_ops._ops.linear_divergence import passes
from hp_ops._ops.linear_divergence.passes import SMALLEST, Side
from hp_ops._ops.linear_log_probs.softmax import LOWEST, scale_and_cap_
from hp_ops._ops.linear_log_probs.torch_backend import cap_slopes, softmax


def _values(side: Side, span: slice) -> Tensor:
    return scale_and_cap_(side.head, side.logits[span].to(side.kl.dtype, copy=True))


def _normalise_(values: Tensor, side: Side, span: slice) -> Tensor:
    return values.sub_(side.sums.peak[span, None]).sub_(side.sums.total[span, None].log()).clamp_min_(LOWEST)


def _compare(student: Side, teacher: Side, beta: float, factors: Tensor | None, *, add_up: bool) -> None:
    for span in row_spans(student.logits):
        _compare_rows(student, teacher, beta, factors, add_up, span)


def _compare_rows(student: Side, teacher: Side, beta: float, factors: Tensor | None, add_up: bool, span: slice) -> None:
    values = _values(student, span)
    slopes = None if factors is None else cap_slopes(values, student.head.softcap)
    log_q, log_p = _normalise_(values, student, span), _normalise_(_values(teacher, span), teacher, span)
    if beta == 0:
        p = log_p.exp()
        if add_up:
            torch.sum(log_p.sub_(log_q).mul_(p), 1, out=teacher.kl[span])
        gradient = None if factors is None else log_q.exp_().sub_(p)
    else:
        q, log_m = log_q.exp(), log_p
        if beta != 1:
            p = log_p.exp()
            log_m = (q * (1 - beta)).add_(p, alpha=beta).clamp_min_(SMALLEST).log_()
            if add_up:
                torch.sum(log_p.sub_(log_m).mul_(p), 1, out=teacher.kl[span])
        terms = log_q.sub_(log_m).mul_(q)
        if add_up:
            torch.sum(terms, 1, out=student.kl[span])
        gradient = None if factors is None else terms.addcmul_(q, student.kl[span, None], value=-1)
    if gradient is not None and factors is not None:
        gradient.mul_(factors[span, None])
        student.logits[span] = gradient if slopes is None else gradient.mul_(slopes)


linear_divergence_forward = partial(passes.forward, softmax, _compare)
linear_divergence_backward = partial(passes.backward, _compare)
