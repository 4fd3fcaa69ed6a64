"""`aggregate_hidden` through Omni."""

from typing import Any

import torch
from torch import Tensor

from hp_omni_compat._library import custom_ops
from hp_omni_compat._outputs import Tensors2, like


def aggregate_hidden(input_tensor: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    mask = None if mask is None else mask.contiguous()
    out: Tensor = _forward(input_tensor.contiguous(), weight.contiguous(), mask)
    return out


@torch.library.custom_op("hp_omni::aggregate_hidden", mutates_args=())
def _forward(hidden: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
    out: Tensor = custom_ops().npu_aggregate_hidden(hidden, weight, mask=mask)
    return out


@torch.library.custom_op("hp_omni::aggregate_hidden_backward", mutates_args=())
def _backward(d_out: Tensor, hidden: Tensor, weight: Tensor, mask: Tensor | None) -> Tensors2:
    d_hidden, d_weight = custom_ops().npu_aggregate_hidden_grad(d_out, hidden, weight, mask=mask)
    return d_hidden, d_weight


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(d_out.contiguous(), *ctx.saved_tensors), None


_forward.register_fake(lambda hidden, weight, mask: like(hidden)[0])
_backward.register_fake(lambda d_out, hidden, weight, mask: like(hidden, weight))
_forward.register_autograd(_gradients, setup_context=_save)
