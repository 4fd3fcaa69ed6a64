"""The causal convolution on one rank's stretch of each row, with the few tokens before it fetched from other ranks."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hp_ops._ops.causal_filter import op
from hp_ops._parallel.exchanges import halo


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: ProcessGroup,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """This rank's stretch of what `hp_ops.causal_conv1d` gives for the ranks' stretches, joined in rank order.

    x is `[B, S, H]`, with the same S on all N ranks, which may be less than the filter's width. cu_seqlens is the whole
    batch's: it counts through the B rows of `N * S` tokens, joined end to end. Returns x's shape and dtype.
    Saves only a copy of x with those tokens before it.
    """
    if x.dim() != 3 or weight.dim() != 2:
        raise ValueError(f"x must be [B, S, H] and weight [K, H], not {list(x.shape)} and {list(weight.shape)}")
    reach = len(weight) - 1
    tokens = torch.cat([halo(x, 1, reach, group), x], 1) if reach else x
    shape = tokens.shape
    if cu_seqlens is not None:
        cu_seqlens = _within(cu_seqlens, group.size() * x.shape[1], group.rank() * x.shape[1] - reach, shape[1])
        tokens = tokens.flatten(0, 1)[None]
    out = op.causal_conv1d(tokens, weight, bias, activation=activation, cu_seqlens=cu_seqlens, backend=backend)
    return out.reshape(shape)[:, reach:]


def _within(cu_seqlens: Tensor, length: int, first: int, count: int) -> Tensor:
    """The boundaries once each row of `length` is cut to `count` tokens from `first` on. Other samples are empty."""
    rows, places = cu_seqlens // length, cu_seqlens % length
    return rows * count + torch.where(places == 0, 0, (places - first).clamp(0, count))
