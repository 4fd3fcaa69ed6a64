from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

import hp_eager
from hp_ops._core.backends import OWN_BACKENDS
from hp_ops._core.operator import Operator
from hp_ops._ops.linear_cross_entropy.gradients import summed_loss
from hp_ops._ops.linear_log_probs.formula import head_of
from hp_ops._ops.linear_log_probs.gradients import score_labels
from hp_ops._ops.linear_log_probs.vocabulary import Share, check_backend


@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = ..., logit_scale: float = ...,
    softcap: float | None = ..., ignore_index: int = ..., reduction: str = ..., return_accuracy: Literal[False] = ...,
    backend: str = ...,
) -> Tensor: ...  # fmt: skip
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = ..., logit_scale: float = ...,
    softcap: float | None = ..., ignore_index: int = ..., reduction: str = ..., return_accuracy: Literal[True],
    backend: str = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = ..., logit_scale: float = ...,
    softcap: float | None = ..., ignore_index: int = ..., reduction: str = ..., return_accuracy: bool,
    backend: str = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    return_accuracy: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """The cross entropy of the logits `hidden @ weight.T`, in fp32, holding one chunk of them at a time.

    hidden is `[..., H]`, weight `[V, H]`, bias `[V]` and labels `[...]`; labels are not shifted. In full, the logits
    are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`. "none" returns `[...]`.
    "mean" divides by the number of labels that count, and gives NaN when none does, as torch's own loss does.
    With `return_accuracy` the result is `(loss, accuracy)`: an fp32 scalar without a gradient, the share of the labels
    that count which equal `logits.argmax(-1)`, and 0 when none counts.
    It skips ignored tokens, for one wait for the device, and computes most of its gradients in the forward.
    """
    return _OPERATOR(
        backend, hidden=hidden, weight=weight, labels=labels, bias=bias, logit_scale=logit_scale, softcap=softcap,
        ignore_index=ignore_index, reduction=reduction, return_accuracy=return_accuracy,
    )  # fmt: skip


def head_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, bias: Tensor | None = None, logit_scale: float = 1.0,
    softcap: float | None = None, ignore_index: int = -100, reduction: str = "mean", predict: str = "none",
    group: "dist.ProcessGroup | None" = None, classes: int | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`linear_cross_entropy`, as a mean or a sum, with the likeliest classes and for a head that ranks share.

    Returns `(loss, predictions)`. With `predict="all"` those are `logits.argmax(-1)`. With "counted" they are right
    only where the label is not ignored, and with "none" they are None.

    With a `group`, weight and bias are this rank's rows of a head of `classes` rows, cut as `torch.chunk` cuts them.
    hidden and labels are the same on all ranks, and so are the results. The gradient of hidden is this rank's term of
    a sum over the group, which the caller takes.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
    if predict not in ("none", "counted", "all"):
        raise ValueError(f"predict must be 'none', 'counted' or 'all', not {predict!r}")
    arguments: dict[str, Any] = {
        "hidden": hidden, "weight": weight, "labels": labels, "bias": bias, "logit_scale": logit_scale,
        "softcap": softcap, "ignore_index": ignore_index, "reduction": reduction,
    }  # fmt: skip
    chosen = _OPERATOR.resolve(backend, {**arguments, "return_accuracy": False})
    share = Share.checked(group, classes, weight)
    check_backend(_OPERATOR.name, chosen, share)
    if chosen in OWN_BACKENDS:
        _OPERATOR.record(chosen)
        return _loss_and_predictions(chosen, **arguments, predict=predict, share=share)
    loss: Any = _OPERATOR.run(chosen, {**arguments, "return_accuracy": False})
    return loss, None if predict == "none" else torch.nn.functional.linear(hidden.detach(), weight, bias).argmax(-1)


def _fused(backend: str, *, return_accuracy: bool, **arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    predict = "counted" if return_accuracy else "none"
    loss, predictions = _loss_and_predictions(backend, **arguments, predict=predict, share=None)
    if predictions is None:
        return loss
    counted = arguments["labels"] != arguments["ignore_index"]
    return loss, ((predictions == arguments["labels"]) & counted).sum().float() / counted.sum().clamp_min(1)


def _loss_and_predictions(
    backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, logit_scale: float,
    softcap: float | None, ignore_index: int, reduction: str, predict: str, share: Share | None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    head = head_of(hidden, weight, bias, logit_scale, softcap)
    if reduction == "none":
        results = [False, False, False, predict != "none"]
        log_probs, *_, likeliest = score_labels(head, labels, ignore_index, results, share, backend)
        return 0 - log_probs, likeliest  # Negating would give an ignored token -0.
    counted = (labels != ignore_index).flatten().float()
    loss, predictions = summed_loss(head, labels.flatten(), counted, ignore_index, predict, share, backend)
    if reduction == "mean":
        loss = loss / counted.sum()
    return loss, None if predictions is None else predictions.view(labels.shape)


_OPERATOR = Operator(hp_eager.linear_cross_entropy, _fused)
