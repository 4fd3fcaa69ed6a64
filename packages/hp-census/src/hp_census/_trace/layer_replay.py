"""Replays recorded layers, so that the time of a trace does not grow with the model's depth.

A replayed layer's inputs, output and gradients are ordinary trace tensors. The code around the layer, the model's or
FSDP's, therefore runs unchanged and decides how long they live. All that the layer allocates inside itself becomes one
`ReplayedLayer` entry in the memory trace.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._setup.structure import Layer, find_layers
from hp_census._tensors import map_leaves
from hp_census._trace.costs import Cost
from hp_census._trace.layer_kinds import LayerKinds, call_signature
from hp_census._trace.layer_recorder import (
    BoundaryTensor,
    LayerRecorder,
    LayerTrace,
    SharedStateError,
    distinct_tensors,
)
from hp_census._trace.memory import Allocation, CallSite, Category, ReplayedLayer
from hp_census._trace.tensor import TraceTensor, allocation_of
from hp_census._trace.tracer import Tracer


class LayerReplay:
    """Intercepts each layer whose kind occurs more than once. The first call is recorded, and every call replayed."""

    def __init__(self, tracer: Tracer, model: nn.Module) -> None:
        self.tracer = tracer
        self.saved: dict[Allocation, CallSite] = {}  # The boundary tensors and constants that replayed layers save.
        self.probe = torch.empty(0)  # Every replayed layer saves this, to learn whose saved-tensor hooks are active.
        self._replay_nodes: set[int] = set()
        self._traces: dict[Hashable, list[LayerTrace | None]] = collections.defaultdict(list)
        kinds = LayerKinds()
        by_kind: dict[Hashable, list[Layer]] = collections.defaultdict(list)
        for layer in find_layers(model):
            by_kind[kinds.of(layer)].append(layer)
        for kind, layers in enumerate(by_kind.values()):
            for layer in layers if len(layers) > 1 else ():
                _internals.wrap_call(layer.module, functools.partial(self._call, kind, layer))

    def _call(self, kind: int, layer: Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the layer with `_forward` in place of its `forward`, so that its hooks, FSDP's included, still run.

        The layer's own `forward` is restored as soon as ours is entered, because fused modules inspect that attribute.
        """
        attributes = vars(layer.module)
        own = {"forward": attributes["forward"]} if "forward" in attributes else {}

        def restore() -> None:
            attributes.pop("forward", None)
            attributes.update(own)

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._forward(kind, layer, layer.module.forward, *args, **kwargs)

        attributes["forward"] = forward
        try:
            return call(*args, **kwargs)
        finally:
            restore()

    def _forward(self, kind: int, layer: Layer, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inputs = distinct_tensors((args, kwargs))
        recomputing = _internals.running_node() is not None
        if recomputing or not torch.is_grad_enabled() or any(type(tensor) is not TraceTensor for tensor in inputs):
            return forward(*args, **kwargs)
        key = (kind, call_signature((args, kwargs)), len(inputs), torch.is_autocast_enabled("cpu"))
        for trace in self._traces[key]:
            if trace is None or all(guard.holds_for(layer) for guard in trace.guards):
                break
        else:
            trace = LayerRecorder(self.tracer, layer, forward).record(args, kwargs)
            self._traces[key].append(trace)
        if trace is None:
            return forward(*args, **kwargs)
        saved_before = len(self.tracer.saved)
        output = _Replay.apply(self, trace, layer.name, *inputs, *layer.trained_parameters())  # type: ignore[no-untyped-call]
        self._replay_nodes.add(_internals.node_number(output.grad_fn))
        # If the tracer's hook missed the probe, a checkpoint or an offload around the layer changes what it saves.
        if len(self.tracer.saved) == saved_before:
            raise SharedStateError
        return map_leaves(lambda _: output, trace.result, BoundaryTensor)

    def saved_allocations(self, node_names: dict[int, str]) -> dict[Allocation, CallSite]:
        """Like `Tracer.saved_allocations`, but names the operators inside a replayed layer, not the replaying node."""
        return {**self.tracer.saved_allocations(node_names, self._replay_nodes), **self.saved}

    def count(self, costs: Iterable[Cost], layer: ReplayedLayer, offset: int) -> None:
        """Add a recorded pass's costs to the step's. `offset` converts the recording's ticks to the step's."""
        if self.tracer.counter is not None:
            self.tracer.counter.costs += [
                each._replace(site=layer.rename(each.site), tick=each.tick + offset) for each in costs
            ]

    def allocate(self, described: BoundaryTensor, layer: ReplayedLayer, offset: int) -> Tensor:
        """Make an output or a gradient of a replayed layer. `offset` converts the recording's ticks to the step's."""
        tensor = described.allocate(self.tracer)
        allocation, recorded = allocation_of(tensor), described.allocation
        allocation.start, allocation.made_by = offset + recorded.start, layer.rename(recorded.made_by)
        allocation.finished = recorded.finished and offset + recorded.finished
        return tensor


class _Replay(torch.autograd.Function):
    """One autograd node for a whole layer. Each pass advances the clock by as many ticks as the recorded pass took."""

    @staticmethod
    def forward(ctx: Any, replay: LayerReplay, trace: LayerTrace, name: str, *tensors: Tensor) -> Tensor:
        """`tensors` are the layer's inputs, followed by its trained parameters."""
        memory = replay.tracer.memory
        layer = ReplayedLayer(trace.memory, name, memory.advance(trace.memory.backward_start))
        memory.replayed.append(layer)
        replay.count((cost for cost in trace.costs if cost.tick <= trace.memory.backward_start), layer, layer.forward)
        output = replay.allocate(trace.output, layer, layer.forward)
        boundary = [*zip(trace.inputs, tensors, strict=False), (trace.output, output)]
        kept = [(each.allocation, tensor) for each, tensor in boundary if each.allocation.category is Category.SAVED]
        for recorded, tensor in kept:
            if recorded.saved_by is not None:
                replay.saved.setdefault(allocation_of(tensor), layer.rename(recorded.saved_by))
        for constant, site in trace.saved_constants.items():
            replay.saved.setdefault(constant, site)
        ctx.save_for_backward(replay.probe, *(tensor for _, tensor in kept))
        ctx.replay, ctx.trace, ctx.layer = replay, trace, layer
        ctx.frees = [(allocation_of(tensor), recorded.end) for recorded, tensor in kept]
        ctx.wrappers = list(map(_gradient_wrapper, tensors))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        trace, layer, memory = ctx.trace, ctx.layer, ctx.replay.tracer.memory
        layer.backward = memory.advance(trace.memory.length - trace.memory.backward_start)
        offset = layer.backward - trace.memory.backward_start
        ctx.replay.count((cost for cost in trace.costs if cost.tick > trace.memory.backward_start), layer, offset)
        pairs = zip(trace.gradients, ctx.wrappers, strict=True)
        gradients = [None if each is None else wrap(ctx.replay.allocate(each, layer, offset)) for each, wrap in pairs]
        # This node holds its saved tensors and `grad_output` to its end, but the real layer frees them on the way.
        for allocation, end in (*ctx.frees, (allocation_of(grad_output), trace.grad_output.end)):
            memory.backdate_free(allocation, offset + end)
        return None, None, None, *gradients


def _gradient_wrapper(tensor: Any) -> Callable[[Tensor], Any]:
    """A function that makes the tensor's gradient from its local part: a DTensor's gradient is a DTensor like it."""
    if not hasattr(tensor, "device_mesh"):
        return lambda local: local
    sharding = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
    return functools.partial(type(tensor).from_local, **sharding, shape=tensor.shape, stride=tensor.stride())
