"""Traces the optimizer's step. Of the layers with equal parameter shapes, one is updated and counted for them all."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from hp_census import _internals
from hp_census._setup.structure import find_layers
from hp_census._tensors import local_part, tensors_in
from hp_census._trace.memory import Allocation, Category
from hp_census._trace.tensor import allocation_of, handle_of
from hp_census._trace.tracer import Tracer


def count_copies(model: nn.Module) -> dict[Tensor, int]:
    """How many parameters each layer's parameter stands for. That is 0 if one in an earlier layer stands for it."""
    first: dict[Any, list[nn.Parameter]] = {}
    copies: dict[Tensor, int] = {}
    for layer in find_layers(model):
        own = [tensor for tensor in layer.module.parameters() if tensor.grad is not None and tensor not in copies]
        representatives = first.setdefault(tuple((tensor.shape, tensor.dtype, type(tensor)) for tensor in own), own)
        for tensor, representative in zip(own, representatives, strict=True):
            copies[tensor] = 0
            copies[representative] += 1
    return copies


def trace_optimizer(tracer: Tracer, optimizer: torch.optim.Optimizer, copies: dict[Tensor, int]) -> None:
    """Update the parameters that stand for others, and add the state and temporaries that those others would have."""
    allocations, begin = tracer.memory.allocations, len(tracer.memory.allocations)
    for group in optimizer.param_groups:
        group["params"] = [tensor for tensor in group["params"] if copies.get(tensor, 1)]
    optimizer.step()
    # A foreach operator holds a temporary for every parameter at once. One of each size serves as the example.
    temporaries: dict[Any, Allocation] = {}
    for each in allocations[begin:]:
        if each.made_by.operator.startswith(_internals.FOREACH_PREFIX):
            temporaries.setdefault((each.made_by.operator, each.nbytes), each)
    skipped: collections.Counter[int] = collections.Counter()  # How many parameters were not updated, by their bytes.
    for parameter, state in optimizer.state.items():
        others = copies.get(parameter, 1) - 1
        for tensor in tensors_in(state):
            allocation = allocation_of(tensor)
            allocation.category = Category.OPTIMIZER
            allocations += [allocation] * others
            if _is_step_counter(tensor) and tracer.device_type != "cpu":
                allocation.nbytes = 0  # torch keeps it on the host.
        for nbytes in {allocation_of(tensor).nbytes for tensor in tensors_in(state) if not _is_step_counter(tensor)}:
            skipped[nbytes] += others
    for each in temporaries.values():
        allocations += [each] * skipped[each.nbytes]


def _is_step_counter(state: Tensor) -> bool:
    """A counter is a scalar whose value the trace knows. A moment's value is unknown, as it comes from a gradient."""
    return state.dim() == 0 and handle_of(local_part(state)).values is not None
