from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str = "half", *, backend: str = "auto") -> Tensor:
    """Rotary position embedding: `x * cos + turned(x) * sin`, where a pair (a, b) turns to (-b, a).

    x is `[..., D]`. cos and sin are `[..., R]`, with R even and at most D, and broadcast over x's other axes.
    Features past R pass through. "half" pairs feature i with i + R/2, "interleave" 2i with 2i + 1.
    Returns x's shape and dtype. Saves the tables, and x only if they are trained.
    """
    return _OPERATOR(backend, x=x, cos=cos, sin=sin, rotary_mode=rotary_mode)


def _in_order_of(x: Tensor) -> Tensor:
    """Heads that were a transposed view stay one, so attention's result needs no copy before its projection."""
    # From broadcast or overlapping rows, torch may infer an order in which the features are not adjacent.
    keeps_order = x.dim() <= 4 and x.stride(-1) == 1 and all(stride > 1 for stride in x.stride()[:-1])
    return torch.empty_like(x) if keeps_order else x.new_empty(x.shape)


@KernelOp
def rotary_mul_forward(x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str) -> Tensor:
    return _in_order_of(x)


@KernelOp
def rotary_mul_backward(d_out: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str) -> Tensor:
    return _in_order_of(d_out)


@KernelOp
def rotary_tables_backward(
    d_out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleave: bool, backend: str
) -> tuple[Tensor, Tensor]:
    return cos.new_empty(cos.shape), sin.new_empty(sin.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleave, _ = inputs
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    d_x = rotary_mul_backward(d_out, cos, sin, ctx.interleave, ctx.backend) if ctx.needs_input_grad[0] else None
    if x is None:
        return (d_x,)
    # Trained tables are rare, and their gradient is a plain sum over broadcast axes: torch's reductions serve.
    return d_x, *rotary_tables_backward(d_out, x, cos, sin, ctx.interleave, "torch")


def _fused(backend: str, x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Tensor:
    return rotary_mul_forward(x, cos, sin, rotary_mode == "interleave", backend)


rotary_mul_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.rotary_mul, _fused)
