"""`npu_rms_norm`, with torch_npu's autograd. The gated norm has no vendor kernel that trains."""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence, is_heads_view, load_torch_npu, needed_copy, npu

load = load_torch_npu


def refuse_rms_norm(chip: Chip, **_: Any) -> str | None:
    return absence("npu_rms_norm")


def avoid_rms_norm(x: Tensor, **_: Any) -> str | None:
    return None if is_heads_view(x) else needed_copy(x=x)


def _gamma(x: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    """In x's dtype or in fp32. An offset is added in fp32, where it rounds no small weight away."""
    if weight is None:
        return x.new_ones(x.shape[-1])
    if offset:
        return weight.float() + offset
    return (weight if weight.dtype == x.dtype else weight.float()).contiguous()


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    if is_heads_view(x):
        return rms_norm(x.transpose(-3, -2), weight, eps, offset).transpose(-3, -2)
    # The kernel takes 2 to 8 axes. A view that is not needed would cost the host an autograd node.
    rows = x.contiguous() if 2 <= x.dim() <= 8 else x.contiguous().view(-1, x.shape[-1])
    out: Tensor = npu().npu_rms_norm(rows, _gamma(x, weight, offset), epsilon=float(eps))[0]
    return out if out.dim() == x.dim() else out.view(x.shape)
