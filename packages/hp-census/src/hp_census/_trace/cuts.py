"""Records where a traced step passes from one layer to the next, in the forward and in the backward."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hp_census import _internals
from hp_census._setup.structure import find_layers
from hp_census._tensors import tensors_in
from hp_census._trace.memory import Allocation, MemoryTrace
from hp_census._trace.tensor import TraceTensor, allocation_of


@dataclass
class Cut:
    """The start of one layer's call, or of what follows the last call."""

    layer: str | None
    forward: int  # The tick at which the forward gets here.
    first_node: int  # The number of the first autograd node that is made after the cut.
    input: Allocation | None = None  # The hidden states that cross the cut.
    backward: int | None = None  # The tick at which the backward of what follows the cut starts, if it has one.


class Cuts:
    """Cuts the step into segments: what precedes the first layer, each layer's call, and what follows the last.

    The first cut is the start of the step. Code between two layers belongs to the earlier one's segment.
    """

    def __init__(self, memory: MemoryTrace, model: nn.Module) -> None:
        self.all = [Cut(None, 0, 0)]
        self.logit_bytes = 0  # The size of what the output head returns, unless a fused loss stands in for the head.
        self.loss_ticks: list[int] = []  # When the head returns its logits, and when their gradient reaches it.
        self._memory, self._model = memory, model
        if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
            _internals.wrap_call(head, self._call_head)
        for layer in find_layers(model):
            _internals.wrap_call(layer.module, functools.partial(self._call, layer.name))

    def _call(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _internals.running_node() is not None:  # The backward is recomputing the layer.
            return call(*args, **kwargs)
        # An objective's passes without gradients belong to the segment that they interrupt.
        if not torch.is_grad_enabled() and (not self._model.training or any(cut.layer == name for cut in self.all)):
            return call(*args, **kwargs)
        if len(self.all) > 1:
            self.all.pop()  # The layer before this one was not the last.
        self._cut(name, (args, kwargs))
        result = call(*args, **kwargs)
        self._cut(None, result)
        return result

    def _call_head(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        logits = call(*args, **kwargs)
        self.logit_bytes = sum(allocation_of(tensor).nbytes for tensor in tensors_in(logits))
        if isinstance(logits, torch.Tensor) and logits.requires_grad:
            self.loss_ticks.append(self._memory.clock)
            logits.register_hook(lambda _: self.loss_ticks.append(self._memory.clock))
        return logits

    def _cut(self, name: str | None, crossing: Any) -> None:
        hidden = next((allocation_of(each) for each in tensors_in(crossing) if type(each) is TraceTensor), None)
        self.all.append(Cut(name, self._memory.advance(1), _internals.next_node_number(), hidden))

    def watch_backward(self, nodes: set[Any]) -> None:
        """Hook the last node of each segment. Autograd runs nodes in the reverse of the order that made them."""
        firsts, limit = [cut.first_node for cut in self.all], _internals.next_node_number()
        numbered = {_internals.node_number(node): node for node in nodes}
        # The nodes that accumulate parameters' gradients have a number past all others, and belong to no segment.
        last = {bisect.bisect_right(firsts, number) - 1: number for number in sorted(numbered) if number < limit}
        for position, number in last.items():
            numbered[number].register_prehook(functools.partial(self._start_backward, self.all[position]))

    def _start_backward(self, cut: Cut, _: object) -> None:
        cut.backward = self._memory.advance(1)
