from typing import Any

import torch
from torch import Tensor

from hp_eager._checks import check_choice, check_flag, check_number
from hp_eager._head import check_head, check_labels, entropy_of, project, scale_and_cap
from hp_eager.precision import compute_dtype

_METRICS = ("log_sum_sq_probs", "mean_logits", "argmax", "is_top1")


def linear_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, temperature: float = 1.0,
    logit_scale: float = 1.0, softcap: float | None = None, ignore_index: int = -100, return_entropy: bool = False,
    metrics: tuple[str, ...] = (),
) -> Any:  # fmt: skip
    """Each label's log-probability under the logits `hidden @ weight.T`, in fp32 (float64 for float64 inputs).

    hidden is `[..., H]`, weight `[V, H]`, bias `[V]` and labels `[...]`; labels are not shifted. In full, the logits
    are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap) / temperature`.

    With `return_entropy` or `metrics` the result is a tuple: the log-probabilities, the entropy if it was asked for,
    and then each metric. The metrics are "log_sum_sq_probs", "mean_logits", "argmax" and "is_top1", and have no
    gradient. Every result is `[...]`, and is 0 or False where the label is `ignore_index`.
    """
    check_linear_log_probs(
        hidden, weight, labels, bias, temperature, logit_scale, softcap, ignore_index, return_entropy, metrics
    )
    projected = project(hidden, weight, bias, compute_dtype(hidden, weight, bias))
    logits = scale_and_cap(projected, logit_scale, softcap) / temperature
    log_probs, ignored = logits.log_softmax(-1), labels == ignore_index
    results = [log_probs.gather(-1, labels.long().masked_fill(ignored, 0)[..., None])[..., 0]]
    if return_entropy:
        results.append(entropy_of(log_probs))
    for name in metrics:
        if name == "log_sum_sq_probs":
            results.append(torch.logsumexp(2 * log_probs.detach(), -1))
        elif name == "mean_logits":
            results.append(logits.detach().mean(-1))
        elif name == "argmax":
            results.append(projected.argmax(-1))
        else:
            results.append(projected.argmax(-1) == labels)
    results = [result.masked_fill(ignored, 0) for result in results]
    return results[0] if len(results) == 1 else tuple(results)


def check_linear_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, temperature: float, logit_scale: float,
    softcap: float | None, ignore_index: int, return_entropy: bool, metrics: tuple[str, ...],
) -> None:  # fmt: skip
    check_head(hidden, weight, bias, logit_scale, softcap)
    check_labels(hidden, labels, ignore_index)
    check_number("temperature", temperature, above=0)
    check_flag("return_entropy", return_entropy)
    if not isinstance(metrics, tuple):
        raise TypeError(f"metrics must be a tuple of names, not {type(metrics).__name__}")
    for name in metrics:
        check_choice("each of metrics", name, _METRICS)
