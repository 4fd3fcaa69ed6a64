"""A launch's arguments as the walk takes them, with plausible contents for the integer tensors that steer it."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hp_ops._core.launch import Launch
from hp_ops._ops.gated_delta_rule.chunks import CHUNK
from tools.compile_check.variants import Variant
from tools.compile_check.walk.program import Memory


def walk_arguments(variant: Variant, launch: Launch) -> list[Memory | float]:
    """The run-time arguments of one of a variant's launches, less those that it was specialised on."""
    given = {**dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)), **launch.constants}
    module = sys.modules[launch.module]
    assumed = module.assumed_contents(given) if hasattr(module, "assumed_contents") else {}
    arguments: list[Memory | float] = []
    for name in variant.signature:
        value = given[name]
        if isinstance(value, Tensor):
            contents = np.asarray(assumed[name]) if name in assumed else _contents(name, value, given)
            arguments.append(Memory(name, _span(value), contents))
        else:
            arguments.append(value)
    return arguments


def _span(tensor: Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _contents(name: str, tensor: Tensor, given: Mapping[str, Any]) -> Any:
    """What the kernels' own `assumed_contents` leave open, by the argument's name. None stands for zeros."""
    if tensor.is_floating_point():
        return None
    match name:
        case "positions" | "slots":
            return np.arange(tensor.numel())
        case "mask":
            return np.ones(1)
        case "boundaries":
            return np.linspace(0, given["length"], tensor.numel())
        case "table" if "tokens" in given:  # The delta rule's: each chunk's first token, and how many it has.
            firsts = np.arange(tensor.numel() // 2) * CHUNK
            counts = np.clip(given["tokens"] - firsts, 0, CHUNK)
            return np.stack([np.where(counts > 0, firsts, 0), counts], 1).ravel()
    return None
