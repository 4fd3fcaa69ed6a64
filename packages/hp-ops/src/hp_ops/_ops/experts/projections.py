"""The experts' two projections as autograd Functions. Of all per-route activations they keep only gate and up.

The backward gathers the tokens again and recomputes the SwiGLU product. It never needs the experts' outputs: a routing
weight's gradient, `d_out . (product @ down.T)`, is also `(d_out @ down) . product`. No matrix product runs twice.
"""

from typing import Any

import torch
from torch import Tensor

from hp_eager.precision import autocast_operand, compute_dtype, without_autocast
from hp_ops._core.first_order import first_order_only
from hp_ops._core.scaling import multiply_into
from hp_ops._ops.experts.routes import Backends, bias_rows, rows_of, sum_routes, weigh_rows
from hp_ops._ops.grouped_matmul.op import grouped_matmul_bias_backward, grouped_matmul_forward, weight_gradient
from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.op import WEIGHTED_SWIGLU, swiglu, weighted_swiglu_backward


def gated(gate_up: Tensor, gating: Gating, backend: str) -> Tensor:
    limit, activation, alpha, up_offset, interleaved = gating
    return swiglu(
        gate_up, limit=limit, activation=activation, alpha=alpha, up_offset=up_offset, interleaved=interleaved,
        backend=backend,
    )  # fmt: skip


def _product_dtype(rows: Tensor, weight: Tensor) -> torch.dtype:
    return torch.promote_types(rows.dtype, autocast_operand(weight.new_empty(0)).dtype)


def _project(
    rows: Tensor, weight: Tensor, bias: Tensor | None, row_experts: Tensor | None, ends: Tensor, backend: str
) -> Tensor:
    dtype = _product_dtype(rows, weight)
    out = grouped_matmul_forward(rows.to(dtype), weight.to(dtype).mT, ends, True, backend)
    return out if bias is None or row_experts is None else out + bias_rows(bias, row_experts, dtype)


class GateUp(torch.autograd.Function):
    """`rows` is `tokens` permuted, outside autograd. The gradient goes to the tokens."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weight: Tensor, bias: Tensor | None, rows: Tensor, row_experts: Tensor | None,
        slots: Tensor, is_local: Tensor, ends: Tensor, backends: Backends,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(weight, tokens if ctx.needs_input_grad[1] else None, slots, is_local, ends)
        ctx.backends = backends
        return _project(rows, weight, bias, row_experts, ends, backends.matmul)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, tokens, slots, is_local, ends = ctx.saved_tensors
        matmul = ctx.backends.matmul
        d_tokens = d_weight = d_bias = None
        with without_autocast(d_out):
            if tokens is not None:
                rows = rows_of(tokens.to(d_out.dtype), slots, ctx.backends.permute)
                d_weight = weight_gradient(d_out, rows, ends, weight.stride(1) < weight.stride(2), matmul)
                del rows
            if ctx.needs_input_grad[2]:
                d_bias = grouped_matmul_bias_backward(d_out, ends, matmul)
            if ctx.needs_input_grad[0]:
                d_rows = grouped_matmul_forward(d_out, weight.to(d_out.dtype), ends, True, matmul)
                d_tokens = sum_routes(d_rows, slots, is_local, ends, None, ctx.backends.unpermute)
        return d_tokens, d_weight, d_bias, None, None, None, None, None, None


def has_gate_kernel(gate_up: Tensor, probs: Tensor, gating: Gating, backend: str) -> bool:
    """Whether one kernel can do the backward between the two projections, which otherwise takes six passes."""
    if gate_up.dtype == torch.float16:  # The product times its routing weight may leave fp16's range.
        return False
    limit, activation, alpha, up_offset, interleaved = gating
    options = {"limit": limit, "activation": activation, "alpha": alpha, "up_offset": up_offset}
    arguments = {"x": gate_up, "weights": probs.flatten(), **options, "interleaved": interleaved}
    if WEIGHTED_SWIGLU.resolve(backend, arguments) != "triton":
        return False
    WEIGHTED_SWIGLU.record("triton")
    return True


class SaveForDown(torch.autograd.Function):
    """The saved tensors and the backward of `Down`, which replaces the placeholder that this returns.

    They are apart for the reason that `glu_linear`'s are: so that a checkpoint stops recomputing before the product.
    The gradient goes to `product`. Where `has_gate_kernel`, that is None, and the gradient goes to `gate_up`.
    """

    @staticmethod
    def forward(
        ctx: Any, product: Tensor | None, gate_up: Tensor, weight: Tensor, bias: Tensor | None, probs: Tensor,
        row_experts: Tensor | None, slots: Tensor, is_local: Tensor, ends: Tensor, backends: Backends, gating: Gating,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(weight, bias, probs, row_experts, slots, is_local, ends, gate_up)
        ctx.backends, ctx.gating, ctx.has_gate_kernel = backends, gating, product is None
        return gate_up.new_empty((), dtype=_product_dtype(gate_up, weight)).expand(probs.shape[0], weight.shape[1])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, probs, row_experts, slots, is_local, ends, gate_up = ctx.saved_tensors
        weight_trains, bias_trains, probs_train = ctx.needs_input_grad[2:5]
        backends, is_fp16 = ctx.backends, d_out.dtype == torch.float16
        d_gate_up = d_weight = d_bias = d_probs = product = None
        with without_autocast(d_out):
            row_probs = rows_of(probs.reshape(-1, 1), slots.view(-1, 1), backends.permute)
            d_rows = rows_of(d_out, slots, backends.permute)
            d_product = grouped_matmul_forward(d_rows, weight.to(d_out.dtype), ends, True, backends.matmul)
            if ctx.has_gate_kernel:
                limit, activation, alpha, up_offset, interleaved = ctx.gating
                d_gate_up, dots, product = weighted_swiglu_backward(
                    d_product, gate_up, row_probs.flatten(), limit, activation, alpha, up_offset, interleaved,
                    weight_trains, "triton",
                )  # fmt: skip
                del d_product
            elif weight_trains or probs_train:
                product = gated(gate_up, ctx.gating, backends.swiglu).to(d_out.dtype)
                if probs_train:
                    dots = (d_product * product).sum(-1, dtype=compute_dtype(product))
                if weight_trains and not is_fp16:
                    product = weigh_rows(product, row_probs, backends.unpermute)
            if probs_train:
                if bias is not None:
                    dots = dots + bias_rows(bias, row_experts, d_rows.dtype).mul_(d_rows).sum(
                        -1, dtype=compute_dtype(dots)
                    )
                d_probs = torch.where(is_local, dots.index_select(0, slots.flatten()).view(slots.shape), 0)
            # The product is usually the narrower operand, so it has taken the routing weights. In fp16 the gradient
            # takes them instead, because only there can a loss scale keep the result in range.
            if is_fp16 and (weight_trains or bias_trains):
                multiply_into(d_rows, d_rows, row_probs)  # A second copy would raise the peak.
            if weight_trains and product is not None:
                transposed = weight.stride(1) < weight.stride(2)
                d_weight = weight_gradient(d_rows, product.to(d_rows.dtype), ends, transposed, backends.matmul)
            if bias_trains:
                d_rows = d_rows if is_fp16 else weigh_rows(d_rows, row_probs, backends.unpermute)
                d_bias = grouped_matmul_bias_backward(d_rows, ends, backends.matmul)
            del d_rows
            weighted = None if ctx.has_gate_kernel else weigh_rows(d_product, row_probs, backends.unpermute)
        return weighted, d_gate_up, d_weight, d_bias, d_probs, None, None, None, None, None, None


class Down(torch.autograd.Function):
    """The down projection and each token's weighted sum. It passes its whole gradient to the placeholder."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, product: Tensor, weight: Tensor, bias: Tensor | None, probs: Tensor,
        row_experts: Tensor | None, slots: Tensor, is_local: Tensor, ends: Tensor, backends: Backends,
    ) -> Tensor:  # fmt: skip
        rows = _project(product, weight, bias, row_experts, ends, backends.matmul)
        return sum_routes(rows, slots, is_local, ends, probs, backends.unpermute)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return d_out, None, None, None, None, None, None, None, None, None
