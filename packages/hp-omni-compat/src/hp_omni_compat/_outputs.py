"""What Omni's operators return: the fake rules of the shim and of the back end. Every result is contiguous."""

import torch
from torch import Tensor

from hp_eager.precision import compute_dtype

Tensors2 = tuple[Tensor, Tensor]
Tensors3 = tuple[Tensor, Tensor, Tensor]
Tensors4 = tuple[Tensor, Tensor, Tensor, Tensor]
Tensors5 = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]
Tensors6 = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def wide(source: Tensor, *shape: int) -> Tensor:
    """fp32, or float64 beside float64."""
    return source.new_empty(shape, dtype=compute_dtype(source))


def omitted(source: Tensor, count: int) -> tuple[Tensor, ...]:
    """In the place of results that were not asked for."""
    return tuple(wide(source, 0) for _ in range(count))


def pre(x: Tensor, keep: bool) -> tuple[Tensor, ...]:
    """h_in, h_post, h_res and, for the backward, inv_rms, h_mix and h_pre."""
    *tokens, n, width = x.shape
    kept = (wide(x, *tokens), wide(x, *tokens, n * (n + 2)), wide(x, *tokens, n)) if keep else omitted(x, 3)
    return x.new_empty(*tokens, width), wide(x, *tokens, n), wide(x, *tokens, n, n), *kept


def pre_gradients(x: Tensor, phi: Tensor, alpha: Tensor) -> tuple[Tensor, ...]:
    """Of x, phi, alpha, bias and gamma."""
    return *like(x, phi, alpha), phi.new_empty(phi.shape[0]), phi.new_empty(x.shape[-2:])


def sinkhorn(x: Tensor, iters: int, keep: bool) -> tuple[Tensor, ...]:
    """The matrix and, for the backward, each step's result and divisors, with the token axes last."""
    *tokens, n, _ = x.shape
    kept = (wide(x, 2 * iters, n, n, *tokens), wide(x, 2 * iters, n, *tokens)) if keep else omitted(x, 2)
    return *like(x), *kept


def attention(query: Tensor, value: Tensor, keep: bool) -> tuple[Tensor, ...]:
    """The output, and the softmax's maximum and sum: `[1,T,N]` for TND and `[B,1,S,N]` for BSND."""
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1])
    kept = (wide(query, *shape), wide(query, *shape)) if keep else omitted(query, 2)
    return query.new_empty(*query.shape[:-1], value.shape[-1]), *kept


def indexer(query: Tensor, count: int, keep: bool) -> Tensors2:
    """The chosen positions and their scores."""
    shape = (*query.shape[:-2], 1, count)
    return query.new_empty(shape, dtype=torch.int32), query.new_empty(shape if keep else (0,))
