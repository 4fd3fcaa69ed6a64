"""The back ends: their order, what each needs installed, and what each refuses whatever the operator."""

import functools
import importlib.metadata
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from hp_ops._core.libraries import require_triton, triton_is_interpreting
from hp_ops._core.simulation import is_dry_run

BACKENDS = ("eager", "torch", "triton", "ascendc", "ascendc_bundled", "omni")
# These fill the outputs of our custom ops. The others bring their own autograd.
OWN_BACKENDS = ("torch", "triton", "ascendc_bundled")
_AUTO_ORDER = {"npu": ("ascendc", "omni", "triton", "torch"), "cuda": ("triton", "torch")}
_PLUGIN_GROUP = "hp_ops.backends"


def check_backend_name(backend: str) -> None:
    if backend != "auto" and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}: expected auto, {', '.join(BACKENDS)}")


def auto_order(device_type: str) -> tuple[str, ...]:
    return _AUTO_ORDER.get(device_type, ("torch",))


@functools.cache
def load_plugin(backend: str) -> Any:
    """The module that another package offers as a back end."""
    for entry_point in importlib.metadata.entry_points(group=_PLUGIN_GROUP, name=backend):
        return entry_point.load()
    raise ImportError(f"backend {backend!r} comes with hp-omni-compat: install that package")


def load_triton(device_type: str) -> None:
    if not is_dry_run():
        require_triton(device_type)


def triton_device_refusal(device_type: str) -> str | None:
    if device_type in ("npu", "cuda", "meta") or is_dry_run():
        return None
    if device_type != "cpu":
        return f"Triton kernels do not run on {device_type} tensors"
    if not triton_is_interpreting():
        return (
            "CPU tensors need Triton's interpreter: set TRITON_INTERPRET=1 in the environment before Triton is "
            "imported (importing Transformers may import it)"
        )
    return None


def forward_mode_refusal(arguments: Iterable[object]) -> str | None:
    """A custom op would drop the tangent without a word."""
    if forward_ad._current_level >= 0:
        for argument in arguments:
            # Under torch.vmap the tangent belongs to the whole batch, and a sample cannot be asked for it.
            while isinstance(argument, torch.Tensor) and torch._C._functorch.is_batchedtensor(argument):
                argument = torch._C._functorch.get_unwrapped(argument)
            if isinstance(argument, torch.Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
                return 'it has no forward-mode derivative; backend="eager" has'
    return None


def float64_refusal(arguments: Iterable[object]) -> str | None:
    for argument in arguments:
        if isinstance(argument, torch.Tensor) and argument.dtype == torch.float64:
            return "its kernels compute in fp32 and take no float64"
    return None
