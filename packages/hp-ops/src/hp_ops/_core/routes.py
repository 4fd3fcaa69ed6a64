"""Tells plain eager calls, which may skip the dispatcher and reuse earlier choices, from calls that torch must see."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_isTensorSubclassLike,
    _has_torch_function,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn import Parameter

from hp_ops._core.backend_text import auto_setting
from hp_ops._core.backends import REGISTRATIONS
from hp_ops._core.simulation import current_simulation

_CONSTANT_TYPES = frozenset((type(None), bool, int, float, str))
_AUTOCAST_DEVICES = ("cpu", "cuda", "privateuseone")  # The last is how torch knows an NPU.


def is_plain_call(tensors: Sequence[Tensor | None]) -> bool:
    """Whether no compiler, tracer, mode or `torch.func` transform is running, and every tensor is an ordinary one."""
    if is_compiling() or _are_functorch_transforms_active() or _is_tracing() or _has_torch_function(tensors):
        return False
    for tensor in tensors:
        # torch's test is true under any dispatch mode, and for subclasses and meta, sparse and batched tensors.
        if tensor is not None and (_dispatch_isTensorSubclassLike(tensor) or tensor.is_neg()):
            return False
    return True


def call_signature(backend: str, arguments: dict[str, Any]) -> tuple[object, ...] | None:
    """Everything that an operator's check and its choice of a back end may depend on, as a dictionary key.

    Returns None if the choice must be made afresh: while something traces or simulates the call, under forward-mode
    differentiation, for a tensor subclass, and for an argument such as a function, which a key would keep alive.
    """
    if is_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
        return None
    if current_simulation() is not None or forward_ad._current_level >= 0 or type(backend) is not str:
        return None
    deterministic = torch._C._get_deterministic_algorithms() and (torch._C._get_deterministic_algorithms_warn_only(),)
    signature: list[object] = [backend, len(REGISTRATIONS), torch.is_grad_enabled(), deterministic]
    if backend == "auto":
        signature.append(auto_setting())
    for value in arguments.values():
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            signature += value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        elif kind in _CONSTANT_TYPES or (kind is tuple and all(type(each) is str for each in value)):
            signature += kind, value  # The type tells 1 from True and from 1.0.
        else:
            return None
    if torch._C._is_any_autocast_enabled():
        signature += [torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in _AUTOCAST_DEVICES]
    return tuple(signature)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for a plain call, without the Python layer that prepares for `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
