"""`slots` is `sorted_indices` as `[T, K]`: for each route of each token, its row among the permuted ones."""

import torch
from torch import Tensor

from hp_ops._core.device_kind import device_kind


def inverted(permutation: Tensor, dtype: torch.dtype) -> Tensor:
    places = torch.arange(permutation.numel(), dtype=dtype, device=permutation.device)
    return torch.zeros_like(places).scatter_(0, permutation.flatten().long(), places)


def slots_of(indices: Tensor) -> Tensor:
    """From the experts, `[T, K]` or `[T]`."""
    # Ascend sorts integers on its slow auxiliary CPU. fp32 holds expert numbers up to 2^24 exactly.
    keys = indices.float() if device_kind(indices.device) == "npu" else indices
    order = keys.flatten().argsort(stable=True)
    return inverted(order, torch.int32).view(indices.shape[0], indices.shape[1:].numel())
