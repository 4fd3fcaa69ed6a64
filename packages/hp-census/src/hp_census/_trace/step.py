"""Traces one steady-state training step: the forward, the backward and the optimizer's update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._tensors import TensorMeta, map_leaves, tensors_in
from hp_census._trace.autograd_graph import index_autograd_graph
from hp_census._trace.cuts import Cuts
from hp_census._trace.layer_replay import LayerReplay
from hp_census._trace.memory import NEVER, Allocation, CallSite, Category, MemoryTrace
from hp_census._trace.optimizer import count_copies, trace_optimizer
from hp_census._trace.tensor import allocation_of
from hp_census._trace.tracer import Tracer


@dataclass
class StepTrace:
    """A traced step, with the tick at which each of its phases starts."""

    memory: MemoryTrace
    forward_start: int
    backward_start: int
    optimizer_start: int
    saved: list[Allocation]  # What the autograd graph holds after the forward.
    gradients: dict[str, Allocation]  # By the parameter's name. Under FSDP, those of one unit share an allocation.
    cuts: Cuts

    def finish_of(self, gradient: Allocation) -> int:
        """The first tick at which a gradient could be added to an earlier micro-batch's, and freed."""
        return min(max(gradient.finished or NEVER, gradient.start + 1, self.backward_start + 1), self.optimizer_start)


def convert_model(tracer: Tracer, model: nn.Module) -> None:
    """Replace the model's parameters, buffers and tensor attributes with trace tensors. Tied tensors stay tied."""
    replaced: dict[int, tuple[Tensor, Tensor]] = {}  # It keeps each original alive, so that its id is not reused.
    for name, module in model.named_modules():
        for table in (*_internals.tensor_tables(module), vars(module)):
            for key, tensor in table.items():
                if isinstance(tensor, Tensor):
                    if id(tensor) not in replaced:
                        replaced[id(tensor)] = tensor, _convert(tracer, tensor, CallSite(name, key))
                    table[key] = replaced[id(tensor)][1]


def _convert_inputs(tracer: Tracer, inputs: Any) -> Any:
    converted = {id(tensor): _convert(tracer, tensor, CallSite("", "input")) for tensor in tensors_in(inputs)}
    tracer.converted.clear()  # The caller's plain tensors live on, and must not keep their trace tensors alive.
    return map_leaves(lambda tensor: converted[id(tensor)], inputs)


def _convert(tracer: Tracer, tensor: Tensor, site: CallSite) -> Tensor:
    """A small buffer or input keeps its values, since the model may branch on them. A parameter never does."""
    if isinstance(tensor, nn.Parameter):
        result: Tensor = nn.Parameter(tracer.allocate(TensorMeta.of(tensor), site), tensor.requires_grad)
    else:
        result = tracer.from_real(tensor).requires_grad_(tensor.requires_grad)
    allocation_of(result).made_by, allocation_of(result).constant = site, False
    return result


def trace_step(
    tracer: Tracer,
    model: nn.Module,
    examples: Any,
    compute_loss: Callable[[Any], Tensor],
    optimizers: list[torch.optim.Optimizer],
    replay_layers: bool,
    on_phase: Callable[[str], None],
) -> StepTrace:
    """Trace `compute_loss(examples).backward()`, and then each optimizer's step.

    The tracer must be active, and the model must have been through `convert_model`.
    """
    memory = tracer.memory
    tracer.track_modules(model)
    replay = LayerReplay(tracer, model) if replay_layers else None
    cuts = Cuts(memory, model)
    inputs = _convert_inputs(tracer, examples)
    batch = {allocation_of(tensor) for tensor in tensors_in(inputs)}
    for each in memory.allocations:
        each.category = Category.OTHER
    for parameter in model.parameters():
        allocation_of(parameter).category = Category.PARAMETER
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(tracer.note_gradient)
    weights = {allocation_of(tensor) for tensor in (*model.parameters(), *model.buffers())}
    forward_start = memory.advance(1)

    on_phase("forward")
    with tracer.recording_saved_tensors():
        loss = compute_loss(inputs)
    # An input that outlives our reference to it was saved by the graph. The graph holds those that require a gradient
    # in any case, so we keep them too, and they count as saved only if a hook saw them.
    inputs = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
    backward_start = memory.advance(1)
    hooked = (replay or tracer).saved_allocations(index_autograd_graph(tracer, loss, cuts.watch_backward))
    # After the forward, FSDP leaves the root module's parameters gathered.
    for each in set(map(allocation_of, model.parameters())) - weights:
        each.category = Category.GATHERED
    alive = [each for each in memory.allocations if each.end == NEVER and each.nbytes and each not in weights]

    on_phase("backward")
    loss.backward()
    optimizer_start = memory.advance(1)
    trained = ((name, parameter.grad) for name, parameter in model.named_parameters())
    gradients = {name: allocation_of(gradient) for name, gradient in trained if gradient is not None}
    for each in gradients.values():
        each.category = Category.GRADIENT
    # Some saved tensors pass no hook, such as a checkpoint's keyword arguments and the attributes of a function's ctx.
    # They are recognised by being freed with the graph, which this drops.
    loss = loss.detach()
    saved = [each for each in alive if each.category is not Category.GATHERED and (each in hooked or each.end != NEVER)]
    for each in saved:
        each.saved_by = hooked.get(each)
        if each.category is Category.TEMPORARY:
            each.category = Category.SAVED

    on_phase("optimizer")
    copies = count_copies(model) if optimizers else {}
    for optimizer in optimizers:
        trace_optimizer(tracer, optimizer, copies)
    model.zero_grad()
    del loss
    _make_steady_state(memory, batch)
    tracer.converted.clear()
    saved += [each for layer in memory.replayed for each in layer.alive_at(backward_start)]
    return StepTrace(memory, forward_start, backward_start, optimizer_start, saved, gradients, cuts)


def _make_steady_state(memory: MemoryTrace, batch: set[Allocation]) -> None:
    """Turn the first step into a later one, where the batch, optimizer state and caches are alive throughout."""
    for each in memory.allocations:
        if each.end == NEVER or each in batch:
            each.start, each.end = 0, memory.clock
            if each.category in (Category.TEMPORARY, Category.SAVED):
                each.category = Category.OTHER
