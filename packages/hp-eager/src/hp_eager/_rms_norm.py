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

_ACTIVATIONS = ("silu", "sigmoid")


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, offset: float = 0.0, group_size: int | None = None
) -> Tensor:
    """Divide each row by its root mean square, and scale it by `offset + weight`.

    x is `[..., H]`; weight is `[H]`, or None for no scale at all. With `group_size`, which must divide H, each run of
    so many features has a root mean square of its own. Returns x's shape and dtype.
    """
    check_rms_norm(x, weight, eps, offset, group_size)
    dtype = compute_dtype(x, weight)
    rows = x.to(dtype)
    if group_size is not None:
        rows = rows.reshape(*x.shape[:-1], x.shape[-1] // group_size, group_size)
    out = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    if group_size is not None:
        out = out.flatten(-2)
    if weight is not None:
        out = out * (offset + weight.to(dtype))
    return out.to(x.dtype)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, activation: str = "silu",
    group_size: int | None = None, norm_before_gate: bool = True,
) -> Tensor:  # fmt: skip
    """`rms_norm(x) * activation(gate)`, or without `norm_before_gate`, `rms_norm(x * activation(gate))`.

    The activation is "silu" or "sigmoid". x and gate are `[..., H]`. Returns x's shape and dtype.
    """
    check_gated_rms_norm(x, gate, weight, eps, activation, group_size, norm_before_gate)
    dtype = compute_dtype(x, gate, weight)
    activate = torch.sigmoid if activation == "sigmoid" else torch.nn.functional.silu
    rows, factors = x.to(dtype), activate(gate.to(dtype))
    if norm_before_gate:
        return (rms_norm(rows, weight, eps, group_size=group_size) * factors).to(x.dtype)
    return rms_norm(rows * factors, weight, eps, group_size=group_size).to(x.dtype)


def check_gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str = "silu",
    group_size: int | None = None, norm_before_gate: bool = True,
) -> None:  # fmt: skip
    check_rms_norm(x, weight, eps, 0.0, group_size)
    check_floating(gate=gate)
    check_shape("gate", gate, x.shape)
    check_same_device(x=x, gate=gate)
    check_choice("activation", activation, _ACTIVATIONS)
    check_flag("norm_before_gate", norm_before_gate)


def check_rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float, group_size: int | None = None) -> None:
    check_floating(x=x)
    check_has_features("x", x)
    if weight is not None:
        check_floating(weight=weight)
        check_shape("weight", weight, [x.shape[-1]])
    check_same_device(x=x, weight=weight)
    check_number("eps", eps, at_least=0)
    check_number("offset", offset)
    if group_size is not None:
        check_integer("group_size", group_size, at_least=1)
        if x.shape[-1] % group_size:
            raise ValueError(f"group_size must divide the {x.shape[-1]} features of x, but it is {group_size}")
