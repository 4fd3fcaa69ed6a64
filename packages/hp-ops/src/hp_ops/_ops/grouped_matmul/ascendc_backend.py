"""`npu_grouped_matmul`. It has no autograd, so it serves our own custom ops. No size is read on the host."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence, load_torch_npu, npu
from hp_ops._ops.grouped_matmul import op

load = load_torch_npu

_MAX_GROUPS = 1024
_MAX_WIDTH = 65535
_SPLIT_ROWS, _SPLIT_REDUCED_AXIS = 0, 2  # group_type
_ONE_RESULT = 2  # split_item
_RUNNING_TOTALS = 0  # group_list_type


def refuse_grouped_matmul(chip: Chip, weight: Tensor, **_: Any) -> str | None:
    if weight.shape[0] > _MAX_GROUPS:
        return f"its kernel takes at most {_MAX_GROUPS} groups, not {weight.shape[0]}"
    if max(weight.shape[1], weight.shape[2]) > _MAX_WIDTH:
        return f"its kernel takes K and N of at most {_MAX_WIDTH}, not {weight.shape[1]} and {weight.shape[2]}"
    return absence("npu_grouped_matmul")


def grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    return op._fused("ascendc" if weight.numel() else "torch", x, weight, group_sizes)


def _ends(group_sizes: Tensor, rows: int) -> Tensor:
    """Whatever the sizes hold, the kernel stays within the rows."""
    return group_sizes.clamp(min=0).cumsum(0, dtype=torch.int64).clamp_(max=rows)


def _multiply(left: Tensor, right: Tensor, ends: Tensor, group_type: int, out: Tensor) -> None:
    """The kernel allocates its result, so `out` gives up its own storage first and takes that one."""
    out.set_()  # type: ignore[call-overload]
    (product,) = npu().npu_grouped_matmul(
        [left], [right], group_list=ends, split_item=_ONE_RESULT, group_type=group_type, group_list_type=_RUNNING_TOTALS
    )
    out.set_(product)


def grouped_matmul_forward(x: Tensor, weight: Tensor, group_sizes: Tensor, out: Tensor) -> None:
    ends = _ends(group_sizes, x.shape[0])
    _multiply(x.contiguous(), weight if weight.mT.is_contiguous() else weight.contiguous(), ends, _SPLIT_ROWS, out)
    # The kernel does not write rows past the last group.
    out.masked_fill_((torch.arange(x.shape[0], device=x.device) >= ends[-1])[:, None], 0)


def grouped_matmul_weight_backward(x: Tensor, d_out: Tensor, group_sizes: Tensor, d_weight: Tensor) -> None:
    # With this group type the left operand must be a transposed view.
    _multiply(x.contiguous().T, d_out.contiguous(), _ends(group_sizes, x.shape[0]), _SPLIT_REDUCED_AXIS, d_weight)
    # Nothing is documented of what an empty group gets.
    d_weight.masked_fill_((group_sizes <= 0)[:, None, None], 0)
