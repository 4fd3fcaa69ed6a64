"""DeepSeek-V4 rotates the trailing features of each head, in interleaved pairs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_ops
from hp_eager.precision import compute_dtype
from hp_ops.layers import first_order_only


class Unnormalized(NamedTuple):
    """A query on its way from its unweighted norm, which has not run yet, to its rotation."""

    query: Tensor
    norm: nn.Module
    eps: float


def apply_rotation(
    has_pair_tables: bool, backends: Mapping[str, str], x: Tensor | Unnormalized, cos: Tensor, sin: Tensor,
    unsqueeze_dim: int = 1,
) -> Tensor:  # fmt: skip
    """Stands for the model's helper. x has its heads on axis `unsqueeze_dim`. The result is token-major."""
    if has_pair_tables:
        cos, sin = (torch.stack((table, table), -1).flatten(-2) for table in (cos, sin))
    cos, sin = cos[:, :, None], sin[:, :, None]
    if isinstance(x, Unnormalized):
        if not cos.requires_grad and not sin.requires_grad:
            in_one_step: Callable[..., Tensor] = NormalizeAndRotate.apply
            return in_one_step(x.query.transpose(1, 2), cos, sin, x.eps, backends).transpose(1, 2)
        heads: Tensor = x.norm(x.query)
    else:
        heads = x
    if unsqueeze_dim == 2:
        return _rotate(heads, cos, sin, backends)
    return _rotate(heads.transpose(1, 2), cos, sin, backends).transpose(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, backends: Mapping[str, str]) -> Tensor:
    """x is `[B,S,N,D]`, and the tables are `[B,S,1,R]`."""
    kept, turned = x.split([x.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    return torch.cat((kept, hp_ops.rotary_mul(turned, cos, sin, "interleave", backend=backends["rotary_mul"])), -1)


class NormalizeAndRotate(torch.autograd.Function):
    """An unweighted RMS norm, then the rotation, differentiated from the result.

    Attention saves that result anyway. Saving the input too would add a tensor of the layer's largest size.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, eps: float, backends: Mapping[str, str]) -> Tensor:
        # `offset` is spelt out because, with dynamic shapes, Dynamo fails on a float default that two subgraphs read.
        out: Tensor = hp_ops.rms_norm(x, None, eps, offset=0.0, backend=backends["rms_norm"])
        tail = out[..., x.shape[-1] - cos.shape[-1] :]
        tail.copy_(hp_ops.rotary_mul(tail, cos, sin, "interleave", backend=backends["rotary_mul"]))
        if ctx.needs_input_grad[0]:
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=compute_dtype(x))
            ctx.save_for_backward(out, torch.rsqrt(length.square() / x.shape[-1] + eps), cos, sin)
            ctx.backend = backends["rotary_mul"]
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        out, rstd, cos, sin = ctx.saved_tensors
        split = out.shape[-1] - cos.shape[-1]
        # A rotation and its transpose cancel in this sum, so it equals the one that the norm's gradient needs.
        along_row = (d_out * out).mean(-1, keepdim=True)
        d_x = torch.addcmul(d_out, out, along_row, value=-1)
        # The tables may scale as well as turn, and then undoing them takes their transpose over that gain.
        gain = cos.to(rstd.dtype).square() + sin.to(rstd.dtype).square()
        d_tail = d_out[..., split:] - out[..., split:] * (along_row / gain)
        d_x[..., split:] = hp_ops.rotary_mul(d_tail, cos, -sin, "interleave", backend=ctx.backend)
        # In half precision, `mul_` by fp32 takes a pass more on an A2 or A3. torch.compile cannot always trace `out=`.
        d_x = d_x.mul_(rstd) if torch.compiler.is_compiling() else torch.mul(d_x, rstd, out=d_x)
        return d_x, None, None, None, None
