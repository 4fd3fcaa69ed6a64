import torch
from torch import Tensor

from hp_eager._checks import check_floating, check_same_device, check_shape
from hp_eager.precision import compute_dtype


def gated_mean(x: Tensor, gate: Tensor) -> Tensor:
    """The mean over n residual streams of `sigmoid(gate) * x`, with a gate for each feature of each stream.

    x and gate are `[..., n, D]`. Returns `[..., D]`, in their promoted dtype.
    """
    check_gated_mean(x, gate)
    dtype = compute_dtype(x, gate)
    return (torch.sigmoid(gate.to(dtype)) * x.to(dtype)).mean(-2).to(torch.promote_types(x.dtype, gate.dtype))


def check_gated_mean(x: Tensor, gate: Tensor) -> None:
    check_floating(x=x, gate=gate)
    if x.dim() < 2 or x.shape[-2] == 0:
        raise ValueError(f"x must have shape [..., n, D] with at least one stream, not {list(x.shape)}")
    check_shape("gate", gate, x.shape)
    check_same_device(x=x, gate=gate)
