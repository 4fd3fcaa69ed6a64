"""Gives a contract its autograd formula. The backward gets only the tensors that the contract declares as saved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hp_census._internals import pytree


class Operand(NamedTuple):
    """The shape, dtype and device of an input, which a backward may use without the input being saved."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Derivative:
    """Describes a kernel's backward. `saves` names the saved arguments, and results as `result0`, `result1` and so on.

    `backward` gets one namespace: the saved tensors and the other arguments by name, the incoming gradients as `grad0`,
    `grad1` and so on, and `operands`, which describes each tensor argument. It returns a gradient for each name in
    `of`. Without `backward`, each input gets zeros.
    """

    saves: Sequence[str] | Callable[[Mapping[str, Any]], Sequence[str]]
    of: Sequence[str] = ()
    backward: Callable[[Any], Any] | None = None
    differentiable: int | None = 1  # How many of the leading results take a gradient. None means all.


def refused(reason: str) -> Derivative:
    """A derivative that raises an error. torch_npu would only warn, and leave the kernel's inputs untrained."""

    def backward(_: Any) -> None:
        raise RuntimeError(reason)

    return Derivative((), backward=backward, differentiable=None)


def with_derivative(name: str, run: Callable[..., Any], derivative: Derivative) -> Callable[..., Any]:
    """Make `run`, which takes its arguments by keyword, differentiable. Its autograd node is named after the kernel."""
    node: Any = type(name.title().replace("_", ""), (_Node,), {})

    def call(**arguments: Any) -> Any:
        inputs = [
            (key, leaf) for key, value in arguments.items() for leaf in pytree.tree_leaves(value) if _is_tensor(leaf)
        ]
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for _, tensor in inputs):
            return run(**arguments)
        forward = _Forward(name, run, derivative, arguments, [key for key, _ in inputs])
        results = node.apply(forward, *(tensor for _, tensor in inputs))
        return pytree.tree_unflatten(results, forward.structure)

    return call


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


@dataclass
class _Forward:
    """One call of a kernel, as `_Node.forward` receives it."""

    name: str
    run: Callable[..., Any]
    derivative: Derivative
    arguments: dict[str, Any]
    owners: list[str]  # For each input tensor, the name of the argument that it is or is a part of.
    structure: Any = None  # The pytree spec of the results, which the forward fills in.


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Forward, *inputs: Tensor) -> tuple[Any, ...]:
        results, call.structure = pytree.tree_flatten(call.run(**call.arguments))
        derivative = call.derivative
        names = derivative.saves(call.arguments) if callable(derivative.saves) else derivative.saves
        known = call.arguments | {f"result{position}": result for position, result in enumerate(results)}
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"the contract of {call.name} saves {unknown[0]}, but has only {len(results)} results")
        saved = [(name, leaf) for name in names for leaf in pytree.tree_leaves(known[name]) if _is_tensor(leaf)]
        # If a checkpoint stops its recomputation in this call, torch 2.7 leaves ctx and a saved result in a cycle.
        ctx.save_for_backward(*(tensor.detach() if name.startswith("result") else tensor for name, tensor in saved))
        ctx.saved_names = [name for name, _ in saved]
        # No tensor may be an attribute of ctx: it would outlive the backward, unseen by hooks and checkpoints.
        ctx.settings = dict.fromkeys(names) | {key: known[key] for key in call.arguments if key not in call.owners}
        ctx.operands = [Operand(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        ctx.owners, ctx.derivative = call.owners, derivative
        ctx.set_materialize_grads(False)
        if derivative.differentiable is not None:
            ctx.mark_non_differentiable(*filter(_is_tensor, results[derivative.differentiable :]))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))  # Reading them triggers a recompute.
        needed = ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in incoming):
            return (None,) * (1 + len(needed))
        if ctx.derivative.backward is None:
            return None, *(
                operand.zeros() if need else None for operand, need in zip(ctx.operands, needed, strict=True)
            )
        gradients = {f"grad{position}": gradient for position, gradient in enumerate(incoming)}
        operands = dict(zip(ctx.owners, ctx.operands, strict=True))
        with torch.no_grad():
            results = ctx.derivative.backward(SimpleNamespace(**ctx.settings | saved | gradients, operands=operands))
        by_name = dict(zip(ctx.derivative.of, [results] if _is_tensor(results) else results, strict=True))
        return None, *(by_name.get(owner) if need else None for owner, need in zip(ctx.owners, needed, strict=True))
