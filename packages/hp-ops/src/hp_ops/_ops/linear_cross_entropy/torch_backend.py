from functools import partial

from torch import Tensor

from hp_ops._core.scaling import multiply_into
from hp_ops._core.tiling import row_spans, rows_per_span, spans
from hp_ops._ops.linear_cross_entropy import chunks


def _softmax(
    logits: Tensor, targets: Tensor, losses: Tensor, gain: Tensor | None, logit_scale: float, softcap: float | None,
    differentiate: bool,
) -> None:  # fmt: skip
    columns = targets.long()[:, None]
    for span in row_spans(logits):
        values = logits[span].to(losses.dtype)
        if softcap is not None:
            shares = values.mul_(logit_scale / softcap).tanh_()
            values = shares * softcap
        elif logit_scale != 1:
            values.mul_(logit_scale)
        # On a CPU, log_softmax adds up a whole vocabulary with far more rounding than `sum` does.
        picked = values.sub_(values.amax(1, keepdim=True)).gather(1, columns[span])
        totals = values.exp_().sum(1, keepdim=True)
        losses[span] = -picked.sub_(totals.log())[:, 0]
        if differentiate:
            values.mul_(totals.reciprocal_()).scatter_(1, columns[span], picked.expm1_())
            if softcap is not None:
                values.addcmul_(values, shares.square_(), value=-1)
            logits[span] = values if gain is None else values.mul_(gain)
        del values


def scale(x: Tensor, row_factors: Tensor | None, column_factors: Tensor | None) -> None:
    for span in spans(len(x), 2 * rows_per_span(x, x.shape[1])):
        rows, factors = x[span], column_factors
        if row_factors is not None:
            factors = row_factors[span, None] if factors is None else row_factors[span, None] * factors
        if factors is not None:
            multiply_into(rows, rows, factors)


linear_cross_entropy_forward = partial(chunks.forward, _softmax, scale)
linear_cross_entropy_backward = partial(chunks.backward, _softmax, scale)
