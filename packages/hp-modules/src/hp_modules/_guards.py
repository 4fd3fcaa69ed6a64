"""What a fused forward asks at every call, because adapters, hooks and sharding may come after fusing."""

from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as every_module

from hp_modules._stock import runs_class_forward

_PLAIN_TENSORS = (Tensor, nn.Parameter, FakeTensor, FunctionalTensor)


def are_plain(*tensors: object) -> bool:
    """Each is None or an ordinary tensor. A DTensor or a quantised weight gives torch's calls its own meaning."""
    return all(tensor is None or type(tensor) in _PLAIN_TENSORS for tensor in tensors)


def has_hooks(module: nn.Module) -> bool:
    """A call of this module would run a hook, its own or a global one. FSDP, ZeRO and pruning work through these."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def can_skip_call(module: nn.Module, kind: type) -> bool:
    """Calling the module would do exactly what the forward of the class `kind` does."""
    return type(module) is kind and runs_class_forward(module) and not has_hooks(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Its weight and bias may be used without calling it: nothing adapts, wraps, shards, parametrizes or watches it."""
    return can_skip_call(module, nn.Linear) and are_plain(module.weight, module.bias)
