"""A layer of SwiGLU experts that keeps, of all its per-route activations, only the gate and up projections.

The backward gathers the tokens again and recomputes the SwiGLU product. It never needs the experts' outputs: a routing
weight's gradient, `d_out . (product @ down.T)`, is also `(d_out @ down) . product`. No matrix product runs twice.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand, compute_dtype, without_autocast
from hp_ops._core.device_kind import device_kind
from hp_ops._core.operator import OPERATORS, CompositeOperator
from hp_ops._ops.experts.host import experts_forward
from hp_ops._ops.grouped_matmul.op import GROUPED_MATMUL, grouped_matmul, grouped_matmul_weight_backward
from hp_ops._ops.moe_routing.op import moe_token_permute, moe_token_unpermute
from hp_ops._ops.moe_routing.slots import inverted
from hp_ops._ops.swiglu.op import swiglu

_STEPS = ("grouped_matmul", "moe_token_permute", "swiglu", "moe_token_unpermute")


def moe_experts(
    tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, *,
    limit: float | None = None, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Send each token through its K experts, which are SwiGLU MLPs, and add up their results weighted by probs.

    tokens is `[T, H]`, indices and probs `[T, K]`, gate_up_weight `[E, 2I, H]` and down_weight `[E, H, I]`. An index
    of E or more is a route to another rank's expert, and adds nothing. Returns `[T, H]` in the dtype of tokens.
    A named back end runs each step that has it, and the other steps choose as `auto` does.
    """
    return _OPERATOR(
        backend, tokens=tokens, indices=indices, probs=probs, gate_up_weight=gate_up_weight, down_weight=down_weight,
        limit=limit,
    )  # fmt: skip


def _fused(
    backends: Mapping[str, str], tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor,
    down_weight: Tensor, limit: float | None,
) -> Tensor:  # fmt: skip
    sizes, matmul = _group_sizes(indices, gate_up_weight.shape[0]), backends["grouped_matmul"]
    operand = autocast_operand(tokens)
    if _is_for_the_host(backends, operand, probs, gate_up_weight, down_weight):
        for name in _STEPS:
            OPERATORS[name].record("torch")
        routes = indices.flatten().argsort(stable=True).int()
        return experts_forward(tokens, probs, gate_up_weight, down_weight, routes, sizes, limit, "torch")[0]
    rows, sorted_indices = moe_token_permute(operand, indices, backend=backends["moe_token_permute"])
    del operand
    gate_up = _GateUp.apply(rows, gate_up_weight, tokens, sorted_indices, sizes, matmul)  # type: ignore[no-untyped-call]
    del rows
    product = swiglu(gate_up, limit=limit, backend=backends["swiglu"])
    out: Tensor = _Down.apply(product, down_weight, probs, gate_up, sorted_indices, sizes, limit, backends)  # type: ignore[no-untyped-call]
    return out.to(tokens.dtype)


def _is_for_the_host(backends: Mapping[str, str], tokens: Tensor, *others: Tensor) -> bool:
    return (
        device_kind(tokens.device) == "cpu"
        and all(backend in ("auto", "torch") for backend in backends.values())
        and all(tensor.dtype == compute_dtype(tokens) for tensor in (tokens, *others))
    )


def _group_sizes(indices: Tensor, experts: int) -> Tensor:
    """Unlike `bincount`, this has a known shape and does not wait for the device."""
    bins = indices.flatten().long().clamp(max=experts)
    return bins.new_zeros(experts + 1).scatter_add_(0, bins, torch.ones_like(bins))[:experts]


def _rows_of(tokens: Tensor, routes: Tensor) -> Tensor:
    """Each route's token. Routes are numbered `t * K + k`."""
    return tokens.index_select(0, routes // max(routes.shape[0] // max(tokens.shape[0], 1), 1))


def _weight_gradient(d_out: Tensor, x: Tensor, weight: Tensor, sizes: Tensor, backend: str) -> Tensor:
    """For `grouped_matmul(x, weight.mT, sizes)`, on the back end that this gets."""
    chosen = GROUPED_MATMUL.choose(backend, {"x": x, "weight": weight.mT, "group_sizes": sizes}).backend
    return grouped_matmul_weight_backward(d_out, x, sizes, chosen)


class _GateUp(torch.autograd.Function):
    """`rows` is `tokens` permuted."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, tokens: Tensor, sorted_indices: Tensor, sizes: Tensor, backend: str
    ) -> Tensor:
        ctx.save_for_backward(weight, tokens if ctx.needs_input_grad[1] else None, sorted_indices, sizes)
        ctx.backend = backend
        return grouped_matmul(rows, weight.mT, sizes, backend=backend)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, tokens, sorted_indices, sizes = ctx.saved_tensors
        weight, d_rows, d_weight = weight.to(d_out.dtype), None, None
        with without_autocast(d_out):
            if tokens is not None:
                rows = _rows_of(tokens.to(d_out.dtype), inverted(sorted_indices, torch.int32))
                d_weight = _weight_gradient(d_out, rows, weight, sizes, ctx.backend)
                del rows
            if ctx.needs_input_grad[0]:
                d_rows = grouped_matmul(d_out, weight, sizes, backend=ctx.backend)
        return d_rows, d_weight, None, None, None, None


class _Down(torch.autograd.Function):
    """The down projection and each token's weighted sum. `product` is the SwiGLU of `gate_up`."""

    @staticmethod
    def forward(
        ctx: Any, product: Tensor, weight: Tensor, probs: Tensor, gate_up: Tensor, sorted_indices: Tensor,
        sizes: Tensor, limit: float | None, backends: Mapping[str, str],
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(weight, probs, gate_up, sorted_indices, sizes)
        ctx.limit, ctx.matmul, ctx.swiglu = limit, backends["grouped_matmul"], backends["swiglu"]
        rows = grouped_matmul(product, weight.mT, sizes, backend=ctx.matmul)
        return moe_token_unpermute(rows, sorted_indices, probs, backend=backends["moe_token_unpermute"])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        weight, probs, gate_up, sorted_indices, sizes = ctx.saved_tensors
        weight_trains, probs_train = ctx.needs_input_grad[1:3]
        routes = inverted(sorted_indices, torch.int32)
        row_probs, d_rows = probs.flatten().index_select(0, routes)[:, None], _rows_of(d_out, routes)
        weight, d_weight, d_probs = weight.to(d_out.dtype), None, None
        with without_autocast(d_out):
            d_product = grouped_matmul(d_rows, weight, sizes, backend=ctx.matmul)
            if weight_trains or probs_train:
                product = swiglu(gate_up, limit=ctx.limit, backend=ctx.swiglu).to(d_out.dtype)
            if probs_train:
                dots = (d_product * product).sum(-1, dtype=compute_dtype(product))
                d_probs = dots.index_select(0, sorted_indices).view(probs.shape)
            if weight_trains:
                # The product is usually the narrower operand. In fp16 the gradient takes the routing weights instead,
                # because only there can a loss scale keep the result in range.
                (d_rows if d_rows.dtype == torch.float16 else product).mul_(row_probs)
                d_weight = _weight_gradient(d_rows, product, weight, sizes, ctx.matmul)
        return d_product.mul_(row_probs), d_weight, d_probs, None, None, None, None, None


def _first_product(tokens: Tensor, indices: Tensor, gate_up_weight: Tensor, **_: Any) -> dict[str, Any]:
    """Arguments like those of the layer's first `grouped_matmul`, whose back end `explain_backend` reports."""
    rows = tokens.new_empty(indices.numel(), tokens.shape[1])
    return {"x": rows, "weight": gate_up_weight.mT, "group_sizes": _group_sizes(indices, len(gate_up_weight))}


_OPERATOR = CompositeOperator(hp_eager.moe_experts, _fused, _STEPS, _first_product)
