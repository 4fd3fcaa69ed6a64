"""What all of the shim's operators ask of their tensors, under Omni's names for them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hp_eager.checks import check_floating, check_same_device

_NOT_FLOATING = ("mask", "sparse_indices")


def check_tensors(arguments: dict[str, Any]) -> None:
    if arguments.get("block_table") is not None:
        raise ValueError("block_table must be None: the shim has no paged keys")
    # Lengths are read on the host, so they may be on any device.
    tensors = {
        name: value
        for name, value in arguments.items()
        if isinstance(value, Tensor) and not name.startswith("actual_seq_")
    }
    check_same_device(**tensors)
    check_floating(**{name: tensor for name, tensor in tensors.items() if name not in _NOT_FLOATING})
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor.dtype == torch.float64 and first.dtype != torch.float64:
            raise TypeError(f"{name} is float64, so {first_name}, which sets the precision, must be too")


def check_no_tangents(op: object, arguments: dict[str, Any]) -> None:
    if any(isinstance(value, Tensor) and unpack_dual(value).tangent is not None for value in arguments.values()):
        raise RuntimeError(f"{op} has no forward-mode derivative")
