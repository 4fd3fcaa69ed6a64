import torch
from torch import Tensor

from hp_eager._checks import (
    check_choice,
    check_floating,
    check_has_features,
    check_number,
    check_same_device,
    check_shape,
)
from hp_eager.precision import compute_dtype

_ACTIVATIONS = ("silu", "sigmoid")


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6, *, offset: float = 0.0) -> Tensor:
    """Divide each row by its root mean square, and scale it by `offset + weight`.

    x is `[..., H]`; weight is `[H]`, or None for no scale at all. Returns x's shape and dtype.
    """
    check_rms_norm(x, weight, eps, offset)
    dtype = compute_dtype(x, weight)
    rows = x.to(dtype)
    out = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * (offset + weight.to(dtype))
    return out.to(x.dtype)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, eps: float = 1e-6, *, activation: str = "silu"
) -> Tensor:
    """`rms_norm(x, weight, eps) * activation(gate)`, where the activation is "silu" or "sigmoid".

    x and gate are `[..., H]`. Returns x's shape and dtype.
    """
    check_gated_rms_norm(x, gate, weight, eps, activation)
    dtype = compute_dtype(x, gate, weight)
    activate = torch.sigmoid if activation == "sigmoid" else torch.nn.functional.silu
    return (rms_norm(x.to(dtype), weight, eps) * activate(gate.to(dtype))).to(x.dtype)


def check_gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, activation: str = "silu") -> None:
    check_rms_norm(x, weight, eps, 0.0)
    check_floating(gate=gate)
    check_shape("gate", gate, x.shape)
    check_same_device(x=x, gate=gate)
    check_choice("activation", activation, _ACTIVATIONS)


def check_rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> None:
    check_floating(x=x)
    check_has_features("x", x)
    if weight is not None:
        check_floating(weight=weight)
        check_shape("weight", weight, [x.shape[-1]])
    check_same_device(x=x, weight=weight)
    check_number("eps", eps, at_least=0)
    check_number("offset", offset)
