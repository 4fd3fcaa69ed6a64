"""Sequence boundaries and token positions from `cu_seqlens`. These read values, so call them inside a custom op."""

import torch
from torch import Tensor

from hp_eager.packing import check_boundaries
from hp_ops._core.simulation import host_integers, is_dry_run


def host_boundaries(cu_seqlens: Tensor, length: int) -> list[int]:
    """Read and validate the boundaries of `length` tokens. A dry run assumes sequences of equal length."""
    count = max(cu_seqlens.shape[0] - 1, 1)
    boundaries = host_integers(cu_seqlens, assumed=[length * index // count for index in range(count + 1)])
    check_boundaries(boundaries, length)
    return boundaries


def safe_boundaries(cu_seqlens: Tensor, length: int) -> Tensor:
    """An int32 copy that rises from 0 to `length` whatever `cu_seqlens` holds, made without waiting for a device."""
    bounds = cu_seqlens.clamp(0, length).int()
    bounds = torch.where((bounds[1:] >= bounds[:-1]).all(), bounds, length)
    bounds[:1].zero_()
    bounds[-1:].fill_(length)
    return bounds


def token_positions(cu_seqlens: Tensor, length: int) -> Tensor:
    """`[length]`, int32: each token's distance from the start of its sequence, without waiting for a device.

    The boundaries are validated only on a CPU. Even if they are wrong, token t's position is at most t, so a kernel
    that steps back by it stays inside the tensor.
    """
    if cu_seqlens.is_cpu and not is_dry_run():
        host_boundaries(cu_seqlens, length)
    # A running sum of the lengths that end at each token. On Ascend, `searchsorted` would run on the slow AI CPU.
    bounds = cu_seqlens.clamp(0, length).int()
    steps = bounds.new_zeros(length + 1).index_add_(0, bounds[1:], bounds[1:] - bounds[:-1])
    starts = steps[:length].cumsum(0, dtype=torch.int32).clamp_(min=0)
    return torch.arange(length, dtype=torch.int32, device=bounds.device).sub_(starts).clamp_(min=0)
