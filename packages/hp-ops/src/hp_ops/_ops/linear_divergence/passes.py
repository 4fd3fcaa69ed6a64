"""The forward and the backward of the divergence. The products are the platform's; a back end does the rest.

With the teacher's distribution p and the student's q, the gradient of the student's logits is `q - p` at `beta` 0.
Otherwise it is `c q (log q - log m - KL(q, m))`, where c is `1 - beta`; at `beta` 1, c is 1 and m is p.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from hp_ops._core.simulation import host_integers
from hp_ops._ops.linear_log_probs.chunks import Head, hidden_gradient, multiply_out
from hp_ops._ops.linear_log_probs.passes import counted_tokens, spread
from hp_ops._ops.linear_log_probs.softmax import Softmax, Sums
from hp_ops._ops.linear_log_probs.vocabulary import Share

# The rows of the table that a forward leaves. The student has three `Sums`, and the teacher two.
TABLE_ROWS = 7
# The mixture's probability is held above this, so that its logarithm is finite where both models give none.
SMALLEST = 1e-37


class Side(NamedTuple):
    """One model's chunk of logits `[T, C]`, the `Sums` of its whole rows, and `[T]` for its KL divergence from m."""

    head: Head
    logits: Tensor
    sums: Sums
    kl: Tensor


class Compare(Protocol):
    def __call__(self, student: Side, teacher: Side, beta: float, factors: Tensor | None, *, add_up: bool) -> None:
        """With `add_up`, fill each side's `kl` that `beta` needs from these columns; otherwise they are known.

        With `factors` `[T]`, overwrite the student's logits with their gradient times those, less c and its scale.
        """


def _shares(beta: float) -> tuple[float, float]:
    """The weights of the student's and the teacher's `kl` in the divergence."""
    return (beta, 1 - beta) if beta in (0, 1) else (1 - beta, beta)


def gradient_factor(beta: float, scale: float) -> float:
    """What `Compare` leaves out of the gradient."""
    return scale if beta in (0, 1) else (1 - beta) * scale


def _sides(
    student: Head, logits: Tensor, teacher: Head, teacher_logits: Tensor, table: Tensor, *, entropy: bool = False
) -> tuple[Side, Side]:
    peak, total, weighted, kl, teacher_peak, teacher_total, teacher_kl = table
    return (
        Side(student, logits, Sums(peak, total, weighted if entropy else None), kl),
        Side(teacher, teacher_logits, Sums(teacher_peak, teacher_total), teacher_kl),
    )


def forward(
    softmax: Softmax, compare: Compare, hidden: Tensor, weight: Tensor, bias: Tensor | None, teacher_hidden: Tensor,
    teacher_weight: Tensor, teacher_bias: Tensor | None, mask: Tensor | None, order: Tensor, gain: Tensor | None,
    scale: float, softcap: float | None, teacher_scale: float, teacher_softcap: float | None, beta: float,
    return_entropy: bool, hidden_trains: bool, group: str, classes: int,
    divergence: Tensor, entropy: Tensor | None, count: Tensor, table: Tensor, d_hidden: Tensor | None,
) -> None:  # fmt: skip
    student = Head(hidden, weight, bias, scale, softcap)
    teacher = Head(teacher_hidden, teacher_weight, teacher_bias, teacher_scale, teacher_softcap)
    counted = len(order) if mask is None else host_integers(mask.sum(0, keepdim=True), assumed=[len(order)])[0]
    count.fill_(counted)
    tokens, table, share = order[:counted], table.zero_()[:, :counted], Share.named(group, classes)
    units = None if d_hidden is None else table.new_ones(counted) if gain is None else gain.repeat(counted)
    chunks = (head.token_chunks(tokens, head.new_logits(student.chunk_size)) for head in (student, teacher))
    for (chunk, _, logits), (_, _, teacher_logits) in zip(*chunks, strict=True):
        sides = _sides(student, logits, teacher, teacher_logits, table[:, chunk], entropy=return_entropy)
        for side in sides:
            softmax(side.head, side.logits, side.sums, None, add_up=True)
            if share is not None:
                share.merge(side.sums)
        factors = None if units is None else units[chunk]
        if share is None:
            compare(*sides, beta, factors, add_up=True)
        else:
            compare(*sides, beta, None, add_up=True)
            share.add(sides[0].kl, sides[1].kl)
            if factors is not None:
                compare(*sides, beta, factors, add_up=False)
        if d_hidden is not None:
            hidden_gradient(logits, weight, d_hidden[chunk])
    if d_hidden is not None:
        d_hidden[counted:].zero_()

    peak, total, weighted, kl, _, _, teacher_kl = table
    student_share, teacher_share = _shares(beta)
    spread(student_share * kl + teacher_share * teacher_kl, tokens, divergence)
    if entropy is not None:
        spread(Sums(peak, total, weighted).entropy(), tokens, entropy)


def backward(
    compare: Compare, hidden: Tensor, weight: Tensor, bias: Tensor | None, teacher_hidden: Tensor,
    teacher_weight: Tensor, teacher_bias: Tensor | None, order: Tensor, count: Tensor, table: Tensor, factors: Tensor,
    scale: float, softcap: float | None, teacher_scale: float, teacher_softcap: float | None, beta: float,
    wanted: list[bool], d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    student = Head(hidden, weight, bias, scale, softcap)
    teacher = Head(teacher_hidden, teacher_weight, teacher_bias, teacher_scale, teacher_softcap)
    tokens = counted_tokens(order, count)
    table, factors = table[:, : len(tokens)], factors.index_select(0, tokens)

    def d_logits_of(states: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
        chunks = student.class_chunks(states, size), teacher.class_chunks(teacher.states(tokens), size)
        for (classes, logits), (_, teacher_logits) in zip(*chunks, strict=True):
            compare(*_sides(student, logits, teacher, teacher_logits, table), beta, factors, add_up=False)
            yield classes, logits

    multiply_out(student, tokens, d_logits_of, d_hidden, d_weight, d_bias)
