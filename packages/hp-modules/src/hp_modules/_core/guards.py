"""What a fused forward asks at every call, because adapters, hooks and sharding may come after fusing."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as every_module

from hp_modules._core.dependencies import package_of
from hp_modules._core.forwards import has_accelerate_wrapper, has_known_forward, runs_fused_forward
from hp_modules._core.fusion import is_in_effect
from hp_modules._core.zero3 import is_zero3_hook, is_zero3_linear
from hp_modules._recognition.structure import qualified_name
from hp_ops.simulation import is_dry_run

_PLAIN_TENSORS: tuple[type, ...] = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
_LINEAR_FORWARD = nn.Linear.forward if package_of(nn.Linear.forward) == "torch" else None
_DEVICE_HOOK = "accelerate.hooks.AlignDevicesHook"
# The names under which torch.compile, FSDP and activation checkpointing hold the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def are_plain(*tensors: object) -> bool:
    """Whether each is None or an ordinary tensor. A subclass such as DTensor gives torch's calls its own meaning."""
    return all(tensor is None or type(tensor) in _PLAIN_TENSORS or _is_dry_run_tensor(tensor) for tensor in tensors)


def _is_dry_run_tensor(tensor: object) -> bool:
    """hp-census traces with a tensor subclass that counts as plain. Unlike a DTensor, it holds no inner tensors."""
    return is_dry_run() and isinstance(tensor, Tensor) and not hasattr(tensor, "__tensor_flatten__")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook, its own or a global one. FSDP, ZeRO and pruning use hooks."""
    return any(_hook_tables(module))


def hooks_see_inputs(module: nn.Module) -> bool:
    """Whether this module or one inside it has a forward pre-hook other than FSDP's."""
    tables = (every_module._global_forward_pre_hooks, *(each._forward_pre_hooks for each in module.modules()))
    return not all(belongs_to_fsdp(hook) for table in tables for hook in table.values())


def hooks_of(module: nn.Module) -> list[object]:
    """Every hook that calling the module would run."""
    return [hook for table in _hook_tables(module) for hook in table.values()]


def _hook_tables(module: nn.Module) -> tuple[Mapping[int, object], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )


def can_skip_call(module: nn.Module, kind: type | None) -> bool:
    """Whether a parent may do this module's work itself, because a call would only run the forward of class `kind`."""
    if type(module) is not kind or not has_known_forward(module) or has_accelerate_wrapper(module):
        return False
    if kind is nn.Linear and is_linear_patched():
        return False
    return not has_hooks(module) or _has_idle_hooks(module)


def is_linear_patched() -> bool:
    linear = nn.functional.linear
    return nn.Linear.forward is not _LINEAR_FORWARD or not (linear is torch._C._nn.linear or is_zero3_linear(linear))


def _has_idle_hooks(module: nn.Module) -> bool:
    """ZeRO-3 hooks every module, but has nothing to gather for one without weights, such as an activation."""
    return not module._parameters and not module._modules and all(map(is_zero3_hook, hooks_of(module)))


def is_linear_with_placement_hooks(module: nn.Module) -> bool:
    """Whether this is a Linear whose call adds only FSDP's gathering and casting, or Accelerate's device moves."""
    return (
        own_class(module) is nn.Linear
        and has_known_forward(module)
        and all(belongs_to_fsdp(hook) for hook in hooks_of(module))
        and (not has_accelerate_wrapper(module) or qualified_name(type(module._hf_hook)) == _DEVICE_HOOK)
    )


def can_skip_children(module: nn.Module, children: tuple[tuple[str, type], ...]) -> bool:
    return all(hasattr(module, name) and can_skip_call(getattr(module, name), kind) for name, kind in children)


def wrappers_of(module: nn.Module) -> list[nn.Module]:
    """The module, then each that it wraps, if it is a wrapper of torch.compile, FSDP or activation checkpointing."""
    for name in WRAPPED_CHILDREN:
        inner = module._modules.get(name)
        if inner is not None:
            return [module, *wrappers_of(inner)]
    return [module]


def unwrapped(module: nn.Module) -> nn.Module:
    return wrappers_of(module)[-1]


def accepts_mask_description(block: nn.Module) -> bool:
    """Whether only a fused attention layer will look at this decoder block's mask, which then need not be a tensor."""
    if hooks_see_keywords(block):
        return False
    for name in WRAPPED_CHILDREN:
        inner = block._modules.get(name)
        if inner is not None:
            return accepts_mask_description(inner)
    if not has_known_forward(block) or not type(block).forward.__module__.startswith("transformers.models."):
        return False
    layer = block._modules.get("self_attn")
    if layer is None:
        return "linear_attn" in block._modules
    return runs_fused_forward(layer) and is_in_effect(layer) and not hooks_see_keywords(layer)


def hooks_see_keywords(module: nn.Module) -> bool:
    """Whether a hook sees the module's keyword arguments. FSDP's hook does not count, as it only casts and moves."""
    if module._forward_hooks_with_kwargs or every_module._global_forward_hooks_with_kwargs:
        return True
    return not all(
        belongs_to_fsdp(module._forward_pre_hooks[number]) for number in module._forward_pre_hooks_with_kwargs
    )


def own_class(module: nn.Module) -> Any:
    """The module's class before FSDP gave it a subclass, whose forward Transformers may wrap once more."""
    kind = type(module)
    return kind.__bases__[-1] if belongs_to_fsdp(kind) else kind


def block_class(block: nn.Module) -> Any:
    return own_class(unwrapped(block))


def belongs_to_fsdp(hook_or_class: object) -> bool:
    return getattr(hook_or_class, "__module__", "").startswith("torch.distributed.fsdp")
