"""The precision rule that references and kernels share: compute in fp32, keep float64, and round once."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

__all__ = ["autocast_operand", "compute_dtype", "without_autocast"]


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """The dtype to compute in: float64 if any of the tensors is, and float32 otherwise."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def _autocasting(tensor: Tensor) -> bool:
    # The meta device has no autocast state to ask for.
    return tensor.device.type != "meta" and torch.is_autocast_enabled(tensor.device.type)


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Keep autocast from narrowing the matrix products of a formula on this tensor's device."""
    return torch.autocast(tensor.device.type, enabled=False) if _autocasting(tensor) else nullcontext()


def autocast_operand(tensor: Tensor) -> Tensor:
    """The tensor as `torch.matmul` would take it under the autocast in force."""
    if _autocasting(tensor) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor
