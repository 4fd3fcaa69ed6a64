"""A head's products, on one chunk of its logits at a time. The loss and the divergence use these too.

A forward takes chunks of tokens, because a softmax needs whole rows. A backward knows each row's sums, so it takes
chunks of classes. Each row of the weight's gradient is then one product over all tokens, and is rounded once.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hp_ops._core.host_matmul import beats_fp32_on_host
from hp_ops._core.simulation import chip_of
from hp_ops._core.tiling import ceil_div, previous_power_of_2, spans

# Chunks of classes start at multiples of this, which keeps a matrix unit's tiles full.
_ALIGNMENT = 256


def _on_host(tensor: Tensor) -> bool:
    return chip_of(tensor).device_type == "cpu"


def logits_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """Where products are fast only in half precision, the logits are rounded, as a Linear's are."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if _on_host(hidden) and not beats_fp32_on_host(dtype):
        return torch.promote_types(dtype, torch.float32)
    return dtype


def adds_inside_product(target: Tensor) -> bool:
    """On an A2 or A3, `addmm_` writes the product and then adds it, in half precision through three fp32 buffers."""
    return chip_of(target).generation not in ("A2", "A3")


def _multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool) -> None:
    if not add and out.dtype == left.dtype:
        torch.mm(left, right, out=out)
    elif not add:
        out.copy_(torch.mm(left, right))
    elif out.dtype == left.dtype and adds_inside_product(out):
        out.addmm_(left, right)
    else:
        out.add_(torch.mm(left, right))


def _class_tiles(weight: Tensor, dtype: torch.dtype, *, add: bool = False) -> list[slice]:
    """Tiles of the weight, which bound its copy in another dtype and a product that waits to be added."""
    if weight.dtype == dtype and (adds_inside_product(weight) or not add):
        return [slice(None)]
    elements = 1 << 17 if _on_host(weight) else 1 << 27
    return spans(weight.shape[0], max(elements // weight.shape[1], _ALIGNMENT))


def _project(states: Tensor, weight: Tensor, bias: Tensor | None, logits: Tensor) -> None:
    for classes in _class_tiles(weight, logits.dtype):
        weights = weight[classes].to(logits.dtype).T
        if bias is None:
            torch.mm(states, weights, out=logits[:, classes])
        else:
            torch.addmm(bias[classes].to(logits.dtype), states, weights, out=logits[:, classes])


def hidden_gradient(d_logits: Tensor, weight: Tensor, d_states: Tensor, *, add: bool = False) -> None:
    """Write `d_logits @ weight` to d_states, or add it."""
    if weight.dtype == d_logits.dtype:
        _multiply(d_logits, weight, d_states, add=add)
        return
    total = d_states if add else d_logits.new_zeros(d_states.shape)
    for classes in _class_tiles(weight, d_logits.dtype):
        _multiply(d_logits[:, classes], weight[classes].to(d_logits.dtype), total, add=True)
    if not add:
        d_states.copy_(total)


def weight_gradient(d_logits: Tensor, states: Tensor, d_weight: Tensor, *, add: bool = False) -> None:
    """Write `d_logits.T @ states` to d_weight, or add it."""
    for classes in _class_tiles(d_weight, d_logits.dtype, add=add):
        _multiply(d_logits[:, classes].T, states, d_weight[classes], add=add)


class Head(NamedTuple):
    """hidden is `[T, H]`, weight `[V, H]` and bias `[V]`. A temperature is part of `scale` and `softcap`.

    A chunk of logits holds `hidden @ weight.T + bias`, and whatever reads it applies the scale and the cap.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None

    @property
    def dtype(self) -> torch.dtype:
        return logits_dtype(self.hidden, self.weight)

    @property
    def chunk_size(self) -> int:
        """Enough tokens to hide each chunk's trip through the weight, in logits smaller than the weight."""
        size = min(max(previous_power_of_2(self.hidden.shape[1] // 2), 256), 1024)
        is_slow = _on_host(self.hidden) and self.dtype.itemsize > 2
        return size // 4 if is_slow else size

    def new_logits(self, tokens: int) -> Tensor:
        return self.hidden.new_empty((min(tokens, len(self.hidden)), len(self.weight)), dtype=self.dtype)

    def states(self, tokens: Tensor) -> Tensor:
        return self.hidden.index_select(0, tokens).to(self.dtype)

    def token_chunks(self, tokens: Tensor, buffer: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """As many of `tokens` at a time as `buffer` has rows: their places in `tokens`, their states and logits."""
        for chunk in spans(len(tokens), len(buffer)):
            states = self.states(tokens[chunk])
            logits = buffer[: len(states)]
            _project(states, self.weight, self.bias, logits)
            yield chunk, states, logits

    def class_chunks(self, states: Tensor, size: int, kept: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
        """`size` classes at a time, and their logits for all `states`. Logits that were `kept` are only copied."""
        buffer = states.new_empty(len(states) * size)
        for classes in spans(len(self.weight), size):
            weight = self.weight[classes]
            logits = buffer[: len(states) * len(weight)].view(len(states), len(weight))
            if kept is None:
                _project(states, weight, None if self.bias is None else self.bias[classes], logits)
            else:
                logits.copy_(kept[: len(states), classes])
            yield classes, logits

    def classes_per_chunk(self, tokens: int) -> int:
        """For this many tokens, so that a chunk of classes is about as large as a chunk of tokens."""
        chunks = ceil_div(tokens, self.chunk_size)
        return min(_ALIGNMENT * ceil_div(len(self.weight), _ALIGNMENT * chunks), len(self.weight))


def multiply_out(
    head: Head, tokens: Tensor, d_logits_of: Callable[[Tensor, int], Iterator[tuple[slice, Tensor]]],
    d_hidden: Tensor | None, d_weight: Tensor | None, d_bias: Tensor | None,
) -> None:  # fmt: skip
    """Fill the head's gradients from that of its logits, which `d_logits_of(states, size)` gives as `class_chunks`.

    The first rows of d_hidden are those of `tokens`, and the rest are zero.
    """
    if len(tokens) == 0:
        for gradient in (d_hidden, d_weight, d_bias):
            if gradient is not None:
                gradient.zero_()
        return
    states, size = head.states(tokens), head.classes_per_chunk(len(tokens))
    total = None if d_hidden is None else d_hidden[: len(tokens)]
    is_summed_apart = total is not None and total.element_size() == 2 and size < len(head.weight)
    if is_summed_apart:  # A running sum in half precision would lose the small terms.
        total = torch.empty_like(states, dtype=torch.promote_types(states.dtype, torch.float32))
    for classes, d_logits in d_logits_of(states, size):
        if total is not None:
            hidden_gradient(d_logits, head.weight[classes], total, add=classes.start > 0)
        if d_weight is not None:
            weight_gradient(d_logits, states, d_weight[classes])
        if d_bias is not None:
            d_bias[classes] = d_logits.sum(0, dtype=torch.promote_types(d_logits.dtype, d_bias.dtype))
    if d_hidden is not None:
        d_hidden[len(tokens) :].zero_()
        if total is not None and is_summed_apart:
            d_hidden[: len(tokens)] = total
