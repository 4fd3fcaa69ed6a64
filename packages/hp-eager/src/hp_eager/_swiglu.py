import torch
from torch import Tensor

from hp_eager._checks import (
    check_choice,
    check_flag,
    check_floating,
    check_has_features,
    check_integer,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager.precision import compute_dtype


def silu_mul(gate: Tensor, up: Tensor, *, limit: float | None = None, activation: str = "silu") -> Tensor:
    """`silu(gate) * up`, for two tensors of one shape, in their promoted dtype.

    With a limit, gate is first clamped from above and up from both sides. `activation` may name "gelu" or "gelu_tanh"
    in place of SiLU.
    """
    check_silu_mul(gate, up, limit, activation)
    return _gated(gate, up, limit, activation, 1.0, 0.0)


def swiglu(
    x: Tensor, dim: int = -1, *, limit: float | None = None, activation: str = "silu", alpha: float = 1,
    up_offset: float = 0, interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """`silu_mul` of the two halves of x, packed `[gate, up]` along `dim`, which the result halves.

    With `interleaved`, gate and up alternate along the last axis instead. SiLU is `gate * sigmoid(alpha * gate)`, and
    `up_offset` is added to up after its clamp.
    """
    check_swiglu(x, dim, limit, activation, alpha, up_offset, interleaved)
    half = x.shape[dim] // 2
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.split([half, half], dim)
    return _gated(gate, up, limit, activation, alpha, up_offset)


def weighted_swiglu(
    x: Tensor, weights: Tensor, *, limit: float | None = None, activation: str = "silu", alpha: float = 1,
    up_offset: float = 0, interleaved: bool = False,
) -> Tensor:  # fmt: skip
    """`swiglu` of x, `[..., 2I]`, with each row multiplied by its entry of weights, `[...]`. Returns x's dtype."""
    check_weighted_swiglu(x, weights, limit, activation, alpha, up_offset, interleaved)
    wide = x.to(compute_dtype(x, weights))
    product = swiglu(
        wide, limit=limit, activation=activation, alpha=alpha, up_offset=up_offset, interleaved=interleaved
    )
    return (product * weights[..., None]).to(x.dtype)


def _gated(gate: Tensor, up: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float) -> Tensor:
    result_dtype, dtype = torch.promote_types(gate.dtype, up.dtype), compute_dtype(gate, up)
    gate, up = gate.to(dtype), up.to(dtype)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation != "silu":
        activated = torch.nn.functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    else:
        activated = torch.nn.functional.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)
    return (activated * (up + up_offset if up_offset else up)).to(result_dtype)


def check_gating(limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool) -> None:
    if limit is not None:
        check_number("limit", limit, above=0)
    check_choice("activation", activation, ("silu", "gelu", "gelu_tanh"))
    check_number("alpha", alpha, above=0)
    if alpha != 1 and activation != "silu":
        raise ValueError(f"alpha belongs to SiLU, so with {activation!r} it must be 1, not {alpha}")
    check_number("up_offset", up_offset)
    check_flag("interleaved", interleaved)


def check_silu_mul(gate: Tensor, up: Tensor, limit: float | None, activation: str) -> None:
    check_floating(gate=gate, up=up)
    check_shape("up", up, gate.shape)
    check_same_device(gate=gate, up=up)
    check_gating(limit, activation, 1.0, 0.0, False)


def check_swiglu(
    x: Tensor, dim: int, limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool
) -> None:
    check_floating(x=x)
    check_has_features("x", x)
    check_integer("dim", dim)
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim {dim} is out of range for x of shape {list(x.shape)}")
    if x.shape[dim] % 2:
        raise ValueError(f"x must have an even size along dim {dim}, not {x.shape[dim]}")
    check_gating(limit, activation, alpha, up_offset, interleaved)
    if interleaved and dim not in (-1, x.dim() - 1):
        raise ValueError(f"interleaved pairs lie along the last axis, not along dim {dim}")


def check_weighted_swiglu(
    x: Tensor, weights: Tensor, limit: float | None, activation: str, alpha: float, up_offset: float, interleaved: bool
) -> None:
    check_swiglu(x, -1, limit, activation, alpha, up_offset, interleaved)
    check_floating(weights=weights)
    check_shape("weights", weights, x.shape[:-1])
    check_same_device(x=x, weights=weights)
