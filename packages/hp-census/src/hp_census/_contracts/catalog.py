"""Contracts as operators of torch's dispatcher, so that a dispatch mode or a checkpoint policy sees one call a kernel.

They live in namespaces of their own. An operator cannot be defined twice, and the vendor's may be there already.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hp_census._contracts.derivative import Derivative, refused, with_derivative

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class _Contract(NamedTuple):
    schema: str
    rule: Callable[..., Any]
    derivative: Derivative | None


class Catalog:
    """A library's contracts, each an attribute. One is defined in the dispatcher when it is first asked for."""

    def __init__(self, namespace: str, owner: str) -> None:
        self.owner = owner  # for messages
        self.contracts: dict[str, list[_Contract]] = {}  # one for each overload
        self._library = torch.library.Library(namespace, "FRAGMENT")

    def add(self, schema: str, derivative: Derivative | None = None) -> Callable[[_Rule], _Rule]:
        """The decorated function gets every argument by keyword, and allocates the results."""

        def register(rule: _Rule) -> _Rule:
            name = torch._C.parse_schema(schema).name
            self.contracts.setdefault(name, []).append(_Contract(schema, rule, derivative))
            return rule

        return register

    def __getattr__(self, name: str) -> Any:
        if name not in self.contracts:
            raise AttributeError(f"{self.owner} has no {name}")
        for contract in self.contracts[name]:
            self._library.define(contract.schema)
        operator = getattr(getattr(torch.ops, self._library.ns), name)
        for contract in self.contracts[name]:
            self._implement(operator, contract)
        setattr(self, name, operator)
        return operator

    def _implement(self, operator: Any, contract: _Contract) -> None:
        schema = torch._C.parse_schema(contract.schema)
        overload = getattr(operator, schema.overload_name or "default")
        self._library.impl(overload, _by_keyword(schema, contract.rule), "CompositeExplicitAutograd")
        if schema.is_mutable:
            return

        def below_autograd(**arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return overload(**arguments)

        advice = "call it inside a torch.autograd.Function, or under no_grad"
        derivative = contract.derivative or refused(f"{schema.name} has no derivative in {self.owner}: {advice}")
        differentiable = with_derivative(schema.name, below_autograd, derivative)
        self._library.impl(overload, _by_keyword(schema, differentiable), "Autograd")


def _by_keyword(schema: torch.FunctionSchema, function: Callable[..., Any]) -> Callable[..., Any]:
    """The dispatcher passes arguments by position, and leaves out those that have their default."""
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments if argument.has_default_value()}
    return lambda *args, **kwargs: function(**defaults | dict(zip(names, args, strict=False)) | kwargs)


def tensors(count: int) -> str:
    """A schema's results."""
    return f"({', '.join(['Tensor'] * count)})"


def like(tensor: Tensor) -> Tensor:
    """A contiguous result. Real ones are zeros, which are safe as indices and the same in every run."""
    return tensor.new_zeros(tensor.shape)


def alike(*sources: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if source is None else like(source) for source in sources)


def fp32(source: Tensor, *shape: int) -> Tensor:
    return source.new_zeros(shape, dtype=torch.float32)


def require(condition: bool, kernel: str, what: str) -> None:
    if not condition:
        raise ValueError(f"{kernel} needs {what}")
