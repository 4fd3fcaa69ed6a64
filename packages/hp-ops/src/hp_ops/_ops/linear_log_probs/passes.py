"""The forward and the backward of the log-probabilities. The products are the platform's; a back end does the rest."""

from collections.abc import Iterator

from torch import Tensor

from hp_ops._core.simulation import is_dry_run
from hp_ops._ops.linear_log_probs.chunks import Head, hidden_gradient, multiply_out
from hp_ops._ops.linear_log_probs.scores import Scores
from hp_ops._ops.linear_log_probs.softmax import Incoming, Softmax, Sums
from hp_ops._ops.linear_log_probs.vocabulary import Share


def counted_tokens(order: Tensor, count: Tensor) -> Tensor:
    """The tokens that a forward counted. It left `count` on the host, so this does not wait."""
    return order if is_dry_run() else order[: int(count)]


def spread(values: Tensor, tokens: Tensor, out: Tensor) -> None:
    """Write a value at the place of each of `tokens`, and 0 elsewhere."""
    out.zero_().scatter_(0, tokens, values)


def forward(
    softmax: Softmax, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, scale: float, softcap: float | None, ignore_index: int, results: list[bool], keep: str,
    group: str, classes: int,
    log_probs: Tensor, entropy: Tensor | None, log_sum_sq_probs: Tensor | None, mean_logits: Tensor | None,
    predictions: Tensor | None, count: Tensor, table: Tensor, d_hidden: Tensor | None, kept: Tensor | None,
) -> None:  # fmt: skip
    head, (peak, total, *others) = Head(hidden, weight, bias, scale, softcap), table.zero_()
    sums = Sums(peak, total, *(row if wanted else None for row, wanted in zip(others, results, strict=False)))
    share = Share.named(group, classes)
    scores = Scores(softmax, head, labels, order, ignore_index, share, sums, predicts=predictions is not None)
    tokens, sums = scores.tokens, scores.sums
    count.fill_(len(tokens))
    buffer = head.new_logits(head.chunk_size) if kept is None else kept
    for chunk, _, logits in scores.chunks(buffer, d_hidden is not None, gain):
        if d_hidden is not None:
            hidden_gradient(logits, weight, d_hidden[chunk])
    for rows in (d_hidden, kept):
        if rows is not None:
            rows[len(tokens) :].zero_()

    spread(scores.log_probs(), tokens, log_probs)
    if entropy is not None:
        spread(sums.entropy(), tokens, entropy)
    if log_sum_sq_probs is not None and sums.squares is not None:
        spread((sums.squares / sums.total.square()).log_(), tokens, log_sum_sq_probs)
    if mean_logits is not None and sums.plain is not None:
        spread(sums.plain / classes, tokens, mean_logits)
    if predictions is not None:
        scores.write_predictions(predictions)


def backward(
    softmax: Softmax, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    count: Tensor, table: Tensor, kept: Tensor | None, d_log_probs: Tensor, d_entropy: Tensor | None,
    scale: float, softcap: float | None, first_class: int, wanted: list[bool],
    d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    head, tokens = Head(hidden, weight, bias, scale, softcap), counted_tokens(order, count)
    sums = Sums(*table[: 2 if d_entropy is None else 3, : len(tokens)])
    targets = labels.index_select(0, tokens).to(table.dtype)
    d_log_probs = d_log_probs.index_select(0, tokens).mul_(scale)
    d_entropy = None if d_entropy is None else d_entropy.index_select(0, tokens).mul_(scale)

    def d_logits_of(states: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
        for classes, logits in head.class_chunks(states, size, kept):
            columns = targets - (first_class + classes.start)
            softmax(head, logits, sums, Incoming(columns, d_log_probs, d_entropy), add_up=False)
            yield classes, logits

    multiply_out(head, tokens, d_logits_of, d_hidden, d_weight, d_bias)
