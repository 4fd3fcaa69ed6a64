"""The experts' two projections as autograd Functions. Of all per-route activations they keep only gate and up.

The backward gathers the tokens again and recomputes the SwiGLU product. It never needs the experts' outputs: a routing
weight's gradient, `d_out . (product @ down.T)`, is also `(d_out @ down) . product`. No matrix product runs twice.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_eager.precision import autocast_operand, compute_dtype, without_autocast
from hp_ops._core.first_order import first_order_only
from hp_ops._core.scaling import multiply_into
from hp_ops._ops.experts.routes import bias_rows, rows_of, sum_routes, weigh_rows
from hp_ops._ops.grouped_matmul.op import grouped_matmul_bias_backward, grouped_matmul_forward, weight_gradient
from hp_ops._ops.moe_routing.slots import inverted
from hp_ops._ops.swiglu.gating import Gating
from hp_ops._ops.swiglu.op import swiglu


class Backends(NamedTuple):
    matmul: str  # already chosen, where the others may be "auto"
    swiglu: str
    unpermute: str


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
        sorted_indices: Tensor, ends: Tensor, backends: Backends,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(weight, tokens if ctx.needs_input_grad[1] else None, sorted_indices, ends)
        ctx.backends, ctx.routes_shape = backends, (tokens.shape[0], rows.shape[0] // max(tokens.shape[0], 1))
        return _project(rows, weight, bias, row_experts, ends, backends.matmul)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, tokens, sorted_indices, ends = ctx.saved_tensors
        matmul, _, unpermute = ctx.backends
        d_tokens = d_weight = d_bias = None
        with without_autocast(d_out):
            if tokens is not None:
                rows = rows_of(tokens.to(d_out.dtype), inverted(sorted_indices, torch.int32))
                d_weight = weight_gradient(d_out, rows, ends, weight.stride(1) < weight.stride(2), matmul)
                del rows
            if ctx.needs_input_grad[2]:
                d_bias = grouped_matmul_bias_backward(d_out, ends, matmul)
            if ctx.needs_input_grad[0]:
                d_rows = grouped_matmul_forward(d_out, weight.to(d_out.dtype), ends, True, matmul)
                d_tokens = sum_routes(d_rows, sorted_indices, ends, d_rows.new_ones(ctx.routes_shape), unpermute)
        return d_tokens, d_weight, d_bias, None, None, None, None, None


class SaveForDown(torch.autograd.Function):
    """The saved tensors and the backward of `Down`, which replaces the placeholder that this returns.

    They are apart for the reason that `glu_linear`'s are: so that a checkpoint stops recomputing before the product.
    """

    @staticmethod
    def forward(
        ctx: Any, product: Tensor, weight: Tensor, bias: Tensor | None, probs: Tensor, row_experts: Tensor | None,
        sorted_indices: Tensor, ends: Tensor, backends: Backends, gate_up: Tensor, gating: Gating,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(weight, bias, probs, row_experts, sorted_indices, ends, gate_up)
        ctx.backends, ctx.gating = backends, gating
        return product.new_empty((), dtype=_product_dtype(product, weight)).expand(probs.shape[0], weight.shape[1])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, bias, probs, row_experts, sorted_indices, ends, gate_up = ctx.saved_tensors
        weight_trains, bias_trains, probs_train = ctx.needs_input_grad[1:4]
        matmul, routes = ctx.backends.matmul, inverted(sorted_indices, torch.int32)
        row_probs, d_rows = probs.flatten().index_select(0, routes)[:, None], rows_of(d_out, routes)
        d_weight = d_bias = d_probs = None
        with without_autocast(d_out):
            d_product = grouped_matmul_forward(d_rows, weight.to(d_out.dtype), ends, True, matmul)
            if weight_trains or probs_train:
                product = gated(gate_up, ctx.gating, ctx.backends.swiglu).to(d_out.dtype)
            if probs_train:
                dots = (d_product * product).sum(-1, dtype=compute_dtype(product))
                if bias is not None:
                    dots += bias_rows(bias, row_experts, d_rows.dtype).mul_(d_rows).sum(-1, dtype=dots.dtype)
                d_probs = torch.where(sorted_indices < ends[-1], dots.index_select(0, sorted_indices), 0)
                d_probs = d_probs.view(probs.shape)
            # The product is usually the narrower operand. In fp16 the gradient takes the routing weights instead,
            # because only there can a loss scale keep the result in range.
            if bias_trains or (weight_trains and d_rows.dtype == torch.float16):
                multiply_into(d_rows, d_rows, row_probs)  # in place, because a second copy would raise the peak
            elif weight_trains:
                product = weigh_rows(product, row_probs, ctx.backends.unpermute)
            if weight_trains:
                d_weight = weight_gradient(d_rows, product, ends, weight.stride(1) < weight.stride(2), matmul)
            if bias_trains:
                d_bias = grouped_matmul_bias_backward(d_rows, ends, matmul)
            del d_rows
            d_product = weigh_rows(d_product, row_probs, ctx.backends.unpermute)
        return d_product, d_weight, d_bias, d_probs, None, None, None, None, None, None


class Down(torch.autograd.Function):
    """The down projection and each token's weighted sum. It passes its whole gradient to the placeholder."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, product: Tensor, weight: Tensor, bias: Tensor | None, probs: Tensor,
        row_experts: Tensor | None, sorted_indices: Tensor, ends: Tensor, backends: Backends,
    ) -> Tensor:  # fmt: skip
        rows = _project(product, weight, bias, row_experts, ends, backends.matmul)
        return sum_routes(rows, sorted_indices, ends, probs, backends.unpermute)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return d_out, None, None, None, None, None, None, None, None
