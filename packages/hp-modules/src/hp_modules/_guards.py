"""What a fused forward asks at every call, because adapters, hooks and sharding may come after fusing."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as every_module

from hp_modules._fusion import has_accelerate_wrapper, has_known_forward, runs_fused_forward
from hp_modules._stock import qualified_name
from hp_ops._core.simulation import is_dry_run

_PLAIN_TENSORS: tuple[type, ...] = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
_DEVICE_HOOK = "accelerate.hooks.AlignDevicesHook"
# The names under which torch.compile, FSDP and activation checkpointing hold the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def are_plain(*tensors: object) -> bool:
    """Each is None or an ordinary tensor. A DTensor or a quantised weight gives torch's calls its own meaning."""
    return all(tensor is None or type(tensor) in _PLAIN_TENSORS or _is_stand_in(tensor) for tensor in tensors)


def _is_stand_in(tensor: object) -> bool:
    """A dry run has tensors of its own for ordinary ones. A DTensor is known there too, by the tensors it holds."""
    return is_dry_run() and isinstance(tensor, Tensor) and not hasattr(tensor, "__tensor_flatten__")


def has_hooks(module: nn.Module) -> bool:
    """A call of this module would run a hook, its own or a global one. FSDP, ZeRO and pruning work through these."""
    return any(_hook_tables(module))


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
    """Calling the module would do exactly what the forward of the class `kind` does, or our equal of it."""
    return (
        type(module) is kind and has_known_forward(module) and not (has_accelerate_wrapper(module) or has_hooks(module))
    )


def is_linear_in_transit(module: nn.Module) -> bool:
    """A Linear whose call adds nothing but FSDP's gathering and casting, or Accelerate's moves between devices."""
    kind = type(module)
    return (
        (kind.__bases__[-1] if _is_fsdps(kind) else kind) is nn.Linear
        and has_known_forward(module)
        and all(_is_fsdps(hook) for table in _hook_tables(module) for hook in table.values())
        and (not has_accelerate_wrapper(module) or qualified_name(type(module._hf_hook)) == _DEVICE_HOOK)
    )


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of torch.compile, FSDP and activation checkpointing."""
    for name in WRAPPED_CHILDREN:
        inner = module._modules.get(name)
        if inner is not None:
            return unwrapped(inner)
    return module


def takes_any_mask(block: nn.Module) -> bool:
    """Only a fused attention layer will look at the mask that this decoder block is given, so it need be no tensor."""
    if _shows_keywords(block):
        return False
    for name in WRAPPED_CHILDREN:
        inner = block._modules.get(name)
        if inner is not None:
            return takes_any_mask(inner)
    if not has_known_forward(block) or not type(block).forward.__module__.startswith("transformers.models."):
        return False
    layer = block._modules.get("self_attn")
    if layer is None:
        return "linear_attn" in block._modules
    return runs_fused_forward(layer) and not _shows_keywords(layer)


def _shows_keywords(module: nn.Module) -> bool:
    """A hook sees the module's keyword arguments. FSDP's does, but only to cast and move tensors."""
    if module._forward_hooks_with_kwargs or every_module._global_forward_hooks_with_kwargs:
        return True
    return not all(_is_fsdps(module._forward_pre_hooks[number]) for number in module._forward_pre_hooks_with_kwargs)


def _is_fsdps(hook_or_class: object) -> bool:
    return getattr(hook_or_class, "__module__", "").startswith("torch.distributed.fsdp")
