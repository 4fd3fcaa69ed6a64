from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand, compute_dtype
from hp_ops._core.backend_text import BACKWARD_OF
from hp_ops._core.device_kind import device_kind
from hp_ops._core.operator import OPERATORS, CompositeOperator
from hp_ops._core.vendor import needs_gradient
from hp_ops._ops.experts.host import experts_forward
from hp_ops._ops.experts.projections import Down, GateUp, SaveForDown, gated, has_gate_kernel
from hp_ops._ops.experts.routes import Backends, bias_rows, group_ends
from hp_ops._ops.grouped_matmul.op import GROUPED_MATMUL, grouped_matmul
from hp_ops._ops.moe_routing.op import moe_token_permute, moe_token_unpermute
from hp_ops._ops.moe_routing.slots import inverted
from hp_ops._ops.swiglu.gating import Gating

_FORWARD_STEPS = ("grouped_matmul", "moe_token_permute", "swiglu", "moe_token_unpermute")


def moe_experts(
    tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, *,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, limit: float | None = None,
    activation: str = "silu", alpha: float = 1, up_offset: float = 0, interleaved: bool = False,
    backend: str = "auto",
) -> Tensor:  # fmt: skip
    """Send each token through its K experts, which are gated MLPs, and add up their results weighted by probs.

    tokens is `[T, H]`, indices and probs `[T, K]`, gate_up_weight `[E, 2I, H]` and down_weight `[E, H, I]`. The biases
    are `[E, 2I]` and `[E, H]`, and the keywords after them are `swiglu`'s. An index of E or more is a route to another
    rank's expert, and adds nothing. Returns `[T, H]` in the dtype of tokens.
    A named back end runs each step that has it, and the other steps choose as `auto` does.
    """
    return _OPERATOR(
        backend, tokens=tokens, indices=indices, probs=probs, gate_up_weight=gate_up_weight, down_weight=down_weight,
        gate_up_bias=gate_up_bias, down_bias=down_bias, limit=limit, activation=activation, alpha=alpha,
        up_offset=up_offset, interleaved=interleaved,
    )  # fmt: skip


def _fused(
    asked: Mapping[str, str], tokens: Tensor, indices: Tensor, probs: Tensor, gate_up_weight: Tensor,
    down_weight: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None, limit: float | None, activation: str,
    alpha: float, up_offset: float, interleaved: bool,
) -> Tensor:  # fmt: skip
    experts, operand = gate_up_weight.shape[0], autocast_operand(tokens.detach())
    gating = Gating(limit, activation, alpha, up_offset, interleaved)
    biased = gate_up_bias is not None or down_bias is not None
    # When no gradient passes the down projection, saving its result costs a product less than our backward would.
    trains_only_the_end = needs_gradient(probs, down_weight, down_bias) and not needs_gradient(
        tokens, gate_up_weight, gate_up_bias
    )
    is_plain = not (biased or interleaved or alpha != 1 or up_offset != 0 or trains_only_the_end)
    if is_plain and _is_for_the_host(asked, operand, probs, gate_up_weight, down_weight):
        for name in _FORWARD_STEPS:
            OPERATORS[name].record("torch")
        routes, ends = indices.flatten().argsort(stable=True).int(), group_ends(indices, experts, torch.int32)
        return experts_forward(tokens, probs, gate_up_weight, down_weight, routes, ends, limit, activation, "torch")[0]

    # The tokens stand for their rows, which are made outside autograd and so would not show that a backward follows.
    first_product = {"x": tokens, "weight": gate_up_weight.mT, "group_sizes": indices.new_empty(experts)}
    matmul = GROUPED_MATMUL.resolve(asked["grouped_matmul"], first_product)
    # Our Functions call the kernels behind grouped_matmul. The reference and plug-ins have only the operator.
    has_kernels = GROUPED_MATMUL.has_kernels_on(matmul)
    if not has_kernels:
        operand = autocast_operand(tokens)
    # The vendor's kernel takes int64, and would otherwise convert the totals for each product.
    ends = group_ends(indices, experts, torch.int64 if matmul == "ascendc" else torch.int32)
    rows, sorted_indices = moe_token_permute(operand, indices, backend=asked["moe_token_permute"])
    del operand
    backends = Backends(
        matmul if down_weight.numel() else "torch", asked["moe_token_permute"], asked["swiglu"],
        asked["weighted_swiglu"], asked["moe_token_unpermute"],
    )  # fmt: skip
    row_experts = None
    if biased:
        row_experts = indices.flatten().clamp(max=experts).int().index_select(0, inverted(sorted_indices, torch.int32))
    slots = sorted_indices.view(probs.shape)
    routing = (row_experts, slots, slots < ends[-1], ends, backends)
    if has_kernels:
        GROUPED_MATMUL.record(matmul)
        gate_up = GateUp.apply(tokens, gate_up_weight, gate_up_bias, rows, *routing)  # type: ignore[no-untyped-call]
    else:
        gate_up = _project(rows, gate_up_weight, gate_up_bias, row_experts, ends, matmul)
    del rows
    if trains_only_the_end or not has_kernels:
        rows = _project(gated(gate_up, gating, backends.swiglu), down_weight, down_bias, row_experts, ends, matmul)
        return moe_token_unpermute(rows, sorted_indices, probs, backend=backends.unpermute).to(tokens.dtype)
    product = None
    if not (needs_gradient(gate_up) and has_gate_kernel(gate_up, probs, gating, backends.weighted_swiglu)):
        product = gated(gate_up, gating, backends.swiglu)
    inputs = (down_weight, down_bias, probs, *routing)
    placeholder = SaveForDown.apply(product, gate_up, *inputs, gating)  # type: ignore[no-untyped-call]
    if product is None:
        product = gated(gate_up.detach(), gating, backends.swiglu)
    out: Tensor = Down.apply(placeholder, product, *inputs)  # type: ignore[no-untyped-call]
    return out.to(tokens.dtype)


def _project(
    rows: Tensor, weight: Tensor, bias: Tensor | None, row_experts: Tensor | None, ends: Tensor, backend: str
) -> Tensor:
    """`[R, K]` rows by their experts' `[E, N, K]` weights, as plain autograd sees it."""
    out = grouped_matmul(rows, weight.mT, ends.diff(prepend=ends.new_zeros(1)), backend=backend)
    if bias is None or row_experts is None:
        return out
    return out + bias_rows(bias, row_experts, compute_dtype(out)).to(out.dtype)


def _is_for_the_host(asked: Mapping[str, str], tokens: Tensor, *others: Tensor) -> bool:
    return (
        device_kind(tokens.device) == "cpu"
        and all(backend in ("auto", "torch") for backend in asked.values())
        and all(tensor.dtype == compute_dtype(tokens) for tensor in (tokens, *others))
    )


def _first_product(tokens: Tensor, indices: Tensor, gate_up_weight: Tensor, **_: Any) -> dict[str, Any]:
    """Arguments like those of the layer's first `grouped_matmul`, whose back end `explain_backend` reports."""
    rows = tokens.new_empty(indices.numel(), tokens.shape[1])
    return {"x": rows, "weight": gate_up_weight.mT, "group_sizes": indices.new_empty(len(gate_up_weight))}


BACKWARD_OF["weighted_swiglu"] = "swiglu"
_OPERATOR = CompositeOperator(hp_eager.moe_experts, _fused, (*_FORWARD_STEPS, "weighted_swiglu"), _first_product)
