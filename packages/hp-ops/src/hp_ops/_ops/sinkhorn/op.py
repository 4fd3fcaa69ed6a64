from typing import Any

from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp
from hp_ops._core.operator import Operator


def sinkhorn(logits: Tensor, *, iters: int = 20, eps: float = 1e-6, backend: str = "auto") -> Tensor:
    """Normalise rows and columns in turn, towards a doubly stochastic matrix.

    The first row step is a softmax, and the last step is on columns. logits is `[..., n, n]`; returns its shape
    and dtype. Saves only logits.
    """
    return SINKHORN(backend, logits=logits, iters=iters, eps=eps)


@KernelOp
def sinkhorn_forward(logits: Tensor, iters: int, eps: float, backend: str) -> Tensor:
    return logits.new_empty(logits.shape)


@KernelOp
def sinkhorn_backward(d_out: Tensor, logits: Tensor, iters: int, eps: float, backend: str) -> Tensor:
    """Repeats the forward, noting each step's divisors; multiplying by them then undoes the steps one by one."""
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, ctx.iters, ctx.eps, _ = inputs
    ctx.save_for_backward(logits)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor]:
    return (sinkhorn_backward(d_out, ctx.saved_tensors[0], ctx.iters, ctx.eps, ctx.backend),)


def _fused(backend: str, logits: Tensor, iters: int, eps: float) -> Tensor:
    return sinkhorn_forward(logits, iters, eps, backend)


sinkhorn_forward.differentiate(_save, _backward)
SINKHORN = Operator(hp_eager.sinkhorn, _fused)
