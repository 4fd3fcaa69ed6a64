"""Casting the head's weight under autocast once for all the forwards of one region, as `F.linear` does."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hp_eager.precision import autocast_operand
from hp_modules._core.autocast import is_autocasting


def autocast_weight(weight: Tensor) -> Tensor:
    """`autocast_operand(weight)`, from autocast's own cache if that keeps this `[V, H]` weight."""
    is_cached = weight.dtype == torch.float32 and weight.requires_grad and torch.is_grad_enabled()
    if torch.compiler.is_compiling() or not is_cached or not is_autocasting(weight):
        return autocast_operand(weight)
    # torch has no way to read the cache, but it hands the entry to a matrix product.
    nothing = weight.new_empty(0, len(weight))
    with _SecondOperand() as seen:  # type: ignore[no-untyped-call]
        torch.mm(nothing, weight)
    # Some releases of torch cache a cast that was made under `no_grad`.
    return autocast_operand(seen.operand if seen.operand is not None and seen.operand.requires_grad else weight)


class _SecondOperand(TorchDispatchMode):
    operand: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.mm.default:
            return func(*args, **(kwargs or {}))
        self.operand = args[1]
        return args[0].new_empty(0, args[1].shape[1])
