from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp, contiguous_like
from hp_ops._core.operator import Operator


def silu_mul(
    gate: Tensor, up: Tensor, *, limit: float | None = None, activation: str = "silu", backend: str = "auto"
) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape, in their promoted dtype. Saves only its inputs.

    With a limit, gate is first clamped from above and up from both sides. `activation` may name "gelu" or "gelu_tanh"
    in place of SiLU.
    """
    return SILU_MUL(backend, gate=gate, up=up, limit=limit, activation=activation)


# The defaults of alpha and up_offset are integers, here and in moe_experts. With dynamic shapes torch.compile makes a
# float default symbolic, and then fails when two checkpointed layers share it.
def swiglu(
    x: Tensor, dim: int = -1, *, limit: float | None = None, activation: str = "silu", alpha: float = 1,
    up_offset: float = 0, interleaved: bool = False, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """`silu_mul` of the two halves of x, packed `[gate, up]` along `dim`, which the result halves. Saves only x.

    With `interleaved`, gate and up alternate along the last axis instead. SiLU is `gate * sigmoid(alpha * gate)`, and
    `up_offset` is added to up after its clamp.
    """
    return SWIGLU(
        backend, x=x, dim=dim, limit=limit, activation=activation, alpha=alpha, up_offset=up_offset,
        interleaved=interleaved,
    )  # fmt: skip


def weighted_swiglu(
    x: Tensor, weights: Tensor, *, limit: float | None = None, activation: str = "silu", alpha: float = 1,
    up_offset: float = 0, interleaved: bool = False, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """`swiglu` of x, `[..., 2I]`, with each row multiplied by its entry of weights, `[...]`. Saves only its inputs."""
    return WEIGHTED_SWIGLU(
        backend, x=x, weights=weights, limit=limit, activation=activation, alpha=alpha, up_offset=up_offset,
        interleaved=interleaved,
    )  # fmt: skip


def _product_like(gate: Tensor, up: Tensor) -> Tensor:
    return torch.empty_like(
        gate, dtype=torch.promote_types(gate.dtype, up.dtype), memory_format=torch.contiguous_format
    )


@KernelOp
def silu_mul_forward(gate: Tensor, up: Tensor, limit: float | None, activation: str, backend: str) -> Tensor:
    return _product_like(gate, up)


@KernelOp
def silu_mul_backward(
    d_out: Tensor, gate: Tensor, up: Tensor, limit: float | None, activation: str, with_product: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two gradients, and on request the forward's result again, from the same pass over gate and up."""
    return contiguous_like(gate), contiguous_like(up), _product_like(gate, up) if with_product else None


def _half_like(x: Tensor, dim: int) -> Tensor:
    return x.new_empty((*x.shape[:dim], x.shape[dim] // 2, *x.shape[dim + 1 :]))


@KernelOp
def swiglu_forward(
    x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool,
    backend: str,
) -> Tensor:  # fmt: skip
    return _half_like(x, dim)


@KernelOp
def swiglu_backward(
    d_out: Tensor, x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, with_product: bool, backend: str,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    return x.new_empty(x.shape), _half_like(x, dim) if with_product else None


@KernelOp
def weighted_swiglu_forward(
    x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, backend: str,
) -> Tensor:  # fmt: skip
    return _half_like(x, x.dim() - 1)


@KernelOp
def weighted_swiglu_backward(
    d_out: Tensor, x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool, with_product: bool, backend: str,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    return contiguous_like(x), contiguous_like(weights), _half_like(x, x.dim() - 1) if with_product else None


def _save_separate(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, ctx.limit, ctx.activation, _ = inputs
    ctx.save_for_backward(gate, up)


def _backward_separate(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = ctx.saved_tensors
    return silu_mul_backward(d_out, gate, up, ctx.limit, ctx.activation, False, ctx.backend)[:2]


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:-1]


def _backward_packed(ctx: Any, d_out: Tensor) -> tuple[Tensor]:
    dim, limit, activation, alpha, up_offset, interleaved = ctx.options
    (x,) = ctx.saved_tensors
    return swiglu_backward(d_out, x, dim, limit, activation, alpha, up_offset, interleaved, False, ctx.backend)[:1]


def _save_weighted(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.gating = inputs[2:-1]


def _backward_weighted(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    (x, weights), (limit, activation, alpha, up_offset, interleaved) = ctx.saved_tensors, ctx.gating
    return weighted_swiglu_backward(
        d_out, x, weights, limit, activation, alpha, up_offset, interleaved, False, ctx.backend
    )[:2]


def _fused_separate(backend: str, gate: Tensor, up: Tensor, limit: float | None, activation: str) -> Tensor:
    return silu_mul_forward(gate, up, limit, activation, backend)


def _fused_packed(
    backend: str, x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    return swiglu_forward(x, dim % x.dim(), limit, activation, alpha, up_offset, interleaved, backend)


def _fused_weighted(
    backend: str, x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    return weighted_swiglu_forward(x, weights, limit, activation, alpha, up_offset, interleaved, backend)


silu_mul_forward.differentiate(_save_separate, _backward_separate)
swiglu_forward.differentiate(_save_packed, _backward_packed)
weighted_swiglu_forward.differentiate(_save_weighted, _backward_weighted)
SILU_MUL = Operator(hp_eager.silu_mul, _fused_separate)
SWIGLU = Operator(hp_eager.swiglu, _fused_packed)
WEIGHTED_SWIGLU = Operator(hp_eager.weighted_swiglu, _fused_weighted)
