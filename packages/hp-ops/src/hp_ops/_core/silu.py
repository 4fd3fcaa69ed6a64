"""SiLU for the backward passes of the torch back end."""

import torch
from torch import Tensor


def silu_and_slope(gates: Tensor, *, overwrite: bool) -> tuple[Tensor, Tensor]:
    """`silu(gates)` and its derivative, from one exponential. `overwrite` stores `silu(gates)` in `gates`."""
    shares = torch.sigmoid(gates)
    activated = torch.mul(gates, shares, out=gates if overwrite else None)
    # The derivative is `shares + activated * (1 - shares)`. lerp keeps it exact where the sigmoid has reached 1.
    return activated, torch.lerp(activated, gates.new_ones(()), shares, out=shares)
