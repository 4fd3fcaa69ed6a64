from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator


def silu_mul(gate: Tensor, up: Tensor, *, limit: float | None = None, backend: str = "auto") -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape, in their promoted dtype. Saves only its inputs.

    With a limit, gate is first clamped from above and up from both sides.
    """
    return SILU_MUL(backend, gate=gate, up=up, limit=limit)


def swiglu(x: Tensor, dim: int = -1, *, limit: float | None = None, backend: str = "auto") -> Tensor:
    """`silu_mul` of the two halves of x, packed `[gate, up]` along `dim`, which the result halves. Saves only x."""
    return _SWIGLU(backend, x=x, dim=dim, limit=limit)


def _product_like(gate: Tensor, up: Tensor) -> Tensor:
    return gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))


@KernelOp
def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, backend: str) -> Tensor:
    return _product_like(gate, up)


@KernelOp
def silu_mul_backward(
    d_out: Tensor, gate: Tensor, up: Tensor, limit: float | None, with_product: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two gradients, and on request the forward's result again, from the same pass over gate and up."""
    return gate.new_empty(gate.shape), up.new_empty(up.shape), _product_like(gate, up) if with_product else None


@KernelOp
def swiglu_forward(x: Tensor, dim: int, limit: float | None, backend: str) -> Tensor:
    return x.new_empty((*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]))


@KernelOp
def swiglu_backward(d_out: Tensor, x: Tensor, dim: int, limit: float | None, backend: str) -> Tensor:
    return x.new_empty(x.shape)


def _save_separate(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.limit, _ = inputs
    ctx.save_for_backward(gate, up)


def _backward_separate(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = ctx.saved_tensors
    return silu_mul_backward(d_out, gate, up, ctx.limit, False, ctx.backend)[:2]


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.dim, ctx.limit, _ = inputs
    ctx.save_for_backward(x)


def _backward_packed(ctx: Any, d_out: Tensor) -> tuple[Tensor]:
    return (swiglu_backward(d_out, ctx.saved_tensors[0], ctx.dim, ctx.limit, ctx.backend),)


def _fused_separate(backend: str, gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    return silu_mul_forward(gate, up, limit, backend)


def _fused_packed(backend: str, x: Tensor, dim: int, limit: float | None) -> Tensor:
    return swiglu_forward(x, dim % x.dim(), limit, backend)


silu_mul_forward.differentiate(_save_separate, _backward_separate)
swiglu_forward.differentiate(_save_packed, _backward_packed)
SILU_MUL = Operator(hp_eager.silu_mul, _fused_separate)
_SWIGLU = Operator(hp_eager.swiglu, _fused_packed)
