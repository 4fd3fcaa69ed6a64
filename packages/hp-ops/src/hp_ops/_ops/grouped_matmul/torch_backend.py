"""torch's grouped product where a GPU has the kernel. Elsewhere one product a group, with the ends read on the host."""

from itertools import pairwise

import torch
from torch import Tensor

from hp_eager.checks import check_group_sizes
from hp_ops._core.host_matmul import multiplies_slowly
from hp_ops._core.simulation import chip_of, host_integers
from hp_ops._core.tiling import spans
from hp_ops._ops.grouped_matmul.platform import (
    adopt,
    dense_weight,
    ends_of,
    sum_by_product,
    zero_empty_groups,
    zero_tail_rows,
)

_HOPPER, _BLACKWELL = 9, 10  # the major compute capabilities that torch has a grouped kernel for
_MAX_GROUPS = 1023
_ALIGNMENT = 8  # 16 bytes of bf16
_TORCH_HAS_KERNEL = torch.__version__ >= "2.9" and torch.version.hip is None


def _capability(tensor: Tensor) -> int:
    """The simulated GPU is a Hopper."""
    return torch.cuda.get_device_capability(tensor.device)[0] if tensor.is_cuda else _HOPPER


def _suits_kernel(x: Tensor, other: Tensor, groups: Tensor) -> bool:
    """Outside these limits torch either refuses the call, or loops over the groups as we do."""
    return (
        _TORCH_HAS_KERNEL
        and chip_of(x).device_type == "cuda"
        and x.dtype == torch.bfloat16
        and _capability(x) in (_HOPPER, _BLACKWELL)
        and 0 < len(groups) <= _MAX_GROUPS
        and other.numel() > 0
        and all(size % _ALIGNMENT == 0 for size in (x.shape[1], other.shape[-1]))
        and all(tensor.storage_offset() % _ALIGNMENT == 0 for tensor in (x, other))
    )


def _dense_rows(x: Tensor) -> Tensor:
    """Contiguous, and with the row stride that this implies even when there is one row."""
    return x.contiguous().view(-1).view(x.shape)


def group_boundaries(ends: Tensor, rows: int) -> list[int]:
    groups = ends.shape[0]
    boundaries = [0, *host_integers(ends, assumed=[rows // groups * (group + 1) for group in range(groups)])]
    check_group_sizes([end - start for start, end in pairwise(boundaries)], rows)
    return boundaries


def _groups(boundaries: list[int]) -> list[tuple[int, slice]]:
    return [(one.start, slice(boundaries[one.start], boundaries[one.stop])) for one in spans(len(boundaries) - 1, 1)]


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if multiplies_slowly(left):
        out.copy_(torch.mm(left.float(), right.float()))
    else:
        torch.mm(left, right, out=out)


def grouped_matmul_forward(x: Tensor, weight: Tensor, groups: Tensor, by_ends: bool, out: Tensor) -> None:
    if _suits_kernel(x, weight, groups):
        ends = groups if by_ends else ends_of(groups, x.shape[0])
        adopt(out, lambda: torch._grouped_mm(_dense_rows(x), dense_weight(weight), ends))
        if not by_ends:
            zero_tail_rows(out, ends)
        return
    boundaries = group_boundaries(groups if by_ends else groups.int().cumsum(0, dtype=torch.int32), x.shape[0])
    for group, rows in _groups(boundaries):
        if rows.start < rows.stop:
            _multiply(x[rows], weight[group], out[rows])
    out[boundaries[-1] :].zero_()


def grouped_matmul_weight_backward(x: Tensor, d_out: Tensor, ends: Tensor, d_weight: Tensor) -> None:
    if _suits_kernel(x, d_out, ends):
        adopt(d_weight, lambda: torch._grouped_mm(_dense_rows(x).T, _dense_rows(d_out), ends))
        if _capability(x) != _HOPPER:  # Blackwell's kernel leaves garbage in an empty group's result
            zero_empty_groups(d_weight, ends)
        return
    for group, rows in _groups(group_boundaries(ends, x.shape[0])):
        if rows.start < rows.stop:
            _multiply(x[rows].T, d_out[rows], d_weight[group])
        else:
            d_weight[group].zero_()


def grouped_matmul_bias_backward(d_out: Tensor, ends: Tensor, d_bias: Tensor) -> None:
    if _suits_kernel(d_out, d_out, ends):
        sum_by_product(grouped_matmul_weight_backward, d_out, ends, d_bias)
        return
    for group, rows in _groups(group_boundaries(ends, d_out.shape[0])):
        torch.sum(d_out[rows], 0, out=d_bias[group])
