"""The loss over one chunk of tokens at a time. The products are the platform's; a back end supplies the rest.

A chunk holds whole rows of logits, so their gradient is known as soon as they are, and is multiplied out at once.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from hp_ops._core.simulation import chip_of, host_integers, is_dry_run
from hp_ops._core.tiling import ceil_div, previous_power_of_2, spans
from hp_ops._ops.linear_cross_entropy.vocabulary import Share
from hp_ops._ops.moe_routing.slots import inverted

# (logits [T, V], targets [T], losses [T], gain, logit_scale, softcap, differentiate) fills `losses`. To differentiate
# is to overwrite the logits with `gain / logit_scale` times the gradient of their row's loss.
Softmax = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, float | None, bool], None]
# (x [R, C], row_factors [R], column_factors [C]) multiplies contiguous x in place by those given, with one rounding.
Scale = Callable[[Tensor, Tensor | None, Tensor | None], None]

# Every chunk rounds a half-precision gradient once more. Sixteen roundings cost about 0.5% in bf16.
_MAX_ROUNDINGS = 16


def _on_host(tensor: Tensor) -> bool:
    return chip_of(tensor).device_type == "cpu"


def _chunk_size(hidden: Tensor, d_weight: Tensor | None) -> int:
    """Enough tokens to hide the trip through the weight that each chunk makes, in logits smaller than the weight."""
    tokens, width = hidden.shape
    size = min(max(previous_power_of_2(width // 2), 256), 1024) // (4 if _on_host(hidden) else 1)
    if d_weight is not None and d_weight.element_size() == 2:
        size = max(size, 64 * ceil_div(tokens, 64 * _MAX_ROUNDINGS))
    return min(size, tokens)


def _class_tiles(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    """Tiles of the weight, which bound its copy in another dtype and any workspace for adding to its gradient."""
    elements = 1 << 17 if _on_host(weight) and weight.dtype != dtype else 1 << 28
    return spans(weight.shape[0], max(elements // weight.shape[1], 256))


def logits_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """An accelerator's matrix unit is fast only in half precision, so there the logits are rounded, as a Linear's."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    return torch.promote_types(dtype, torch.float32) if _on_host(hidden) else dtype


def _multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    if out.dtype != left.dtype:
        (out.add_ if add else out.copy_)(torch.mm(left, right))
    elif add:
        out.addmm_(left, right)
    else:
        torch.mm(left, right, out=out)


def _project(states: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    tiles = [slice(None)] if weight.dtype == logits.dtype else _class_tiles(weight, logits.dtype)
    for classes in tiles:
        weights = weight[classes].to(logits.dtype).T
        if bias is None:
            torch.mm(states, weights, out=logits[:, classes])
        else:
            torch.addmm(bias[classes].to(logits.dtype), states, weights, out=logits[:, classes])


def _hidden_gradient(d_logits: Tensor, weight: Tensor, d_states: Tensor) -> None:
    if weight.dtype == d_logits.dtype:
        _multiply(d_logits, weight, d_states, add=False)
        return
    total = d_logits.new_zeros(d_states.shape)
    for classes in _class_tiles(weight, d_logits.dtype):
        total.addmm_(d_logits[:, classes], weight[classes].to(d_logits.dtype))
    d_states.copy_(total)


def _weight_gradient(d_logits: Tensor, states: Tensor, d_weight: Tensor, *, add: bool) -> None:
    for classes in _class_tiles(d_weight, d_logits.dtype):
        _multiply(d_logits[:, classes].T, states, d_weight[classes], add=add)


def _count_labels(labels: Tensor, ignore_index: int, classes: int) -> int:
    """The number of labels that are not ignored. This is the one wait for the device, so it checks them too."""
    counted = labels != ignore_index
    wrong = ((labels < 0) | (labels >= classes)) & counted
    count, faults = host_integers(torch.stack((counted, wrong)).sum(1), assumed=[labels.numel(), 0])
    if faults:
        raise IndexError(f"labels holds {int(labels[wrong][0])}, which is neither ignore_index nor in [0, {classes})")
    return count


def _chunks(hidden: Tensor, order: Tensor, size: int, count: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """The first `count` tokens in `order`: each chunk's places among them, and its hidden states."""
    for chunk in spans(count, size):
        yield chunk, hidden.index_select(0, order[chunk]).to(dtype)


def forward(
    softmax: Softmax, scale: Scale, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, feature_gains: Tensor | None, ignore_index: int, logit_scale: float, softcap: float | None,
    reduce: bool, predict: str, wanted: list[bool], group: str, classes: int,
    loss: Tensor, count: Tensor, predictions: Tensor | None,
    d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None, d_logits: Tensor | None,
) -> None:  # fmt: skip
    share = Share.named(group, classes) if group else None
    softmax = softmax if share is None else partial(share.softmax, softmax, scale)
    counted = _count_labels(labels, ignore_index, classes)
    count.fill_(counted)
    targets, losses = labels.index_select(0, order), loss.new_zeros(labels.shape)
    size, dtype = _chunk_size(hidden, d_weight), logits_dtype(hidden, weight)
    if predictions is not None:
        largest, likeliest = hidden.new_zeros(labels.shape, dtype=dtype), torch.zeros_like(predictions)
    if d_logits is None:
        scratch = hidden.new_empty((size, weight.shape[0]), dtype=dtype)
    if d_bias is not None:
        d_bias.zero_()
    for chunk, states in _chunks(hidden, order, size, counted, dtype):
        logits = scratch[: len(states)] if d_logits is None else d_logits[chunk]
        _project(states, weight, bias, logits)
        if predictions is not None:
            torch.max(logits, 1, out=(largest[chunk], likeliest[chunk]))
        softmax(logits, targets[chunk], losses[chunk], gain, logit_scale, softcap, any(wanted))
        if d_hidden is not None:
            _hidden_gradient(logits, weight, d_hidden[chunk])
        if d_weight is not None:
            if feature_gains is not None:
                scale(states, None, feature_gains)
            _weight_gradient(logits, states, d_weight, add=chunk.start > 0)
        if d_bias is not None:
            d_bias += logits.sum(0, dtype=d_bias.dtype)

    if predict == "all":
        for chunk, states in _chunks(hidden, order[counted:], size, len(labels) - counted, dtype):
            logits = scratch[: len(states)] if d_logits is None else d_logits[counted:][chunk]
            _project(states, weight, bias, logits)
            torch.max(logits, 1, out=(largest[counted:][chunk], likeliest[counted:][chunk]))
    if predictions is not None:
        if share is not None:
            likeliest = share.likeliest(largest.to(loss.dtype), likeliest)
        # Ascend scatters int64 on its slow AI CPU.
        torch.index_select(likeliest, 0, inverted(order, torch.int32), out=predictions)
    for rows in (d_hidden, d_logits):
        if rows is not None:
            rows[counted:].zero_()
    if d_weight is not None and counted == 0:
        d_weight.zero_()
    if reduce:
        torch.sum(losses, 0, out=loss)
    else:
        loss.zero_().scatter_(0, order, losses)


def backward(
    softmax: Softmax, scale: Scale, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, order: Tensor,
    gain: Tensor | None, feature_gains: Tensor | None, d_losses: Tensor, count: Tensor, d_logits: Tensor | None,
    logit_scale: float, softcap: float | None, wanted: list[bool],
    d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    counted = len(labels) if is_dry_run() else int(count)
    targets, d_losses = labels.index_select(0, order), d_losses.index_select(0, order)[:, None]
    size, dtype = len(labels), logits_dtype(hidden, weight)
    if d_logits is None:
        size = _chunk_size(hidden, d_weight)
        scratch = hidden.new_empty((size, weight.shape[0]), dtype=dtype)
    if d_bias is not None:
        d_bias.zero_()
    if d_hidden is not None:
        d_hidden[counted:].zero_()
    if d_weight is not None and counted == 0:
        d_weight.zero_()
    for chunk, states in _chunks(hidden, order, size, counted, dtype):
        logits = scratch[: len(states)] if d_logits is None else d_logits[chunk]
        if d_logits is None:
            _project(states, weight, bias, logits)
            softmax(logits, targets[chunk], d_losses.new_empty(len(states)), gain, logit_scale, softcap, True)
        if d_hidden is not None:
            _hidden_gradient(logits, weight, d_hidden[chunk])
        if d_weight is not None:
            scale(states, d_losses[chunk, 0], feature_gains)
            _weight_gradient(logits, states, d_weight, add=chunk.start > 0)
        if d_bias is not None:
            for classes in spans(len(d_bias), 1 << 15):
                d_bias[classes] += (logits[:, classes] * d_losses[chunk]).sum(0)
