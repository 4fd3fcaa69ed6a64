"""The layer as one op, for a CPU in full precision, where each call and each trip to memory shows in the time."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.kernel_op import KernelOp, gradient_like


@KernelOp
def experts_forward(
    tokens: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, routes: Tensor, ends: Tensor,
    limit: float | None, activation: str, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`routes` lists the numbers `t * K + k` by expert. Returns the result and each route's gate and up."""
    return tokens.new_empty(tokens.shape), tokens.new_empty(routes.shape[0], gate_up_weight.shape[1])


@KernelOp
def experts_backward(
    d_out: Tensor, tokens: Tensor | None, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, routes: Tensor,
    ends: Tensor, gate_up: Tensor, limit: float | None, activation: str, trains: list[bool], backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    return (
        gradient_like(d_out, trains[0]),
        gradient_like(probs, trains[1]),
        # In a weight's own memory order, autograd adopts its gradient without copying it.
        torch.empty_like(gate_up_weight) if trains[2] else None,
        torch.empty_like(down_weight) if trains[3] else None,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tokens, probs, gate_up_weight, down_weight, routes, ends, ctx.limit, ctx.activation, _ = inputs
    ctx.mark_non_differentiable(output[1])
    kept = tokens if gate_up_weight.requires_grad else None
    ctx.save_for_backward(kept, probs, gate_up_weight, down_weight, routes, ends, output[1])


def _backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    tokens, probs, gate_up_weight, down_weight, routes, ends, gate_up = ctx.saved_tensors
    trains = list(ctx.needs_input_grad[:4])
    return experts_backward(
        d_out, tokens, probs, gate_up_weight, down_weight, routes, ends, gate_up, ctx.limit, ctx.activation, trains,
        ctx.backend,
    )  # fmt: skip


experts_forward.differentiate(_save, _backward)
