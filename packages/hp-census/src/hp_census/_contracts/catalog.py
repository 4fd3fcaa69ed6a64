"""Defines contracts as operators of torch's dispatcher, so that a dispatch mode sees one call for each kernel.

Contracts have namespaces of their own, because an operator cannot be defined twice and the vendor's may exist already.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hp_census import _internals
from hp_census._contracts.derivative import Derivative, refused, with_derivative

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

ATTENTION_CONTRACTS: set[Any] = set()  # The overloads, of those defined so far, that were added with attention=True.


class _Contract(NamedTuple):
    schema: str
    rule: Callable[..., Any]
    derivative: Derivative | None
    attention: bool


class Catalog:
    """The contracts of one vendor library, as attributes. Each is defined in the dispatcher when it is first used."""

    def __init__(self, namespace: str, owner: str) -> None:
        self.owner = owner  # What error messages call the library.
        self.contracts: dict[str, list[_Contract]] = {}  # Each kernel has one contract for each of its overloads.
        self._library = torch.library.Library(namespace, "FRAGMENT")

    def add(
        self, schema: str, derivative: Derivative | None = None, attention: bool = False
    ) -> Callable[[_Rule], _Rule]:
        """Add the decorated function as a kernel's contract. It gets every argument by keyword, and allocates results.

        `attention` declares a fused attention, whose results selective recomputation keeps.
        """

        def register(rule: _Rule) -> _Rule:
            name = _internals.parse_schema(schema).name
            self.contracts.setdefault(name, []).append(_Contract(schema, rule, derivative, attention))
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
        schema = _internals.parse_schema(contract.schema)
        overload = getattr(operator, schema.overload_name or "default")
        self._library.impl(overload, _by_keyword(schema, contract.rule), "CompositeExplicitAutograd")
        if contract.attention:
            ATTENTION_CONTRACTS.add(overload)
        if schema.is_mutable:
            return

        def below_autograd(**arguments: Any) -> Any:
            with _internals.below_autograd():
                return overload(**arguments)

        advice = "call it inside a torch.autograd.Function, or under no_grad"
        derivative = contract.derivative or refused(f"{schema.name} has no derivative in {self.owner}: {advice}")
        differentiable = with_derivative(schema.name, below_autograd, derivative)
        self._library.impl(overload, _by_keyword(schema, differentiable), "Autograd")


def _by_keyword(schema: torch.FunctionSchema, function: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `function` to the dispatcher, which passes arguments by position and omits those with default values."""
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments if argument.has_default_value()}
    return lambda *args, **kwargs: function(**defaults | dict(zip(names, args, strict=False)) | kwargs)


def tensors(count: int) -> str:
    """The return type, in a schema, of `count` tensors."""
    return f"({', '.join(['Tensor'] * count)})"


def like(tensor: Tensor) -> Tensor:
    """A contiguous result of the tensor's shape. It holds zeros, which are safe as indices and equal in every run."""
    return tensor.new_zeros(tensor.shape)


def alike(*sources: Tensor | None) -> tuple[Tensor | None, ...]:
    """`like` for each of several optional tensors."""
    return tuple(None if source is None else like(source) for source in sources)


def fp32(source: Tensor, *shape: int) -> Tensor:
    return source.new_zeros(shape, dtype=torch.float32)


def require(condition: bool, kernel: str, what: str) -> None:
    if not condition:
        raise ValueError(f"{kernel} needs {what}")


def require_half(kernel: str, **operands: Tensor) -> None:
    dtypes = {tensor.dtype for tensor in operands.values()}
    what = f"{' and '.join(operands)} in fp16 or in bf16, not {' and '.join(sorted(map(str, dtypes)))}"
    require(dtypes in ({torch.float16}, {torch.bfloat16}), kernel, what)
