"""One matrix product a group, straight into the result. The sizes are read on the host, once a call."""

from itertools import accumulate

import torch
from torch import Tensor

from hp_eager.checks import check_group_sizes
from hp_ops._core.host_matmul import multiplies_slowly
from hp_ops._core.simulation import host_integers
from hp_ops._core.tiling import spans


def group_boundaries(group_sizes: Tensor, rows: int) -> list[int]:
    groups = group_sizes.shape[0]
    sizes = host_integers(group_sizes, assumed=[rows // max(groups, 1)] * groups)
    check_group_sizes(sizes, rows)
    return [0, *accumulate(sizes)]


def _groups(boundaries: list[int]) -> list[tuple[int, slice]]:
    return [(one.start, slice(boundaries[one.start], boundaries[one.stop])) for one in spans(len(boundaries) - 1, 1)]


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> None:
    if multiplies_slowly(left):
        out.copy_(left.float() @ right.float())
    else:
        torch.mm(left, right, out=out)


def grouped_matmul_forward(x: Tensor, weight: Tensor, group_sizes: Tensor, out: Tensor) -> None:
    boundaries = group_boundaries(group_sizes, x.shape[0])
    for group, rows in _groups(boundaries):
        if rows.start < rows.stop:
            _multiply(x[rows], weight[group], out[rows])
    out[boundaries[-1] :].zero_()


def grouped_matmul_weight_backward(x: Tensor, d_out: Tensor, group_sizes: Tensor, d_weight: Tensor) -> None:
    for group, rows in _groups(group_boundaries(group_sizes, x.shape[0])):
        if rows.start < rows.stop:
            _multiply(x[rows].T, d_out[rows], d_weight[group])
        else:
            d_weight[group].zero_()
