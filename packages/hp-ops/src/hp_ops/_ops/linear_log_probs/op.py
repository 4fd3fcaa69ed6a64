from typing import Any

import torch.distributed as dist
from torch import Tensor

import hp_eager
from hp_ops._core.operator import Operator
from hp_ops._ops.linear_log_probs.formula import head_of
from hp_ops._ops.linear_log_probs.gradients import score_labels
from hp_ops._ops.linear_log_probs.vocabulary import Share, run_shared


def linear_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, temperature: float = 1.0,
    logit_scale: float = 1.0, softcap: float | None = None, ignore_index: int = -100, return_entropy: bool = False,
    metrics: tuple[str, ...] = (), backend: str = "auto",
) -> Any:  # fmt: skip
    """Each label's log-probability under the logits `hidden @ weight.T`, in fp32, holding one chunk of them at a time.

    hidden is `[..., H]`, weight `[V, H]`, bias `[V]` and labels `[...]`; labels are not shifted. In full, the logits
    are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap) / temperature`.

    With `return_entropy` or `metrics` the result is a tuple: the log-probabilities, the entropy if it was asked for,
    and then each metric. The metrics are "log_sum_sq_probs", "mean_logits", "argmax" and "is_top1", and have no
    gradient. Every result is `[...]`, and is 0 or False where the label is `ignore_index`.
    It skips ignored tokens, for one wait for the device.
    """
    return _OPERATOR(
        backend, hidden=hidden, weight=weight, labels=labels, bias=bias, temperature=temperature,
        logit_scale=logit_scale, softcap=softcap, ignore_index=ignore_index, return_entropy=return_entropy,
        metrics=metrics,
    )  # fmt: skip


def head_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, group: "dist.ProcessGroup | None" = None,
    classes: int | None = None, **options: Any,
) -> Any:  # fmt: skip
    """`linear_log_probs` with these `options`, for a head that ranks share. `head_loss` explains group and classes."""
    return run_shared(_OPERATOR, linear_log_probs, group, classes, hidden, weight, labels, **options)


def _fused(
    backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, temperature: float,
    logit_scale: float, softcap: float | None, ignore_index: int, return_entropy: bool, metrics: tuple[str, ...],
    share: Share | None = None,
) -> Any:  # fmt: skip
    head = head_of(hidden, weight, bias, logit_scale, softcap, temperature)
    predicts = "argmax" in metrics or "is_top1" in metrics
    wanted = [return_entropy, "log_sum_sq_probs" in metrics, "mean_logits" in metrics, predicts]
    log_probs, entropy, squares, means, likeliest = score_labels(head, labels, ignore_index, wanted, share, backend)
    found = {"log_sum_sq_probs": squares, "mean_logits": means, "argmax": likeliest}
    if "is_top1" in metrics:
        found["is_top1"] = (likeliest == labels) & (labels != ignore_index)
    results = [log_probs, entropy] if return_entropy else [log_probs]
    results += [found[name] for name in metrics]
    return results[0] if len(results) == 1 else tuple(results)


_OPERATOR = Operator(hp_eager.linear_log_probs, _fused)
