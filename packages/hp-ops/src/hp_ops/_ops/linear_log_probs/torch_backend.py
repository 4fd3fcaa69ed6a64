from functools import partial

import torch
from torch import Tensor

from hp_ops._core.scaling import multiply_into
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import row_spans, rows_per_span, spans
from hp_ops._ops.linear_log_probs import passes
from hp_ops._ops.linear_log_probs.chunks import Head
from hp_ops._ops.linear_log_probs.softmax import LOWEST, Incoming, Sums, scale_and_cap_


def cap_slopes(values: Tensor, softcap: float | None) -> Tensor | None:
    """The derivative of the cap, from the values that it gave."""
    return None if softcap is None else torch.addcmul(values.new_ones(()), values, values, value=-(softcap**-2))


def softmax(head: Head, logits: Tensor, sums: Sums, incoming: Incoming | None, *, add_up: bool) -> None:
    # On a CPU, `torch.softmax` adds up a whole vocabulary with far more rounding than `sum` does.
    if add_up and all(each is None for each in sums[2:]) and chip_of(logits).device_type != "cpu":
        _by_torch_softmax(head, logits, sums, incoming)
    else:
        _step_by_step(head, logits, sums, incoming, add_up)


def _by_torch_softmax(head: Head, logits: Tensor, sums: Sums, incoming: Incoming | None) -> None:
    """This moves half the bytes. `total` is the inverse of the largest probability, and every label is in the chunk."""
    columns = logits.max(1, keepdim=True).indices
    if incoming is not None:
        columns = torch.cat((columns, incoming.columns.long()[:, None]), 1)
    picked = scale_and_cap_(head, logits.gather(1, columns).to(sums.peak.dtype))
    picked_probs, changes_values = torch.empty_like(picked), head.scale != 1 or head.softcap is not None
    for span in row_spans(logits):
        values = scale_and_cap_(head, logits[span].to(picked.dtype, copy=changes_values and incoming is None))
        probs = values.softmax(1)
        torch.gather(probs, 1, columns[span], out=picked_probs[span])
        if incoming is not None:
            if not incoming.is_plain_loss:
                probs.mul_(-incoming.d_log_probs[span, None])
            slopes = cap_slopes(values, head.softcap)
            logits[span] = probs if slopes is None else probs.mul_(slopes)
            del slopes
        del values, probs
    torch.clamp_min(picked[:, 0], LOWEST, out=sums.peak)
    # A rank's share of a row may be all -inf, and its softmax is then NaN.
    torch.reciprocal(picked_probs[:, 0], out=sums.total).masked_fill_(picked[:, 0] == -torch.inf, 0)
    if incoming is not None:
        d_labels = (1 - picked_probs[:, 1:]) * incoming.d_log_probs[:, None]
        slopes = cap_slopes(picked[:, 1:], head.softcap)
        logits.scatter_(1, columns[:, 1:], (d_labels if slopes is None else d_labels * slopes).to(logits.dtype))


def _step_by_step(head: Head, logits: Tensor, sums: Sums, incoming: Incoming | None, add_up: bool) -> None:
    if incoming is not None:
        nearest = incoming.columns.clamp(0, logits.shape[1] - 1)
        d_labels, columns = torch.where(nearest == incoming.columns, incoming.d_log_probs, 0), nearest.long()
    for span in row_spans(logits):
        own = sums.of(span)
        values = scale_and_cap_(head, logits[span].to(own.peak.dtype, copy=incoming is None))
        slopes = None if incoming is None else cap_slopes(values, head.softcap)
        if add_up and own.plain is not None:
            torch.sum(values, 1, out=own.plain)
        if add_up:
            # The floor keeps a rank's share finite when all of its logits are -inf.
            torch.amax(values, 1, out=own.peak).clamp_min_(LOWEST)
        values.sub_(own.peak[:, None])
        shifted = None if own.weighted is None else values.clamp_min(LOWEST)
        values.exp_()
        weighted = None if shifted is None else shifted.mul_(values)
        if add_up:
            torch.sum(values, 1, out=own.total)
            if weighted is not None:
                torch.sum(weighted, 1, out=own.weighted)
            if own.squares is not None:
                torch.sum(values.square(), 1, out=own.squares)
        if incoming is not None:
            factors = incoming.d_log_probs[span]
            if incoming.d_entropy is None:
                values.mul_(factors.div(own.total).neg_()[:, None])
            else:
                assert own.weighted is not None
                assert weighted is not None
                d_entropy = incoming.d_entropy[span] / own.total
                values.mul_(((d_entropy * own.weighted - factors) / own.total)[:, None])
                values.addcmul_(weighted, d_entropy[:, None], value=-1)
            labels = columns[span, None]
            values.scatter_(1, labels, values.gather(1, labels).add_(d_labels[span, None]))
            logits[span] = values if slopes is None else values.mul_(slopes)
        del values, slopes, shifted, weighted


def scale(x: Tensor, row_factors: Tensor | None, column_factors: Tensor | None) -> None:
    for span in spans(len(x), 2 * rows_per_span(x, x.shape[1])):
        rows, factors = x[span], column_factors
        if row_factors is not None:
            factors = row_factors[span, None] if factors is None else row_factors[span, None] * factors
        if factors is not None:
            multiply_into(rows, rows, factors)


linear_log_probs_forward = partial(passes.forward, softmax)
linear_log_probs_backward = partial(passes.backward, softmax)
