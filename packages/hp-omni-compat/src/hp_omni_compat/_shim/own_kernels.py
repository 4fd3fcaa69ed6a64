"""Calling hp-ops from inside one of the shim's operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import hp_ops


def call(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an operator of hp-ops on its Triton or its torch back end. `omni` would lead back to the shim."""
    if hp_ops.explain_backend(operator, *args, **kwargs).backend in ("triton", "torch"):
        return operator(*args, **kwargs)  # `auto` checks the kernel first, where naming it would not.
    try:
        backend = hp_ops.explain_backend(operator, *args, **kwargs, backend="triton").backend
    except (ImportError, ValueError):
        backend = "torch"
    return operator(*args, **kwargs, backend=backend)


def gradients(forward: Callable[..., Tensor], grad_output: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `forward(*inputs)`. It runs again, because only autograd reaches hp-ops' backward."""
    # An operator's kernel runs with autograd switched off, and leaving inference mode switches it on again.
    with torch.inference_mode(False), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        leaves = [(tensor.clone() if tensor.is_inference() else tensor.detach()).requires_grad_() for tensor in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, grad_output)
