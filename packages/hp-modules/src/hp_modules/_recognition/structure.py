"""What a module is made of, read without touching its weights."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def qualified_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def class_forward(module: nn.Module) -> Any:
    """The forward of the module's class. A TorchScript module has none, and gets nn.Module's, which does nothing."""
    return getattr(type(module), "forward", nn.Module.forward)


def shape_of(weight: Tensor) -> torch.Size:
    """The shape during a call. Between calls, DeepSpeed's ZeRO-3 leaves a weight empty and keeps this in `ds_shape`."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


def weight_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """The shapes of the module's own weights, under the names by which its forward reads them."""
    shapes = {name: shape_of(weight) for name, weight in module._parameters.items() if weight is not None}
    # A parametrization, such as LoRA on a parameter, keeps the weight in a child. Pruning renames it.
    for name, held in getattr(module._modules.get("parametrizations"), "_modules", {}).items():
        shapes[name] = held.original.shape if hasattr(held, "original") else getattr(module, name).shape
    pruned = [name for name, value in vars(module).items() if isinstance(value, Tensor) and f"{name}_orig" in shapes]
    return {
        name.removesuffix("_orig") if name.removesuffix("_orig") in pruned else name: shapes[name] for name in shapes
    }


def children_of(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in module._modules.items() if child is not None and name != "parametrizations"}


def inputs_of(module: nn.Module) -> int:
    """How many arguments the forward of the module's class names."""
    parameters = list(inspect.signature(class_forward(module)).parameters.values())[1:]
    return sum(parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters)
