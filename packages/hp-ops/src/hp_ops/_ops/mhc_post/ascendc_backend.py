"""`npu_mhc_post`, with torch_npu's autograd. It contracts the first index of h_res, as we do."""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import load_torch_npu, needed_copy, needs_gradient, npu
from hp_ops._ops.mhc_pre.ascendc_limits import mhc_refusal, streams_refusal

load = load_torch_npu


def refuse_mhc_post(
    chip: Chip, x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int
) -> str | None:
    trains = needs_gradient(x, residual, h_post, h_res)
    reason = mhc_refusal(chip, "npu_mhc_post", ("A2", "A3", "950"), num_stream, trains)
    reason = reason or streams_refusal(chip, residual, x.shape[-1])
    if reason is None and x.dtype != residual.dtype:
        reason = f"its kernel needs x in residual's {residual.dtype}, not {x.dtype}"
    return reason


def avoid_mhc_post(x: Tensor, residual: Tensor, **_: Any) -> str | None:
    return needed_copy(x=x, residual=residual)


def mhc_post(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor, num_stream: int) -> Tensor:
    # The vendor's `x` is the residual streams, and its `h_out` the block's output.
    out: Tensor = npu().npu_mhc_post(
        residual.contiguous().view(-1, num_stream, x.shape[-1]),
        h_res.float().contiguous().view(-1, num_stream, num_stream),
        x.contiguous().view(-1, x.shape[-1]),
        h_post.float().contiguous().view(-1, num_stream),
    )
    return out.view(residual.shape)
