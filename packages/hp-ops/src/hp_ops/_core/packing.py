"""Sequence boundaries and token positions from `cu_seqlens`. These read values, so call them inside a custom op."""

import torch
from torch import Tensor

from hp_eager.packing import check_boundaries, sequence_numbers
from hp_ops._core.simulation import host_integers


def host_boundaries(cu_seqlens: Tensor, length: int) -> list[int]:
    """Read and validate the boundaries of `length` tokens. A dry run assumes sequences of equal length."""
    count = max(cu_seqlens.shape[0] - 1, 1)
    boundaries = host_integers(cu_seqlens, assumed=[length * index // count for index in range(count + 1)])
    check_boundaries(boundaries, length)
    return boundaries


def token_positions(cu_seqlens: Tensor, length: int) -> Tensor:
    """`[length]`, int32: each token's distance from the start of its sequence, without waiting for a device.

    The boundaries are validated only on a CPU. Even if they are wrong, token t's position is at most t, so a kernel
    that steps back by it stays inside the tensor.
    """
    if cu_seqlens.device.type == "cpu":
        host_boundaries(cu_seqlens, length)
    tokens = torch.arange(length, dtype=torch.int32, device=cu_seqlens.device)
    starts = cu_seqlens.index_select(0, sequence_numbers(cu_seqlens, length)).clamp_(0, length).int()
    return tokens.sub_(starts).clamp_(min=0)
