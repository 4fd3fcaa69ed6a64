"""A torch_npu whose kernels allocate their results and compute nothing, for measuring the host's time around them.

torch_npu's autograd nodes are C++ and these are Python, so the vendor path is charged more here than it would pay.
"""

from typing import Any

import torch
from torch import Tensor


class _Idle(torch.autograd.Function):
    """The result is laid out as the first operand is, and each operand gets an unfilled gradient."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Tensor:
        ctx.save_for_backward(*operands)
        return torch.empty_like(operands[0])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


_idle: Any = _Idle.apply


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return _idle(x, gamma), x.new_empty(*x.shape[:-1], 1)


def npu_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str) -> Any:
    return _idle(x, cos, sin) if torch.is_grad_enabled() else torch.empty_like(x)


def npu_fusion_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> tuple[Any, ...]:
    maximum, total = (query.new_empty(*query.shape[:-1], 8) for _ in range(2))
    return _idle(query, key, value), maximum, total, None, 0, 0, 0
