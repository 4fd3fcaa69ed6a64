"""What a back end does to a chunk of logits, and the sums over each row that it leaves."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hp_ops._ops.linear_log_probs.chunks import Head

# This stands for a log-probability of -inf wherever it meets its probability of 0, since their product would be NaN.
LOWEST = -1e30


class Sums(NamedTuple):
    """`[T]` each, over a row of logits z after their scale and cap, where `e = exp(z - peak)`. None is not wanted."""

    peak: Tensor  # max(z)
    total: Tensor  # sum(e)
    weighted: Tensor | None = None  # sum(e * (z - peak))
    squares: Tensor | None = None  # sum(e * e)
    plain: Tensor | None = None  # sum(z)

    def of(self, rows: slice) -> "Sums":
        others = [None if each is None else each[rows] for each in self[2:]]
        return Sums(self.peak[rows], self.total[rows], *others)

    def entropy(self) -> Tensor:
        assert self.weighted is not None
        return self.total.log() - self.weighted / self.total


class Incoming(NamedTuple):
    """`[T]` each: the column of a row's label, which may lie outside the chunk, and the gradients of its results."""

    columns: Tensor  # In the dtype of the sums, because Ascend compares integer vectors lane by lane.
    d_log_probs: Tensor
    d_entropy: Tensor | None = None
    is_plain_loss: bool = False  # All of `d_log_probs` is -1, which the host could not read without a wait.


class Softmax(Protocol):
    def __call__(self, head: Head, logits: Tensor, sums: Sums, incoming: Incoming | None, *, add_up: bool) -> None:
        """With `add_up`, fill `sums` from contiguous logits `[T, C]`; otherwise they are known.

        With `incoming`, overwrite the logits with their gradient, less its factor `head.scale`.
        """


# (x [R, C], row_factors [R], column_factors [C]) multiplies contiguous x in place by those given, with one rounding.
Scale = Callable[[Tensor, Tensor | None, Tensor | None], None]


def new_table(hidden: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Rows with a number for each token. They start at aligned addresses, or Triton would compile for new lengths."""
    return hidden.new_empty((rows, (hidden.shape[0] + 15) // 16 * 16), dtype=dtype)


def scale_and_cap_(head: Head, values: Tensor) -> Tensor:
    if head.softcap is not None:
        return values.mul_(head.scale / head.softcap).tanh_().mul_(head.softcap)
    return values if head.scale == 1 else values.mul_(head.scale)
