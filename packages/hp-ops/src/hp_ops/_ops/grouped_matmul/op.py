from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_eager.precision import autocast_operand
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator
from hp_ops._ops.grouped_matmul.platform import ends_of


def grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Tensor, *, backend: str = "auto") -> Tensor:
    """Multiply the first `group_sizes[0]` rows of x by `weight[0]`, the next `group_sizes[1]` by `weight[1]`, ...

    x is `[M, K]`, weight `[E, K, N]` and group_sizes `[E]`. Returns `[M, N]` in the promoted dtype; rows past the last
    group are zeros, and so is the gradient of an empty group's weight. x is saved only if weight needs a gradient.
    """
    return GROUPED_MATMUL(backend, x=x, weight=weight, group_sizes=group_sizes)


@KernelOp
def grouped_matmul_forward(x: Tensor, weight: Tensor, groups: Tensor, by_ends: bool, backend: str) -> Tensor:
    """`groups` holds the sizes, or with `by_ends` their running totals, which the fused experts compute once a layer.

    That form trusts the totals, may leave anything in the rows past the last group, and is never differentiated.
    """
    return x.new_empty(x.shape[0], weight.shape[2])


@KernelOp
def grouped_matmul_weight_backward(x: Tensor, d_out: Tensor, ends: Tensor, backend: str) -> Tensor:
    """`x.T @ d_out` over the rows of each group. The fused experts call this, so every kernel back end provides it."""
    return x.new_empty(ends.shape[0], x.shape[1], d_out.shape[1])


@KernelOp
def grouped_matmul_bias_backward(d_out: Tensor, ends: Tensor, backend: str) -> Tensor:
    """The sum of each group's rows, for the fused experts."""
    return d_out.new_empty(ends.shape[0], d_out.shape[1])


def weight_gradient(x: Tensor, d_out: Tensor, ends: Tensor, transposed: bool, backend: str) -> Tensor:
    """`[E, K, N]`, in the weight's own memory order, in which autograd adopts a gradient without copying it."""
    if transposed:
        return grouped_matmul_weight_backward(d_out, x, ends, backend).mT
    return grouped_matmul_weight_backward(x, d_out, ends, backend)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, group_sizes, _, _ = inputs
    ctx.transposed = weight.stride(1) < weight.stride(2)
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None, group_sizes)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight, group_sizes = ctx.saved_tensors
    d_x = None if weight is None else grouped_matmul_forward(d_out, weight.mT, group_sizes, False, ctx.backend)
    if x is None:
        return d_x, None
    return d_x, weight_gradient(x, d_out, ends_of(group_sizes, x.shape[0]), ctx.transposed, ctx.backend)


def _fused(backend: str, x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    x, weight = autocast_operand(x), autocast_operand(weight)
    dtype = torch.promote_types(x.dtype, weight.dtype)
    return grouped_matmul_forward(x.to(dtype), weight.to(dtype), group_sizes, False, backend)


grouped_matmul_forward.differentiate(_save, _backward)
GROUPED_MATMUL = Operator(hp_eager.grouped_matmul, _fused)
