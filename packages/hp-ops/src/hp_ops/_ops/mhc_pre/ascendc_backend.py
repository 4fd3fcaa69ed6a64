"""`npu_mhc_pre`, with torch_npu's autograd. A2 and A3 have `mhc_pre_sinkhorn` instead.

On other chips this back end gets 0 for `sinkhorn_iters`.
"""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.backend_text import VARIABLE, backend_for_auto
from hp_ops._core.chips import Chip
from hp_ops._core.vendor import dense, load_torch_npu, needed_copy, needs_gradient, npu
from hp_ops._ops.mhc_pre import ascendc_sinkhorn
from hp_ops._ops.mhc_pre.ascendc_limits import mhc_refusal, streams_refusal

load = load_torch_npu


def refuse_mhc_pre(
    chip: Chip, x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, sinkhorn_iters: int,
    **_: Any,
) -> str | None:  # fmt: skip
    if chip.generation in ascendc_sinkhorn.GENERATIONS:
        return ascendc_sinkhorn.refusal(chip, x, sinkhorn_iters)
    trains, width = needs_gradient(x, phi, alpha, bias, gamma), x.shape[-1]
    reason = mhc_refusal(chip, "npu_mhc_pre", ("950",), x.shape[-2], trains) or streams_refusal(chip, x, width)
    if reason is None and trains and width % 64:
        reason = f"its backward takes streams whose width is a multiple of 64, not {width}"
    return reason


def avoid_mhc_pre(x: Tensor, sinkhorn_iters: int, **_: Any) -> str | None:
    if sinkhorn_iters and backend_for_auto("sinkhorn") not in ("auto", "ascendc"):
        return f"its kernel includes sinkhorn, for which {VARIABLE} names another back end"
    return needed_copy(x=x)


class _DenseGradients(torch.autograd.Function):
    """The vendor's backward needs a contiguous gradient for each output, even for one that nothing used."""

    @staticmethod
    def forward(ctx: Any, h_in: Tensor, h_post: Tensor, h_res: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return h_in.detach(), h_post.detach(), h_res.detach()

    @staticmethod
    def backward(ctx: Any, d_in: Tensor, d_post: Tensor, d_res: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return dense(d_in), dense(d_post), dense(d_res)


def mhc_pre(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, norm_eps: float, hc_eps: float,
    sinkhorn_iters: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    *tokens, n, width = x.shape
    streams, norm_eps, hc_eps = x.contiguous().view(-1, n, width), float(norm_eps), float(hc_eps)
    if sinkhorn_iters:
        outputs = ascendc_sinkhorn.mhc_pre_sinkhorn(streams, phi, alpha, bias, gamma, norm_eps, hc_eps)
    else:
        outputs = npu().npu_mhc_pre(
            streams,
            *(parameter.float().contiguous() for parameter in (phi, alpha, bias)),
            gamma=None if gamma is None else gamma.float().contiguous(),
            norm_eps=norm_eps,
            hc_eps=hc_eps,
            out_flag=int(needs_gradient(x, phi, alpha, bias, gamma)),  # 1 also writes what the backward reads
        )
    h_in, h_post, h_res = _DenseGradients.apply(*outputs[:3])  # type: ignore[no-untyped-call]
    return h_in.view(*tokens, width), h_post.view(*tokens, n), h_res.view(*tokens, n, n)
