"""`npu_grouped_matmul`. It has no autograd, so it serves our own custom ops. No size is read on the host."""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.simulation import chip_of
from hp_ops._core.vendor import absence, load_torch_npu, npu
from hp_ops._ops.grouped_matmul import op
from hp_ops._ops.grouped_matmul.platform import (
    adopt,
    dense_weight,
    ends_of,
    sum_by_product,
    zero_empty_groups,
    zero_tail_rows,
)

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


def _multiply(left: Tensor, right: Tensor, ends: Tensor, group_type: int) -> Tensor:
    product: Tensor = npu().npu_grouped_matmul(
        [left], [right], group_list=ends.long(), split_item=_ONE_RESULT, group_type=group_type,
        group_list_type=_RUNNING_TOTALS,
    )[0]  # fmt: skip
    return product


def grouped_matmul_forward(x: Tensor, weight: Tensor, groups: Tensor, by_ends: bool, out: Tensor) -> None:
    ends = groups if by_ends else ends_of(groups, x.shape[0])
    adopt(out, lambda: _multiply(x.contiguous(), dense_weight(weight), ends, _SPLIT_ROWS))
    if not by_ends:
        zero_tail_rows(out, ends)


def grouped_matmul_weight_backward(x: Tensor, d_out: Tensor, ends: Tensor, d_weight: Tensor) -> None:
    # With this group type the left operand must be a transposed view.
    adopt(d_weight, lambda: _multiply(x.contiguous().T, d_out.contiguous(), ends, _SPLIT_REDUCED_AXIS))
    # In CANN's source, the kernels for these chips zero an empty group's result themselves.
    if chip_of(x).is_ascend_other_than("A2", "A3", "950"):
        zero_empty_groups(d_weight, ends)


def grouped_matmul_bias_backward(d_out: Tensor, ends: Tensor, d_bias: Tensor) -> None:
    sum_by_product(grouped_matmul_weight_backward, d_out, ends, d_bias)
