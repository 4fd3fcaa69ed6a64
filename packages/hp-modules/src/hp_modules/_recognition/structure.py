"""What a module is made of, read without touching its weights."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def qualified_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def weight_shapes(module: nn.Module) -> dict[str, torch.Size]:
    """The shapes of the module's own weights, under the names by which its forward reads them."""
    shapes = {name: weight.shape for name, weight in module._parameters.items() if weight is not None}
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
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return sum(parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters)
