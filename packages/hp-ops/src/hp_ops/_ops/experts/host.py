"""The layer as one op, for a CPU in full precision, where each call and each trip to memory shows in the time."""

from typing import Any

from torch import Tensor

from hp_ops._core.kernel_op import KernelOp, gradient_like


@KernelOp
def experts_forward(
    tokens: Tensor, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, routes: Tensor, sizes: Tensor,
    limit: float | None, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`routes` lists the numbers `t * K + k` by expert. Returns the result and each route's gate and up."""
    return tokens.new_empty(tokens.shape), tokens.new_empty(routes.shape[0], gate_up_weight.shape[1])


@KernelOp
def experts_backward(
    d_out: Tensor, tokens: Tensor | None, probs: Tensor, gate_up_weight: Tensor, down_weight: Tensor, routes: Tensor,
    sizes: Tensor, gate_up: Tensor, limit: float | None, trains: list[bool], backend: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:  # fmt: skip
    return (
        gradient_like(d_out, trains[0]),
        gradient_like(probs, trains[1]),
        gradient_like(gate_up_weight, trains[2]),
        gradient_like(down_weight, trains[3]),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    tokens, probs, gate_up_weight, down_weight, routes, sizes, ctx.limit, _ = inputs
    ctx.mark_non_differentiable(output[1])
    kept = tokens if gate_up_weight.requires_grad else None
    ctx.save_for_backward(kept, probs, gate_up_weight, down_weight, routes, sizes, output[1])


def _backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    tokens, probs, gate_up_weight, down_weight, routes, sizes, gate_up = ctx.saved_tensors
    trains = list(ctx.needs_input_grad[:4])
    return experts_backward(
        d_out, tokens, probs, gate_up_weight, down_weight, routes, sizes, gate_up, ctx.limit, trains, ctx.backend
    )


experts_forward.differentiate(_save, _backward)
