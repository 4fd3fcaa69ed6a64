import torch
from torch import Tensor

from hp_eager._checks import INDEX_DTYPES, check_dtype, check_floating, check_same_device, check_shape
from hp_eager._values import check_group_sizes, is_readable
from hp_eager.precision import autocast_operand, compute_dtype, without_autocast


def grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiply the first `group_sizes[0]` rows of x by `weight[0]`, the next `group_sizes[1]` by `weight[1]`, ...

    x is `[M, K]`, weight `[E, K, N]` and group_sizes `[E]`. Returns `[M, N]` in the promoted dtype; rows past the last
    group are zeros. So that no shape depends on data, every group multiplies all M rows, the others' set to zero.
    """
    check_grouped_matmul(x, weight, group_sizes)
    if is_readable(group_sizes) and x.shape[0] > 0:
        check_group_sizes(group_sizes.tolist(), x.shape[0])
    x, weight = autocast_operand(x), autocast_operand(weight)
    dtype = compute_dtype(x, weight)
    rows, ends = torch.arange(x.shape[0], device=x.device), group_sizes.cumsum(0)
    in_group = ((rows >= (ends - group_sizes)[:, None]) & (rows < ends[:, None]))[..., None]
    with without_autocast(x):
        products = torch.where(in_group, x.to(dtype), 0) @ weight.to(dtype)
    return torch.where(in_group, products, 0).sum(0).to(torch.promote_types(x.dtype, weight.dtype))


def check_grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Tensor) -> None:
    check_floating(x=x, weight=weight)
    check_shape("x", x, ["M", "K"])
    check_shape("weight", weight, ["E", x.shape[1], "N"])
    check_dtype("group_sizes", group_sizes, INDEX_DTYPES)
    check_shape("group_sizes", group_sizes, weight.shape[:1])
    check_same_device(x=x, weight=weight, group_sizes=group_sizes)
