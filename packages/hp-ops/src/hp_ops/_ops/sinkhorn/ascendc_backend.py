"""`npu_mhc_sinkhorn`, with torch_npu's autograd."""

from typing import Any

from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import load_torch_npu, needs_gradient, npu
from hp_ops._ops.mhc_pre.ascendc_limits import mhc_refusal

load = load_torch_npu

_MAX_ITERS = 100


def refuse_sinkhorn(chip: Chip, logits: Tensor, iters: int, **_: Any) -> str | None:
    if iters > _MAX_ITERS:
        return f"its kernel runs at most {_MAX_ITERS} iterations, not {iters}"
    return mhc_refusal(chip, "npu_mhc_sinkhorn", ("950",), logits.shape[-1], needs_gradient(logits))


def sinkhorn(logits: Tensor, iters: int, eps: float) -> Tensor:
    matrices = logits.float().contiguous().view(-1, *logits.shape[-2:])
    # Without out_flag the kernel keeps no steps for its backward.
    out: Tensor = npu().npu_mhc_sinkhorn(
        matrices, eps=float(eps), num_iters=iters, out_flag=int(needs_gradient(logits))
    )[0]
    return out.view(logits.shape).to(logits.dtype)
