"""The summed loss, over one chunk of tokens at a time. The products are the platform's; a back end does the rest.

A chunk holds whole rows of logits, so their gradient is known as soon as they are, and is multiplied out at once.
"""

import torch
from torch import Tensor

from hp_ops._core.tiling import ceil_div, previous_power_of_2
from hp_ops._ops.linear_log_probs.chunks import Head, adds_inside_product, hidden_gradient, weight_gradient
from hp_ops._ops.linear_log_probs.passes import counted_tokens
from hp_ops._ops.linear_log_probs.scores import Scores
from hp_ops._ops.linear_log_probs.softmax import Scale, Softmax, Sums
from hp_ops._ops.linear_log_probs.vocabulary import Share

# Every chunk rounds a half-precision gradient once more. Sixteen roundings cost about 0.5% in bf16.
_MAX_ROUNDINGS = 16


def _chunk_size(head: Head, d_weight: Tensor | None) -> int:
    (tokens, width), size = head.hidden.shape, head.chunk_size
    if d_weight is None:
        return size
    if not adds_inside_product(d_weight):  # Each further chunk then costs a pass over the gradient.
        size = max(size, min(previous_power_of_2(width), 2048))
    if d_weight.element_size() == 2:
        size = max(size, 64 * ceil_div(tokens, 64 * _MAX_ROUNDINGS))
    return size


def forward(
    softmax: Softmax, scale: Scale, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, feature_gains: Tensor | None, ignore_index: int, logit_scale: float, softcap: float | None,
    predict: str, wanted: list[bool], group: str, classes: int,
    loss: Tensor, count: Tensor, table: Tensor, predictions: Tensor | None,
    d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None, d_logits: Tensor | None,
) -> None:  # fmt: skip
    head, share = Head(hidden, weight, bias, logit_scale, softcap), Share.named(group, classes)
    sums = Sums(*table.zero_())
    scores = Scores(softmax, head, labels, order, ignore_index, share, sums, predicts=predictions is not None)
    counted = len(scores.tokens)
    count.fill_(counted)
    buffer = head.new_logits(_chunk_size(head, d_weight)) if d_logits is None else d_logits
    if d_bias is not None:
        d_bias.zero_()
    for chunk, states, logits in scores.chunks(buffer, any(wanted), gain):
        if d_hidden is not None:
            hidden_gradient(logits, weight, d_hidden[chunk])
        if d_weight is not None:
            if feature_gains is not None:
                scale(states, None, feature_gains)
            weight_gradient(logits, states, d_weight, add=chunk.start > 0)
        if d_bias is not None:
            d_bias += logits.sum(0, dtype=d_bias.dtype)

    if predict == "all" and counted < len(labels):
        scores.predict_ignored(buffer if d_logits is None else d_logits[counted:])
    if predictions is not None:
        scores.write_predictions(predictions)
    for rows in (d_hidden, d_logits):
        if rows is not None:
            rows[counted:].zero_()
    if d_weight is not None and counted == 0:
        d_weight.zero_()
    torch.sum(scores.log_probs().neg_(), 0, out=loss)


def backward(
    scale: Scale, hidden: Tensor, weight: Tensor, order: Tensor, feature_gains: Tensor | None, d_losses: Tensor,
    count: Tensor, d_logits: Tensor, hidden_trains: bool, d_hidden: Tensor | None, d_weight: Tensor,
) -> None:  # fmt: skip
    tokens = counted_tokens(order, count)
    d_logits, states = d_logits[: len(tokens)], hidden.index_select(0, tokens).to(d_logits.dtype)
    if d_hidden is not None:
        d_hidden[len(tokens) :].zero_()
    if len(tokens) == 0:
        d_weight.zero_()
        return
    if d_hidden is not None:
        hidden_gradient(d_logits, weight, d_hidden[: len(tokens)])
    scale(states, d_losses.index_select(0, tokens), feature_gains)
    weight_gradient(d_logits, states, d_weight)
