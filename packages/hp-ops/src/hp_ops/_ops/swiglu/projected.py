"""`linear(silu_mul(gate, up))` that keeps gate and up, and not their product: the tail of a SwiGLU MLP."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from hp_eager.precision import autocast_operand, without_autocast
from hp_ops._core.backends import OWN_BACKENDS
from hp_ops._ops.swiglu.op import SILU_MUL, silu_mul_backward, silu_mul_forward


def glu_linear(
    gate: Tensor,
    up: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    limit: float | None = None,
    backend: str = "auto",
) -> Tensor:
    """`linear(silu_mul(gate, up, limit=limit), weight, bias)`, which saves gate and up but not their product.

    gate and up are `[..., I]`, weight `[H, I]` and bias `[H]`. Returns `[..., H]`. `backend` is that of `silu_mul`.
    """
    SILU_MUL.check(gate, up, limit)
    chosen = SILU_MUL.choose(backend, {"gate": gate, "up": up, "limit": limit}).backend
    if chosen in OWN_BACKENDS:
        SILU_MUL.record(chosen)
        projected: Tensor = _SiluMulLinear.apply(gate, up, weight, bias, limit, chosen)  # type: ignore[no-untyped-call]
        return projected

    def project(gate: Tensor, up: Tensor) -> Tensor:
        return linear(SILU_MUL.run(chosen, {"gate": gate, "up": up, "limit": limit}), weight, bias)

    # Recomputation stops at the last saved tensor, which is before the matrix product runs.
    recomputed: Tensor = checkpoint(project, gate, up, use_reentrant=False, preserve_rng_state=False)
    return recomputed


class _SiluMulLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None, limit: float | None, backend: str
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.limit, ctx.backend = limit, backend
        # Cast here, so that autocast's cache does not keep a copy of the weight that backward never reads.
        return linear(silu_mul_forward(gate, up, limit, backend), autocast_operand(weight), bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        weight_trains, bias_trains = ctx.needs_input_grad[2:4]
        d_rows = d_out.reshape(d_out.shape[:-1].numel(), d_out.shape[-1])
        with without_autocast(d_out):
            d_product = (d_rows @ weight.to(d_out.dtype)).view(gate.shape)
            d_gate, d_up, product = silu_mul_backward(d_product, gate, up, ctx.limit, weight_trains, ctx.backend)
            del d_product
            d_weight = None
            if product is not None:
                d_weight = d_rows.T @ product.view(d_rows.shape[0], gate.shape[-1]).to(d_out.dtype)
        return d_gate, d_up, d_weight, d_rows.sum(0) if bias_trains else None, None, None
