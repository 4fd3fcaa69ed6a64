"""Views that bring a tensor of any strides to the form that kernels take, copying only when no view exists."""

from torch import Tensor

# Kernels keep offsets within a tile in 32 bits, and a tile has at most 128 rows.
MAX_ROW_STRIDE = (1 << 24) - 1


def unit_stride(tensor: Tensor) -> Tensor:
    """The tensor with adjacent elements along its last axis."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    """`[..., W]` as `[rows, W]`, with adjacent columns and any row stride."""
    rows = unit_stride(tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1))
    return rows if rows.stride(0) <= MAX_ROW_STRIDE else rows.contiguous()
