"""Keeping a fused forward when the `kernels` library resets each layer's, as it does at `train()` and `eval()`."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from hp_modules._core.binding import Owner, owned
from hp_ops.backends import constant_when_compiled


def is_kernelizable(module: nn.Module) -> bool:
    """Whether `kernelize` would set or remove this module's forward."""
    return hasattr(type(module), "kernel_layer_name")


def is_hub_forward(module: nn.Module, forward: object) -> bool:
    """Whether `forward` is the hub kernel that `kernelize` gave the module, which computes what the class does."""
    repository = vars(module).get("_kernel_repo")
    return repository is not None and _is_forward_of(
        getattr(forward, "__func__", None), getattr(repository, "layer_name", "")
    )


@constant_when_compiled
def _is_forward_of(function: object, class_name: str) -> bool:
    has_the_name = getattr(function, "__qualname__", "").split(".")[-2:] == [class_name, "forward"]
    return has_the_name and not hasattr(function, "__wrapped__")


def named_modules(module: nn.Module | Owner, /, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    """A fused module's `named_modules`, which puts the fused forward back once `kernelize` has walked past.

    `kernelize` writes to the instance's `__dict__` and has no way for one instance to opt out. It may also start
    from a parent that we never saw. This is the only method of the instance that it calls.
    """
    module = owned(module)
    walk: Iterator[tuple[str, nn.Module]] = type(module).named_modules(module, *args, **kwargs)
    if torch.compiler.is_compiling() or not _is_kernelize(sys._getframe().f_back):
        return walk
    return _keeping_forward(module, walk)


def _is_kernelize(caller: FrameType | None) -> bool:
    while caller is not None and caller.f_code.co_name in ("named_modules", "modules", _keeping_forward.__name__):
        caller = caller.f_back
    return caller is not None and str(caller.f_globals.get("__name__")).partition(".")[0] == "kernels"


def _keeping_forward(module: nn.Module, walk: Iterator[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module]]:
    forward = vars(module).get("forward")
    try:
        yield from walk
    finally:
        if forward is not None:
            vars(module)["forward"] = forward
            vars(module).pop("_kernel_repo", None)
