from typing import Literal, overload

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand
from hp_ops._core.operator import Operator
from hp_ops._ops.linear_cross_entropy import fp16
from hp_ops._ops.linear_cross_entropy.gradients import linear_cross_entropy_forward, wanted_gradients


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


def _fused(
    backend: str, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, logit_scale: float,
    softcap: float | None, ignore_index: int, reduction: str, return_accuracy: bool,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    hidden, weight = autocast_operand(hidden).reshape(labels.numel(), hidden.shape[-1]), autocast_operand(weight)
    bias = None if bias is None else autocast_operand(bias)
    # In fp32, because Ascend sorts integers on its slow auxiliary CPU.
    counted, reduce = (labels != ignore_index).flatten().float(), reduction != "none"
    order, wanted = counted.argsort(descending=True, stable=True), wanted_gradients(hidden, weight, bias, reduce)
    gain = fp16.logit_gain(weight) if any(wanted) and torch.float16 in (hidden.dtype, weight.dtype) else None
    feature_gains = fp16.feature_gains(hidden, counted) if gain is not None and wanted[1] else None
    loss, _, hits, *_ = linear_cross_entropy_forward(
        hidden, weight, bias, labels.flatten(), order, gain, feature_gains, ignore_index, logit_scale, softcap,
        reduce, return_accuracy, wanted, backend,
    )  # fmt: skip
    if reduction == "mean":
        loss = loss / counted.sum()
    elif reduction == "none":
        loss = loss.view(labels.shape)
    return loss if hits is None else (loss, hits / counted.sum().clamp_min(1))


_OPERATOR = Operator(hp_eager.linear_cross_entropy, _fused)
