"""`linear(silu_mul(gate, up))` that keeps gate and up, and not their product: the tail of a gated MLP."""

# Dynamo in torch 2.7 cannot evaluate `Tensor | None` in the annotations of an inner function.
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from hp_eager.precision import autocast_operand, without_autocast
from hp_ops._core.backends import OWN_BACKENDS
from hp_ops._core.first_order import first_order_only
from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.op import SILU_MUL, SWIGLU, silu_mul_backward, silu_mul_forward, swiglu_backward, swiglu_forward


def glu_linear(
    gate: Tensor,
    up: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    limit: float | None = None,
    activation: str = "silu",
    backend: str = "auto",
) -> Tensor:
    """`linear(silu_mul(gate, up, ...), weight, bias)`, which saves gate and up but not their product.

    gate and up are `[..., I]`, weight `[H, I]` and bias `[H]`. Returns `[..., H]`. With `up=None`, gate holds both,
    packed `[..., 2I]` as `swiglu` takes them. `backend` is that of `silu_mul`, or of `swiglu`.
    """
    operator = SWIGLU if up is None else SILU_MUL

    def arguments(gate: Tensor, up: Tensor | None) -> dict[str, Any]:
        if up is not None:
            return {"gate": gate, "up": up, "limit": limit, "activation": activation}
        plain = {"alpha": 1.0, "up_offset": 0.0, "interleaved": False}
        return {"x": gate, "dim": -1, "limit": limit, "activation": activation, **plain}

    chosen = operator.resolve(backend, arguments(gate, up))
    if chosen in OWN_BACKENDS:
        operator.record(chosen)
        inputs = (gate, up, weight, bias, limit, activation, chosen)
        projected: Tensor = _Project.apply(_SaveForProjection.apply(*inputs), *inputs)  # type: ignore[no-untyped-call]
        return projected

    def project(gate: Tensor, up: Tensor | None) -> Tensor:
        return linear(operator.run(chosen, arguments(gate, up)), weight, bias)

    # Recomputation stops at the last saved tensor, which is before the matrix product runs.
    recomputed: Tensor = checkpoint(project, gate, up, use_reentrant=False, preserve_rng_state=False)
    return recomputed


class _SaveForProjection(torch.autograd.Function):
    """The projection's saved tensors and its backward. The result is a placeholder, for `_Project` to replace.

    Activation checkpointing stops recomputing once the last tensor is saved, but a Function saves only after its
    forward has run. With the product in a second Function, a checkpoint that ends in this layer never repeats it.
    """

    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, limit: float | None,
        activation: str, backend: str,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(gate, up, weight)
        ctx.limit, ctx.activation, ctx.backend = limit, activation, backend
        dtype = autocast_operand(weight.new_empty(0)).dtype
        return weight.new_empty((), dtype=dtype).expand(*gate.shape[:-1], weight.shape[0])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        weight_trains, bias_trains = ctx.needs_input_grad[2:4]
        limit, activation, backend = ctx.limit, ctx.activation, ctx.backend
        d_rows = d_out.reshape(d_out.shape[:-1].numel(), d_out.shape[-1])
        d_gate = d_up = d_weight = product = None
        with without_autocast(d_out):
            if ctx.needs_input_grad[0] or ctx.needs_input_grad[1]:
                d_product = (d_rows @ weight.to(d_out.dtype)).view(*gate.shape[:-1], weight.shape[1])
                if up is None:
                    gating = Gating(limit, activation)
                    d_gate, product = swiglu_backward(d_product, gate, gate.dim() - 1, *gating, weight_trains, backend)
                else:
                    d_gate, d_up, product = silu_mul_backward(
                        d_product, gate, up, limit, activation, weight_trains, backend
                    )
                del d_product
            elif weight_trains:
                product = _product(gate, up, limit, activation, backend)
            if product is not None:
                d_weight = d_rows.T @ product.view(d_rows.shape[0], weight.shape[1]).to(d_out.dtype)
        return d_gate, d_up, d_weight, d_rows.sum(0) if bias_trains else None, None, None, None


class _Project(torch.autograd.Function):
    """Computes the result, and passes its whole gradient to the placeholder."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, gate: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None,
        limit: float | None, activation: str, backend: str,
    ) -> Tensor:  # fmt: skip
        # Cast here, so that autocast's cache does not keep a copy of the weight that backward never reads.
        return linear(_product(gate, up, limit, activation, backend), autocast_operand(weight), bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return d_out, None, None, None, None, None, None, None


def _product(gate: Tensor, up: Tensor | None, limit: float | None, activation: str, backend: str) -> Tensor:
    if up is None:
        return swiglu_forward(gate, gate.dim() - 1, *Gating(limit, activation), backend)
    return silu_mul_forward(gate, up, limit, activation, backend)
