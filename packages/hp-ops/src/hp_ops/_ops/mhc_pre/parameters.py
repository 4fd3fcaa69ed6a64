"""The work on parameter-sized tensors, which the back ends share."""

import torch
from torch import Tensor


def folded_weight(phi: Tensor, gamma: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`[m, n * D]`: phi with gamma folded in, so that no token is multiplied by gamma."""
    return (phi.to(dtype) if gamma is None else phi.to(dtype) * gamma.flatten()).contiguous()


def unfold_gradient(d_weight: Tensor, phi: Tensor, gamma: Tensor | None, d_phi: Tensor, d_gamma: Tensor | None) -> None:
    """Fill d_phi and d_gamma from the gradient of `folded_weight`."""
    d_phi.copy_(d_weight if gamma is None else d_weight * gamma.flatten())
    if d_gamma is not None:
        d_gamma.view(-1).copy_((d_weight * phi).sum(0))
