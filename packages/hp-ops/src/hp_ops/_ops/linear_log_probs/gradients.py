"""The custom ops of the log-probabilities, and their autograd formula."""

from typing import Any

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype
from hp_ops._core.kernel_op import KernelOp, gradient_like
from hp_ops._ops.linear_log_probs import fp16
from hp_ops._ops.linear_log_probs.chunks import Head, logits_dtype
from hp_ops._ops.linear_log_probs.formula import counted_first, finished, in_token_order, is_short, what_trains
from hp_ops._ops.linear_log_probs.softmax import Sums, new_table
from hp_ops._ops.linear_log_probs.vocabulary import Share, first_class, name_and_classes


@KernelOp
def linear_log_probs_forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor, gain: Tensor | None,
    scale: float, softcap: float | None, ignore_index: int, results: list[bool], keep: str, group: str, classes: int,
    backend: str,
) -> tuple[
    Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor, Tensor | None, Tensor | None
]:  # fmt: skip
    """hidden is `[T, H]`, and `order` lists the tokens with the ignored ones last. `gain` is that of `fp16`.

    Returns the log-probabilities, and what `results` asks for of the entropy, log_sum_sq_probs, mean_logits and argmax.
    The rest is for the backward, and in `order`: how many tokens count, on the host; their `Sums`; and what `keep`
    names, which is "d_hidden" for hidden's unscaled gradient of the summed loss, "logits" or "nothing".

    If `group` names a process group, weight and bias are this rank's share of the `classes`.
    """
    dtype, tokens = compute_dtype(hidden, weight, bias), hidden.shape[0]
    return (
        hidden.new_empty(tokens, dtype=dtype),
        hidden.new_empty(tokens, dtype=dtype) if results[0] else None,
        hidden.new_empty(tokens, dtype=dtype) if results[1] else None,
        hidden.new_empty(tokens, dtype=dtype) if results[2] else None,
        hidden.new_empty(tokens, dtype=torch.int64) if results[3] else None,
        torch.empty((), dtype=torch.int64, device="cpu"),
        new_table(hidden, len(Sums._fields), dtype),
        gradient_like(hidden, keep == "d_hidden"),
        hidden.new_empty((tokens, weight.shape[0]), dtype=logits_dtype(hidden, weight)) if keep == "logits" else None,
    )


@KernelOp
def linear_log_probs_backward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor, count: Tensor, table: Tensor,
    logits: Tensor | None, d_log_probs: Tensor, d_entropy: Tensor | None, scale: float, softcap: float | None,
    first_class: int, wanted: list[bool], backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    """The gradients of hidden, with its rows in `order`, weight and bias. Missing `logits` are computed again."""
    return gradient_like(hidden, wanted[0]), gradient_like(weight, wanted[1]), gradient_like(bias, wanted[2])


def _what_to_keep(head: Head, has_entropy: bool) -> str:
    """Whatever lets a step make the fewest products, without holding the logits of many tokens."""
    hidden_trains, weight_trains, bias_trains = what_trains(head)
    if weight_trains or bias_trains:
        if is_short(head):
            return "logits"
        if has_entropy:  # The backward makes the logits anyway, and only it knows whether the entropy has a gradient.
            return "nothing"
    return "d_hidden" if hidden_trains else "nothing"


def score_labels(
    head: Head, labels: Tensor, ignore_index: int, results: list[bool], share: Share | None, backend: str
) -> list[Any]:
    """The log-probabilities, and each of the forward's four optional `results` or None, shaped as the labels."""
    keep = _what_to_keep(head, results[0])
    gain = fp16.logit_gain(head.weight) if keep == "d_hidden" and fp16.is_used(head) else None
    outputs = linear_log_probs_forward(
        head.hidden, head.weight, head.bias, labels.flatten(), counted_first(labels != ignore_index), gain, head.scale,
        head.softcap, ignore_index, results, keep, *name_and_classes(share, head.weight), backend,
    )  # fmt: skip
    return [None if output is None else output.view(labels.shape) for output in outputs[:5]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.mark_non_differentiable(*(tensor for tensor in output[2:] if tensor is not None))
    ctx.save_for_backward(*inputs[:6], *output[5:])
    ctx.options = *inputs[6:9], first_class(*inputs[11:13])


def _backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, labels, order, gain, count, table, early, logits = ctx.saved_tensors
    scale, softcap, ignore_index, first = ctx.options
    if d_log_probs is None:
        d_log_probs = table.new_zeros(labels.shape)
    is_early = early is not None and d_entropy is None
    wanted = [ctx.needs_input_grad[0] and not is_early, *ctx.needs_input_grad[1:3]]
    d_hidden = d_weight = d_bias = None
    if any(wanted):
        d_hidden, d_weight, d_bias = linear_log_probs_backward(
            hidden, weight, bias, labels, order, count, table, logits, d_log_probs, d_entropy, scale, softcap,
            first, wanted, ctx.backend,
        )  # fmt: skip
    if is_early:
        d_losses = torch.where(labels != ignore_index, d_log_probs * -scale, 0)
        d_hidden = finished(early, order, d_losses, gain, ctx.backend)
    elif d_hidden is not None:
        d_hidden = in_token_order(d_hidden, order)
    return d_hidden, d_weight, d_bias


linear_log_probs_forward.differentiate(_save, _backward)
