"""Traces the forward and backward of one layer in isolation, so that every layer of its kind can be replayed.

The layer runs on copies of its inputs, and its allocations go to a `MemoryTrace` of their own. The step that is being
traced is left as it was.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._setup.structure import Layer
from hp_census._tensors import TensorMeta, local_part, map_leaves, tensors_in
from hp_census._trace.autograd_graph import index_autograd_graph
from hp_census._trace.costs import Cost
from hp_census._trace.layer_kinds import LayerIndexGuard, call_signature, recording_index_guards
from hp_census._trace.memory import NEVER, Allocation, CallSite, Category, LayerMemory, MemoryTrace
from hp_census._trace.tensor import StorageHandle, TraceTensor, allocation_of, handle_of, run_view
from hp_census._trace.tracer import Tracer


class SharedStateError(Exception):
    """A layer shares tensors other than through its arguments and result, so the step must be traced without replay."""


class BoundaryTensor(NamedTuple):
    """Describes an input, output or gradient of a recorded layer, with its allocation in the recording."""

    allocation: Allocation
    meta: TensorMeta
    offset: int
    is_view: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "BoundaryTensor":
        local = local_part(tensor)
        return cls(allocation_of(local), TensorMeta.of(local), int(local.storage_offset()), _internals.is_view(local))

    def allocate(self, tracer: Tracer) -> Tensor:
        """Make a tensor like the described one, on a new storage of the same size."""
        flat = TensorMeta((self.allocation.nbytes // self.meta.dtype.itemsize,), (1,), self.meta.dtype)
        base = tracer.allocate(flat, self.allocation.made_by)
        allocation_of(base).shape = self.allocation.shape
        geometry = (self.meta.shape, self.meta.strides, self.offset)
        # Autograd treats a view differently from its base. It does not see `run_view`, whose result is thus no view.
        return base.as_strided(*geometry) if self.is_view else run_view(torch.as_strided, (base, *geometry), {})


@dataclass
class LayerTrace:
    """The recording of one layer: all that `LayerReplay` needs to stand in for it."""

    memory: LayerMemory
    inputs: list[BoundaryTensor]
    output: BoundaryTensor
    result: Any  # What the layer returns, with a BoundaryTensor in place of its one tensor.
    grad_output: Allocation
    gradients: list[BoundaryTensor | None]  # The inputs' gradients, followed by the trained parameters'.
    saved_constants: dict[Allocation, CallSite]  # Tensors that outlive the step and that the layer saves, as a mask.
    guards: list[LayerIndexGuard]  # The recording is valid for the layers that pass all of these.
    costs: list[Cost] = field(default_factory=list)  # Of both passes, if the tracer counts them.


class _PreviousLayer(torch.autograd.Function):
    """Produces an input that requires a gradient, and receives that gradient. A leaf tensor would be kept alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, make: Callable[[], Tensor], receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.receive(gradient)
        return None, None, None


class _NextLayer(torch.autograd.Function):
    """Consumes the output and supplies its gradient. `output.backward(gradient)` would keep both alive."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, scalar: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.make = make
        return scalar.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.make(), None, None


class LayerRecorder:
    """Records one call of one layer."""

    def __init__(self, tracer: Tracer, layer: Layer, forward: Callable[..., Any]) -> None:
        self._tracer, self._layer, self._forward = tracer, layer, forward
        self._parameters = layer.trained_parameters()
        self._own = {allocation_of(tensor) for tensor in (*layer.module.parameters(), *layer.module.buffers())}
        self._memory = MemoryTrace()
        self._input_gradients: dict[int, Tensor] = {}
        self._grad_output: Allocation | None = None
        self._shares_state = False

    def record(self, args: Any, kwargs: Any, *, may_fill_caches: bool = True) -> LayerTrace | None:
        """Returns None if this kind of layer cannot be replayed, but the rest of the step is unaffected.

        Raises SharedStateError if the layer read or left behind tensors that belong to the rest of the step.
        """
        tracer, step = self._tracer, self._tracer.memory
        # The recording's backward starts from this scalar, which is no part of the step's memory.
        scalar = tracer.allocate(TensorMeta((), (), torch.float32), CallSite("", ""))
        self._own.add(step.allocations.pop())
        tracer.memory, tracer.on_read = self._memory, self._check_read
        costs = [] if tracer.counter is None else tracer.counter.costs
        first_cost = len(costs)
        try:
            trace = self._run(args, kwargs, scalar)
        finally:
            tracer.memory, tracer.on_read = step, None
            self._input_gradients.clear()
            for parameter in self._parameters:
                parameter.grad = None
        if trace is not None:
            trace.costs = costs[first_cost:]
        del costs[first_cost:]
        survivors = [each for each in self._memory.allocations if each.end == NEVER]
        if self._shares_state or not all(each.constant and may_fill_caches for each in survivors):
            raise SharedStateError
        if survivors:
            # The layer filled a cache, as with a causal mask. Every later call finds it filled, so record one of those.
            for each in survivors:
                each.start, each.category = 0, Category.OTHER
            step.allocations.extend(survivors)
            return LayerRecorder(tracer, self._layer, self._forward).record(args, kwargs, may_fill_caches=False)
        return trace

    def _check_read(self, handle: StorageHandle) -> None:
        """Notice if the layer reads an activation or a weight that is neither its argument nor its own."""
        allocation = handle.allocation
        if handle.memory is not self._memory and allocation not in self._own and not allocation.constant:
            self._shares_state |= allocation.category is not Category.OTHER

    def _run(self, args: Any, kwargs: Any, scalar: Tensor) -> LayerTrace | None:
        """Run both passes. Each reference to a tensor is dropped early, or it would lengthen that tensor's life."""
        tracer, memory = self._tracer, self._memory
        anchor = scalar.detach().requires_grad_()
        originals = distinct_tensors((args, kwargs))
        copies = {id(tensor): self._copy(tensor, position, anchor) for position, tensor in enumerate(originals)}
        inputs = [BoundaryTensor.of(copy) for copy in copies.values()]
        call = map_leaves(lambda tensor: copies[id(tensor)], (args, kwargs))
        before = call_signature(call)
        with recording_index_guards(self._layer) as guards:
            result = self._forward(*call[0], **call[1])
        # A layer can leave state for the next one in a list or dict argument, in an attribute of a tensor argument, or
        # in a cache that has the tensor as a weak key.
        if call_signature(call) != before or any(vars(t) or _is_weak_key(t) for t in copies.values()):
            raise SharedStateError
        outputs = list(tensors_in(result))
        if len(outputs) != 1 or type(outputs[0]) is not TraceTensor or not outputs[0].requires_grad:
            copies.clear()
            return None
        output, result = BoundaryTensor.of(outputs[0]), map_leaves(BoundaryTensor.of, result)
        loss = _NextLayer.apply(outputs.pop(), scalar, lambda: self._make_grad_output(output))  # type: ignore[no-untyped-call]
        del call
        copies.clear()

        backward_start = memory.clock
        saved = tracer.saved_allocations(index_autograd_graph(tracer, loss))
        for each in memory.allocations:
            if each.end == NEVER:
                each.category, each.saved_by = Category.SAVED, saved.get(each)
        loss.backward(scalar)
        del loss

        found = [*map(self._input_gradients.get, range(len(inputs))), *(weight.grad for weight in self._parameters)]
        gradients = [None if gradient is None else BoundaryTensor.of(gradient) for gradient in found]
        described = [output, *inputs, *filter(None, gradients)]
        boundary = {self._grad_output, *(tensor.allocation for tensor in described)}
        # A replay allocates each boundary tensor anew, so each needs a storage of its own from this recording.
        separate = len(boundary) == len(described) + 1 and boundary <= set(memory.allocations)
        if self._grad_output is None or not separate or any(tensors_in(result)):
            return None
        inner = [replace(each, end=min(each.end, memory.clock)) for each in memory.allocations if each not in boundary]
        recorded = LayerMemory(self._layer.name, inner, backward_start, memory.clock)
        outer = {each: saved[each] for each in saved if each.category is not Category.SAVED and each not in self._own}
        # A replay cannot keep a saved tensor alive that reached the layer inside some other object.
        self._shares_state |= any(each.category is not Category.OTHER for each in outer)
        return LayerTrace(recorded, inputs, output, result, self._grad_output, gradients, outer, guards)

    def _copy(self, tensor: Tensor, position: int, anchor: Tensor) -> Tensor:
        """A copy of one input. If that requires a gradient, the copy depends on `anchor` and reports its gradient."""
        make = functools.partial(BoundaryTensor.of(tensor)._replace(is_view=False).allocate, self._tracer)
        receive = functools.partial(self._input_gradients.__setitem__, position)
        copy: Tensor = _PreviousLayer.apply(anchor, make, receive) if tensor.requires_grad else make()  # type: ignore[no-untyped-call]
        vars(copy).update(vars(tensor))
        handle_of(copy).values = handle_of(tensor).values
        if self._tracer.counter is not None:
            self._tracer.counter.follow_host(tensor, copy)
        return copy

    def _make_grad_output(self, output: BoundaryTensor) -> Tensor:
        gradient = torch.empty(output.meta.shape, dtype=output.meta.dtype)
        self._grad_output = allocation_of(gradient)
        return gradient


def _is_weak_key(tensor: Tensor) -> bool:
    """A weak dictionary's reference has a callback, which drops the entry. A bare weak reference holds nothing."""
    return any(reference.__callback__ is not None for reference in weakref.getweakrefs(tensor))


def distinct_tensors(value: Any) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(value)}.values())
