"""What the autograd formulas of all heads share: their operands, and the gradients that a forward multiplies out."""

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from hp_eager.precision import autocast_operand
from hp_ops._core.routes import is_plain_call
from hp_ops._core.simulation import is_dry_run
from hp_ops._ops.linear_log_probs import torch_backend, triton_backend
from hp_ops._ops.linear_log_probs.chunks import Head
from hp_ops._ops.moe_routing.slots import inverted


def head_of(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, softcap: float | None,
    temperature: float = 1.0,
) -> Head:  # fmt: skip
    """A caller's head, with hidden `[..., H]` as rows, under the autocast in force."""
    rows = autocast_operand(hidden).reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    bias = None if bias is None else autocast_operand(bias)
    softcap = None if softcap is None else softcap / temperature
    return Head(rows, autocast_operand(weight), bias, logit_scale / temperature, softcap)


def counted_first(counted: Tensor) -> Tensor:
    """The flat places of a mask, with those where it is set first."""
    # In fp32, because Ascend sorts integers on its slow auxiliary CPU.
    return counted.flatten().float().argsort(descending=True, stable=True)


def what_trains(head: Head) -> list[bool]:
    """Whether hidden, weight and bias will each want a gradient."""
    operands = (head.hidden, head.weight, head.bias)
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in operands]


def is_short(head: Head) -> bool:
    """Whether the weight's gradient is larger than the fp32 logits that an unfused head holds until backward."""
    return 4 * head.hidden.shape[0] <= head.weight.element_size() * head.hidden.shape[1]


def scaled(gradient: Tensor, factors: Tensor, backend: str, *, in_place: bool = True) -> Tensor:
    """gradient is `[R, H]`, and factors `[R, 1]` or `[H]`. torch would round a scalar factor to half precision."""
    if torch.compiler.is_compiling() or isinstance(gradient, FunctionalTensor):  # the compiler plans its own buffers
        return (gradient * factors).to(gradient.dtype)
    result = gradient if in_place else gradient.clone()
    # This runs outside a custom op, where a launch is hidden from autograd and from anything that traces.
    can_launch = not torch.is_grad_enabled() and (is_plain_call((result, factors)) or is_dry_run())
    scale = triton_backend.scale if backend == "triton" and can_launch else torch_backend.scale
    if factors.dim() == 2:
        scale(result, factors[:, 0], None)
    else:
        scale(result, None, factors)
    return result


def in_token_order(rows: Tensor, order: Tensor) -> Tensor:
    """A copy of `rows`, which are in `order`, with each at its token's place."""
    return rows.index_select(0, inverted(order, torch.int32))


def finished(d_hidden: Tensor, order: Tensor, d_results: Tensor, gain: Tensor | None, backend: str) -> Tensor:
    """Hidden's gradient for `d_results`, `[T]`, from the one that a forward made for `gain`, or for 1."""
    factors = d_results if gain is None else d_results / gain
    return scaled(in_token_order(d_hidden, order), factors[:, None], backend)
