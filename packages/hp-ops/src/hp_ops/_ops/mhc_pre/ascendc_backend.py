"""`npu_mhc_pre`, with torch_npu's autograd."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import load_torch_npu, needed_copy, needs_gradient, npu
from hp_ops._ops.mhc_pre.ascendc_limits import mhc_refusal, streams_refusal

load = load_torch_npu


def refuse_mhc_pre(
    chip: Chip, x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, **_: Any
) -> str | None:
    trains, width = needs_gradient(x, phi, alpha, bias, gamma), x.shape[-1]
    reason = mhc_refusal(chip, "npu_mhc_pre", ("950",), x.shape[-2], trains) or streams_refusal(chip, x, width)
    if reason is None and trains and width % 64:
        reason = f"its backward takes streams whose width is a multiple of 64, not {width}"
    return reason


def avoid_mhc_pre(x: Tensor, **_: Any) -> str | None:
    return needed_copy(x=x)


class _ZerosForUnused(torch.autograd.Function):
    """Gives an output that nothing used a gradient of zeros. The vendor's backward raises an error without one."""

    @staticmethod
    def forward(ctx: Any, h_in: Tensor, h_post: Tensor, h_res: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return h_in.detach(), h_post.detach(), h_res.detach()

    @staticmethod
    def backward(ctx: Any, d_in: Tensor, d_post: Tensor, d_res: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return d_in, d_post, d_res


def mhc_pre(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, norm_eps: float, hc_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    *tokens, n, width = x.shape
    outputs = npu().npu_mhc_pre(
        x.contiguous().view(-1, n, width),
        *(parameter.float().contiguous() for parameter in (phi, alpha, bias)),
        gamma=None if gamma is None else gamma.float().contiguous(),
        norm_eps=float(norm_eps),
        hc_eps=float(hc_eps),
        out_flag=int(needs_gradient(x, phi, alpha, bias, gamma)),  # 1 also writes what the backward reads
    )
    h_in, h_post, h_res = _ZerosForUnused.apply(*outputs[:3])  # type: ignore[no-untyped-call]
    return h_in.view(*tokens, width), h_post.view(*tokens, n), h_res.view(*tokens, n, n)
