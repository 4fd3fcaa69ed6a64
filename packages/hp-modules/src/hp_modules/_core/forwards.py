"""Which forward a module runs: its class's, ours, or another library's."""

import functools
import gc
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from hp_modules._core.hub_kernels import is_hub_forward

# A few wrappers on top of each other put at most this many references between a module and the forward beneath them.
_WRAPPER_DEPTH = 12


def call_stock(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run the forward of the module's class. Fused children stay fused."""
    return type(module).forward(module, *args, **kwargs)


def by_name(names: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    """Name a call's positional arguments. Dynamo in torch 2.7 cannot trace a `zip` of unequal lengths."""
    return {names[index]: args[index] for index in range(min(len(names), len(args)))}


def has_accelerate_wrapper(module: nn.Module) -> bool:
    """Whether Accelerate has wrapped the forward to move weights and inputs between devices."""
    return "_hf_hook" in module.__dict__ and "_old_forward" in module.__dict__


def forward_attribute(module: nn.Module) -> str:
    """The instance attribute in which a fused forward belongs. Accelerate's wrapper calls `_old_forward`."""
    return "_old_forward" if has_accelerate_wrapper(module) else "forward"


def is_fused_forward(forward: object) -> bool:
    if is_compiling() and isinstance(forward, functools.partial):  # Dynamo sees none of a partial's own attributes.
        forward = forward.func
    # `functools.wraps` copies our mark to a wrapper, but also gives the wrapper `__wrapped__`.
    return getattr(forward, "is_fused", False) and not hasattr(forward, "__wrapped__")


def runs_fused_forward(module: nn.Module) -> bool:
    """Whether the module runs our forward, with no wrapper around it but Accelerate's."""
    return is_fused_forward(module.__dict__.get(forward_attribute(module)))


def runs_class_forward(module: nn.Module) -> bool:
    """Whether the module runs its class's forward, or a hub kernel for it, with no wrapper but Accelerate's."""
    own = module.__dict__.get(forward_attribute(module))
    if own is None:
        return True
    # A library that removes its wrapper often leaves the class's forward bound to the instance.
    is_bound = getattr(own, "__self__", None) is module
    return is_bound and (own.__func__ is type(module).forward or is_hub_forward(module, own))


def has_known_forward(module: nn.Module) -> bool:
    return runs_fused_forward(module) or runs_class_forward(module)


def holds_fused_forward(module: nn.Module) -> bool:
    """Whether our forward is anywhere beneath the module's wrappers. If it is not, nothing can call it any more."""
    holders: list[object] = [value for value in vars(module).values() if callable(value)]
    for _ in range(_WRAPPER_DEPTH):
        if any(isinstance(holder, FunctionType) and is_fused_forward(holder) for holder in holders):
            return True
        holders = [held for holder in holders for held in _held_by(holder)]
    return False


def _held_by(holder: object) -> list[object]:
    """What a wrapper may be going to call: its closure, defaults, arguments and attributes."""
    if isinstance(holder, FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, vars(holder)]
    is_wrapper = callable(holder) and not isinstance(holder, (type, nn.Module))
    return gc.get_referents(holder) if is_wrapper or isinstance(holder, (tuple, dict, CellType)) else []
