import torch
from torch import Tensor

from hp_eager._checks import (
    check_floating,
    check_has_features,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager.precision import compute_dtype


def silu_mul(gate: Tensor, up: Tensor, *, limit: float | None = None) -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape, in their promoted dtype.

    With a limit, gate is first clamped from above and up from both sides.
    """
    check_silu_mul(gate, up, limit)
    result_dtype, dtype = torch.promote_types(gate.dtype, up.dtype), compute_dtype(gate, up)
    gate, up = gate.to(dtype), up.to(dtype)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (torch.nn.functional.silu(gate) * up).to(result_dtype)


def swiglu(x: Tensor, dim: int = -1, *, limit: float | None = None) -> Tensor:
    """`silu_mul` of the two halves of x, packed `[gate, up]` along `dim`, which the result halves."""
    check_swiglu(x, dim, limit)
    half = x.shape[dim] // 2
    gate, up = x.split([half, half], dim)
    return silu_mul(gate, up, limit=limit)


def check_silu_mul(gate: Tensor, up: Tensor, limit: float | None) -> None:
    check_floating(gate=gate, up=up)
    check_shape("up", up, gate.shape)
    check_same_device(gate=gate, up=up)
    if limit is not None:
        check_number("limit", limit, above=0)


def check_swiglu(x: Tensor, dim: int, limit: float | None) -> None:
    check_floating(x=x)
    check_has_features("x", x)
    check_integer("dim", dim)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim {dim} is out of range for x of shape {list(x.shape)}")
    if x.shape[dim] % 2:
        raise ValueError(f"x must have an even size along dim {dim}, not {x.shape[dim]}")
    if limit is not None:
        check_number("limit", limit, above=0)
