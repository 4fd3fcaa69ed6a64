"""What the back ends need around a platform's grouped product, which allocates its own result."""

from collections.abc import Callable

import torch
from torch import Tensor


def ends_of(group_sizes: Tensor, rows: int) -> Tensor:
    """Running totals that stay within the rows whatever the sizes hold. Ascend sums int64 on its slow auxiliary CPU."""
    return group_sizes.clamp(0, rows).int().cumsum(0, dtype=torch.int32).clamp(0, rows)


def adopt(out: Tensor, multiply: Callable[[], Tensor]) -> None:
    """Make `out` the result of `multiply`. It gives up its own storage first, so the two never exist together."""
    out.set_()  # type: ignore[call-overload]
    out.set_(multiply())  # type: ignore[call-overload]


def dense_weight(weight: Tensor) -> Tensor:
    """The kernels read each group's matrix by rows or by columns, with no gaps."""
    return weight if weight.mT.is_contiguous() else weight.contiguous()


def zero_tail_rows(out: Tensor, ends: Tensor) -> None:
    """The kernels do not write the rows past the last group. Only the device knows which those are."""
    out.masked_fill_((torch.arange(out.shape[0], device=out.device) >= ends[-1])[:, None], 0)


def zero_empty_groups(d_weight: Tensor, ends: Tensor) -> None:
    d_weight.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)


def sum_by_product(
    weight_backward: Callable[[Tensor, Tensor, Tensor, Tensor], None], rows: Tensor, ends: Tensor, out: Tensor
) -> None:
    """Sum each group's rows as a product with ones, which needs no atomics. A row of 8 ones is aligned."""
    sums = rows.new_empty(len(ends), 8, rows.shape[1])
    weight_backward(rows.new_ones(len(rows), 8), rows, ends, sums)
    out.copy_(sums[:, 0])
