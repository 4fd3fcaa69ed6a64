from typing import Any

import torch
from torch import Tensor

import hp_eager
from hp_ops._core.kernel_op import KernelOp, contiguous_like
from hp_ops._core.operator import Operator


def gated_mean(x: Tensor, gate: Tensor, *, backend: str = "auto") -> Tensor:
    """The mean over n residual streams of `sigmoid(gate) * x`, with a gate for each feature of each stream.

    x and gate are `[..., n, D]`. Returns `[..., D]`, in their promoted dtype. Saves only its inputs.
    """
    return _OPERATOR(backend, x=x, gate=gate)


@KernelOp
def gated_mean_forward(x: Tensor, gate: Tensor, backend: str) -> Tensor:
    *tokens, _, width = x.shape
    return x.new_empty((*tokens, width), dtype=torch.promote_types(x.dtype, gate.dtype))


@KernelOp
def gated_mean_backward(d_out: Tensor, x: Tensor, gate: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return contiguous_like(x), contiguous_like(gate)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    x, gate = ctx.saved_tensors
    return gated_mean_backward(d_out, x, gate, ctx.backend)


def _fused(backend: str, x: Tensor, gate: Tensor) -> Tensor:
    return gated_mean_forward(x, gate, backend)


gated_mean_forward.differentiate(_save, _backward)
_OPERATOR = Operator(hp_eager.gated_mean, _fused)
