"""Multiplying a half-precision tensor by fp32 factors, with one rounding."""

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor


def multiply_into(out: Tensor, x: Tensor, factors: Tensor) -> Tensor:
    """Write `x * factors` to `out`, which may be x itself.

    For such a pair, `mul_` takes three passes on an A2 or A3, through two fp32 copies. This takes two, through one.
    """
    # Neither autograd nor a compiler can follow every use of `out=`.
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or isinstance(out, FunctionalTensor):
        return out.mul_(factors) if out is x else out.copy_(x * factors)
    return torch.mul(x, factors, out=out)
