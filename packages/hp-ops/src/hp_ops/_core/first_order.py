"""Refusing a second derivative, where a backward is not itself differentiable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

Backward = Callable[..., Sequence[Tensor | None]]
_ADVICE = 'call the operator with backend="eager", or unfuse the model'


def first_order_only(backward: Backward) -> Backward:
    """A decorator for the backward of an autograd Function. Differentiating the gradients that it returns is an error.

    torch's `once_differentiable` raises only if the incoming gradient has a graph, and `torch.autograd.grad` walks
    past its error. Here the error lies on the path to the incoming gradients and to every saved tensor. So the
    Function must save each input that its gradients depend on, or a differentiable output.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *incoming: Tensor | None) -> Sequence[Tensor | None]:
        if is_compiling() or not torch.is_grad_enabled():
            return backward(ctx, *incoming)
        unpacked = _Unpacked(ctx)
        with torch.no_grad():
            gradients = backward(unpacked, *incoming)
        sources = [each for each in (*unpacked.saved_tensors, *incoming) if each is not None and each.requires_grad]
        refusing: Sequence[Tensor | None] = _Refuse.apply(ctx.name(), list(gradients), *sources)  # type: ignore[no-untyped-call]
        return refusing

    return guarded


def refuse_create_graph(result: object) -> None:
    """Make a backward through these outputs of a vendor's kernel an error, if it has `create_graph=True`.

    The vendor's backward may return gradients with no graph, whose own derivative would be taken for zero. A hook
    costs the host far less than a Function around every call, but cannot wait to see whether one is taken.
    """
    for output in result if isinstance(result, tuple) else (result,):
        node = output.grad_fn if isinstance(output, Tensor) else None
        if node is not None and not hasattr(node, "requires_no_graph"):  # A Function of ours may make the test itself.
            node.register_prehook(require_no_graph)


def require_no_graph(_: object = None) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"this back end has no second derivative, so it refuses create_graph=True: {_ADVICE}")


class _Unpacked:
    """A context whose saved tensors may be read twice, which activation checkpointing does not allow."""

    def __init__(self, ctx: Any) -> None:
        vars(self).update(_ctx=ctx, saved_tensors=ctx.saved_tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ctx, name, value)


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: str, gradients: list[Tensor | None], *sources: Tensor) -> tuple[Tensor | None, ...]:
        ctx.node = node
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor | None) -> None:
        raise RuntimeError(f"{ctx.node} has no second derivative: {_ADVICE}")
