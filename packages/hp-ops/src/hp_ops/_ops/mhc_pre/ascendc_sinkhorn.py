"""`cann_ops_transformer.mhc_pre_sinkhorn`, with that library's autograd. It always ends with Sinkhorn's iterations."""

import torch
from torch import Tensor

from hp_ops._core.chips import Chip
from hp_ops._core.vendor import a2_kernel_refusal, dense, needs_gradient, ops_transformer, ops_transformer_absence
from hp_ops._ops.mhc_pre.ascendc_limits import streams_refusal
from hp_ops._ops.mhc_pre.parameters import folded_weight

GENERATIONS = ("A2", "A3")
_OP, _STREAMS, _ITERS = "mhc_pre_sinkhorn", 4, 20


def refusal(chip: Chip, x: Tensor, sinkhorn_iters: int) -> str | None:
    if sinkhorn_iters != _ITERS:
        return f"on the {chip.name} its kernel takes sinkhorn_iters={_ITERS}, not {sinkhorn_iters}"
    if x.shape[-2] != _STREAMS:
        return f"its kernel takes {_STREAMS} streams on the {chip.name}, not {x.shape[-2]}"
    return a2_kernel_refusal(chip, _OP, x) or streams_refusal(chip, x, x.shape[-1]) or ops_transformer_absence(_OP)


def mhc_pre_sinkhorn(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, gamma: Tensor | None, norm_eps: float, hc_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """x is `[T,n,D]`. The results have a batch axis of 1, and h_res is flat."""
    operands = [dense(x[None]), folded_weight(phi, gamma, torch.float32), dense(alpha.float()), dense(bias.float())]
    if not needs_gradient(*operands):  # The library ignores the grad mode, and would write what a backward reads.
        operands = [operand.detach() for operand in operands]
    h_in, h_post, h_res = ops_transformer().mhc_pre_sinkhorn(*operands, _STREAMS, _ITERS, hc_eps, norm_eps)
    return h_in, h_post, h_res
