"""A tensor of a small case, before it has memory or values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hp_ops._core.tiling import next_power_of_2

if TYPE_CHECKING:
    from hp_ops._conformance.cases import Draw

Values = Callable[["Draw", Sequence[int]], Tensor]
# Triton specialises a kernel on whether an integer is a multiple of this, and vendors' limits depend on it too.
_ALIGNMENT = 16


def normal(scale: float = 1.0, shift: float = 0.0) -> Values:
    return lambda draw, shape: draw(*shape, scale=scale, shift=shift)


def integers(low: int, high: int) -> Values:
    """Uniform in `[low, high)`."""
    return lambda draw, shape: draw.integers(low, high, *shape)


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    values: Values = field(default=normal(), compare=False, repr=False)

    def resized(self, *shape: int, values: Values | None = None) -> "Operand":
        """The same layout at another size: the order of the axes in memory, their gaps, and which are broadcast.

        Give 1 for an axis that has 1 now. The values are normal unless `values` says otherwise.
        """
        strides, old_extent, extent = [0] * len(shape), 1, 1
        for axis in sorted(range(len(shape)), key=lambda axis: (self.strides[axis], -axis)):
            if self.shape[axis] > 1 and self.strides[axis] > 0:
                gap = self.strides[axis] - old_extent
                strides[axis] = extent + (gap % _ALIGNMENT or _ALIGNMENT) if gap > 0 else extent
                old_extent, extent = self.strides[axis] * self.shape[axis], strides[axis] * shape[axis]
        for axis in range(len(shape)):
            if self.shape[axis] <= 1:  # Any stride would do, so this takes the one that a contiguous tensor has.
                inner = zip(shape[axis + 1 :], strides[axis + 1 :], strict=True)
                strides[axis] = max((size * stride for size, stride in inner if stride), default=1)
        return replace(self, shape=shape, strides=tuple(strides), values=values or normal())

    def filled(self, values: Values) -> "Operand":
        return self.resized(*self.shape, values=values)

    def shortened(self, tokens: int, features: int = 1, values: Values | None = None) -> "Operand":
        """With about `tokens` places on the axes before the last `features` axes, which stay as they are."""
        cut = max(len(self.shape) - features, 0)
        return self.resized(*few_tokens(self.shape[:cut], tokens), *self.shape[cut:], values=values)

    def holding(self, values: Sequence[int]) -> "Operand":
        """A contiguous vector of these integers."""
        return replace(self, shape=(len(values),), strides=(1,), values=lambda draw, _: draw.exactly(values))

    def draw(self, draw: "Draw", device: torch.device) -> Tensor:
        distinct = [size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        tensor = torch.empty_strided(distinct, self.strides, dtype=self.dtype, device=device)
        return tensor.copy_(self.values(draw, distinct).to(self.dtype)).expand(self.shape)


def few(size: int, count: int) -> int:
    """`count` in the place of any size above 1. An axis of 1 may broadcast, and kernels are specialised on it."""
    return size if size <= 1 else count


def few_tokens(sizes: Sequence[int], tokens: int) -> list[int]:
    """The last axis that is longer than 1 gets `tokens`, and the others 2."""
    last = max((axis for axis, size in enumerate(sizes) if size > 1), default=None)
    return [few(size, tokens if axis == last else 2) for axis, size in enumerate(sizes)]


def narrowed(width: int, most: int) -> int:
    """A width that is fixed for a model, cut to about `most` with its alignment kept."""
    return width if width <= most + _ALIGNMENT else most + (width % _ALIGNMENT or _ALIGNMENT)


def rounded(size: int, most: int) -> int:
    """A size that may change with every batch, as the power of two that sets its tile, up to `most`."""
    return min(next_power_of_2(size), most) if size else 0


def boundaries(cu_seqlens: Operand | None, length: int) -> Operand | None:
    """Two packed sequences of unequal lengths, or one if there is only one token."""
    if cu_seqlens is None:
        return None
    return cu_seqlens.holding([0, length // 3 + 1, length] if length > 1 else [0, length])
