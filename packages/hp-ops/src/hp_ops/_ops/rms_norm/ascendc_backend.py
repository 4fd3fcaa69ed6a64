"""`npu_rms_norm`, with torch_npu's autograd. The gated norm has no vendor kernel that trains."""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence, is_heads_view, load_torch_npu, needed_copy, npu

load = load_torch_npu


def refuse_rms_norm(chip: Chip, **_: Any) -> str | None:
    return absence("npu_rms_norm")


def _is_grouped(x: Tensor, group_size: int | None) -> bool:
    return group_size is not None and group_size != x.shape[-1]


def avoid_rms_norm(x: Tensor, weight: Tensor | None, group_size: int | None, **_: Any) -> str | None:
    if weight is not None and _is_grouped(x, group_size):
        return "its kernel has one weight for all groups, so scaling would cost a further pass and a saved fp32 copy"
    return None if is_heads_view(x) else needed_copy(x=x)


def _gamma(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    """In x's dtype or in fp32. An offset is added in fp32, where it rounds no small weight away."""
    if weight is None:
        return x.new_ones(x.shape[-1])
    if offset:
        return weight.float() + offset
    return (weight if weight.dtype == x.dtype else weight.float()).contiguous()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, group_size: int | None = None) -> Tensor:
    if group_size is not None and _is_grouped(x, group_size):
        groups = x.reshape(*x.shape[:-1], -1, group_size)
        if weight is None:
            return rms_norm(groups, None, eps, 0.0).reshape(x.shape)
        return (rms_norm(groups.float(), None, eps, 0.0).reshape(x.shape) * _gamma(x, weight, offset)).to(x.dtype)
    if is_heads_view(x):
        return rms_norm(x.transpose(-3, -2), weight, eps, offset).transpose(-3, -2)
    # The kernel takes 2 to 8 axes. A view that is not needed would cost the host an autograd node.
    rows = x.contiguous() if 2 <= x.dim() <= 8 else x.contiguous().view(-1, x.shape[-1])
    out: Tensor = npu().npu_rms_norm(rows, _gamma(x, weight, offset), epsilon=float(eps))[0]
    return out if out.dim() == x.dim() else out.view(x.shape)
