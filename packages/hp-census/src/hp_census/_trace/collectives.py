"""Collectives, which move nothing here."""

from typing import TYPE_CHECKING, Any

import torch

from hp_census._trace.memory import Place
from hp_census._trace.tensor import block_of, lease_of, map_leaves, tensors_in, view

if TYPE_CHECKING:
    from hp_census._trace.tracer import Tracer

_WAITS = ("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")


def is_collective(func: Any) -> bool:
    """Those that allocate no result. The functional collectives that do have shape rules like any operator."""
    return bool(func.namespace == "c10d" or func.name() in _WAITS)


def run_collective(tracer: "Tracer", func: Any, args: Any, kwargs: Any) -> Any:
    if func.name() in _WAITS:
        return args[0] if func.name() == _WAITS[0] else view(torch.ops.aten.alias.default, args, {})
    for tensor in tensors_in(args[0]):
        lease_of(tracer.adopt(tensor)).values = None
    if tracer.device_type == "cpu" and func.name() in _GLOO_COPIES:
        tracer.borrow(block_of(args[_GLOO_COPIES[func.name()]]).nbytes, Place(tracer.module, "gloo"))
    # The process group hands out the handle to wait on, given tensors that it can safely touch.
    result = func(*map_leaves(lambda tensor: torch.empty(0, dtype=tensor.dtype), args), **kwargs)
    return (args[0], result[1]) if isinstance(result, tuple) else result


# Gloo works on a copy of this argument.
_GLOO_COPIES = {"c10d::_allgather_base_": 0, "c10d::_reduce_scatter_base_": 1}
