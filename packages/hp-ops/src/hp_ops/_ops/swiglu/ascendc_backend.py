"""`npu_swiglu`, with torch_npu's autograd.

There is no `silu_mul` here: packing a separate gate and up would move more bytes than the whole operator does.
"""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import absence, load_torch_npu, needed_copy, npu

load = load_torch_npu


def refuse_swiglu(
    chip: Chip, limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool, **_: Any
) -> str | None:
    if limit is not None:
        return "its kernel has no limit to clamp to"
    if activation != "silu" or alpha != 1 or up_offset != 0 or interleaved:
        return "its kernel computes only silu(gate) * up, of two halves"
    return absence("npu_swiglu")


def avoid_swiglu(x: Tensor, **_: Any) -> str | None:
    return needed_copy(x=x)


def swiglu(x: Tensor, dim: int, **_: Any) -> Tensor:
    # Whatever `dim` is, the gate is the first half of each row that starts there.
    dim %= x.dim()
    out: Tensor = npu().npu_swiglu(x.contiguous().view(x.shape[:dim].numel(), -1), dim=-1)
    return out.view(*x.shape[:dim], -1, *x.shape[dim + 1 :])
