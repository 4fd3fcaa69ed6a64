"""For the back ends whose kernels always mix the streams."""

import torch
from torch import Tensor

NEEDLESS_MIXING = "its kernels would multiply the streams by an identity matrix, and copy their gradient"


def identity_matrices(h_post: Tensor) -> Tensor:
    """fp32 `[..., n, n]`, for h_post of `[..., n]`."""
    n = h_post.shape[-1]
    return torch.eye(n, dtype=torch.float32, device=h_post.device).expand(*h_post.shape, n)
