"""The work on the parameters and their gradients, which the back ends share."""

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


def fill_logit_gradients(d_logits: Tensor, normed: Tensor, n: int, d_alpha: Tensor, d_bias: Tensor) -> None:
    """Fill d_alpha and d_bias, for `[tokens, m]` logits that are `alpha * normed + bias`."""
    d_bias.copy_(d_logits.sum(0))
    d_scales = (d_logits * normed).sum(0)
    d_alpha.copy_(torch.stack([part.sum() for part in d_scales.split([n, n, n * n])]))
