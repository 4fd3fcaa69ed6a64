"""Differentiable collectives. Their sizes follow from shapes, so none reads a value or makes the host wait.

Each backward is the adjoint of its forward, and is a collective too. So the ranks differentiate the sum of their
losses, and every rank must keep each result in its graph, even one that it does not need.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def all_gather(x: Tensor, dim: int, group: Any) -> Tensor:
    """The ranks' tensors, which have one shape, joined along `dim` in the order of the ranks."""
    dim %= x.dim()
    stacked: Tensor = _AllGather.apply(x[None], group)  # type: ignore[no-untyped-call]
    return stacked.movedim(0, dim).flatten(dim, dim + 1)


def all_reduce(x: Tensor, group: Any) -> Tensor:
    """The sum of the ranks' tensors."""
    total: Tensor = _AllReduce.apply(x, group)  # type: ignore[no-untyped-call]
    return total


def all_to_all(x: Tensor, scatter_dim: int, gather_dim: int, group: Any) -> Tensor:
    """Rank r gets the r-th equal part along `scatter_dim` of every rank's tensor, joined along `gather_dim`."""
    ranks, scatter_dim, gather_dim = group.size(), scatter_dim % x.dim(), gather_dim % x.dim()
    if x.shape[scatter_dim] % ranks:
        raise ValueError(f"{ranks} ranks do not divide axis {scatter_dim} of a tensor of the shape {list(x.shape)}")
    parts = x.unflatten(scatter_dim, (ranks, -1)).movedim(scatter_dim, 0)
    return exchange(parts, [1] * ranks, [1] * ranks, group).movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1)


def halo(x: Tensor, dim: int, count: int, group: Any) -> Tensor:
    """The `count` entries that come before this rank's in `all_gather(x, dim, group)`, with zeros before the first."""
    if count < 0:
        raise ValueError(f"count must not be negative, not {count}")
    rank, ranks, length, rows = group.rank(), group.size(), x.shape[dim], x.movedim(dim, 0)

    def share(sender: int, receiver: int) -> int:
        return min(max(count - (receiver - sender - 1) * length, 0), length) if sender < receiver else 0

    sent, received = [share(rank, peer) for peer in range(ranks)], [share(peer, rank) for peer in range(ranks)]
    tail = rows[length - min(count, length) :]
    before = exchange(torch.cat([tail[len(tail) - size :] for size in sent]), sent, received, group)
    return torch.cat((before.new_zeros(count - len(before), *before.shape[1:]), before)).movedim(0, dim)


def exchange(x: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
    """Along the first axis, the next `sent[r]` entries go to rank r, and the next `received[r]` come from it."""
    result: Tensor = _Exchange.apply(x, list(sent), list(received), group)  # type: ignore[no-untyped-call]
    return result


def _run(name: str, x: Tensor, *arguments: Any, group: Any) -> Tensor:
    """`wait_tensor` orders the device's streams. torch's Python wrappers would return a subclass that kernels lack."""
    collectives = torch.ops._c10d_functional
    result: Tensor = collectives.wait_tensor(getattr(collectives, name)(x.contiguous(), *arguments, group.group_name))
    return result


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _run("all_gather_into_tensor", x, group.size(), group=group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _ReduceScatter.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _run("reduce_scatter_tensor", x, "sum", group.size(), group=group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllGather.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _run("all_reduce", x, "sum", group=group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_reduce(gradient, ctx.group), None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        return _run("all_to_all_single", x, received, sent, group=group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(gradient, *ctx.way_back), None, None, None
