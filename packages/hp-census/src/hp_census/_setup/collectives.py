"""Differentiable exchanges among the ranks of a group, made of torch's functional collectives.

A trace runs only the collectives' shape rules, so a group here is a name and a size, with no process group behind it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hp_census import _internals

_Send = Callable[[Tensor], Tensor]


class Group(NamedTuple):
    name: str
    size: int


class FakeProcessGroup(dist.ProcessGroup):
    """Such a group, for code that wants torch's class. It is not registered, so it leaves the caller's groups alone."""

    def __init__(self, group: Group, rank: int) -> None:
        super().__init__(rank, group.size)  # type: ignore[call-arg]
        self._name = group.name

    @property
    def group_name(self) -> Any:
        return self._name


def collective_name(operator: Any) -> str | None:
    """The name of a functional collective, such as `all_reduce`. None for any other operator."""
    return operator.overloadpacket.__name__ if operator.namespace == _internals.COLLECTIVES else None


class _Exchange(torch.autograd.Function):
    """Sends a tensor one way in the forward, and its gradient the other way in the backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, send: _Send, send_back: _Send) -> Tensor:
        ctx.send_back = send_back
        return send(tensor.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.send_back(gradient.contiguous()), None, None


def _exchange(tensor: Tensor, send: _Send, send_back: _Send) -> Tensor:
    return _Exchange.apply(tensor, send, send_back)  # type: ignore[no-untyped-call, no-any-return]


def all_to_all(tensor: Tensor, group: Group, received_rows: int | None = None) -> Tensor:
    """Deal the rows out to the group, and receive `received_rows` rows: by default as many as were sent."""
    sent, received = [len(tensor)], [received_rows or len(tensor)]
    deal = _internals.collectives.all_to_all_single
    return _exchange(
        tensor,
        lambda rows: deal(rows, received, sent, group.name),
        lambda rows: deal(rows, sent, received, group.name),
    )


def all_gather(tensor: Tensor, group: Group, *, sums_gradients: bool) -> Tensor:
    """`[N, ...]` to `[size * N, ...]`. The ranks' gradients are summed unless they are known to be equal."""
    rows = len(tensor)

    def send_back(gradient: Tensor) -> Any:
        if sums_gradients:
            return _internals.collectives.reduce_scatter_tensor(gradient, "sum", group.size, group.name)
        return gradient[:rows].clone()

    return _exchange(tensor, lambda part: _gathered(part, group), send_back)


def own_rows(tensor: Tensor, group: Group) -> Tensor:
    """This rank's share of the rows of a tensor that the whole group holds. The gradient is gathered."""
    rows = len(tensor)
    return _exchange(
        tensor, lambda whole: whole[: -(-rows // group.size)].clone(), lambda part: _gathered(part, group)[:rows]
    )


def _gathered(part: Tensor, group: Group) -> Tensor:
    return _internals.collectives.all_gather_into_tensor(part, group.size, group.name)  # type: ignore[no-any-return]
