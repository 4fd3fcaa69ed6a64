"""Views that bring a tensor of any strides to the form that kernels take, copying only when no view exists."""

import math

from torch import Tensor

# Kernels keep offsets within a tile in 32 bits, and a tile has at most 128 rows.
MAX_ROW_STRIDE = (1 << 24) - 1


def unit_stride(tensor: Tensor) -> Tensor:
    """Return the tensor with a stride of 1 along its last axis, copying it if need be."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    """Reshape `[..., W]` to `[rows, W]`, with a column stride of 1 and a row stride of at most `MAX_ROW_STRIDE`."""
    shape = tensor.shape
    if len(shape) > 1 and tensor.is_contiguous() and shape[-2] > 1:  # The usual case needs no look at the strides.
        return tensor if len(shape) == 2 else tensor.view(-1, shape[-1])
    rows = unit_stride(tensor.reshape(-1, shape[-1] if shape else 1))
    return rows if rows.stride(0) <= MAX_ROW_STRIDE else rows.contiguous()


def distinct_elements(tensor: Tensor) -> int:
    """The number of elements, with a broadcast axis counted once."""
    return math.prod(size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))
