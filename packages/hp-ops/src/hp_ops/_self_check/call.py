"""Describes a call by its shapes and options, so that the description holds none of the caller's objects."""

from typing import Any

import torch
from torch import Tensor

from hp_ops._core.compiling import constant_when_compiled
from hp_ops._self_check.operand import Operand

Description = tuple[tuple[str, Any], ...]


class OneRank:
    """Stands for a caller's `reduce_sum` or `tp_context`, which would start a collective."""

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor

    reduce_sum = __call__

    def __repr__(self) -> str:
        return "OneRank()"


_ONE_RANK = OneRank()
_traced: dict[str, Any] = {}


def _concrete(value: Any) -> Any:
    """A symbol's value in the call that is being traced. Reading it this way adds no guard to the graph."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    return 2 if value.node.hint is None else value.node.hint  # A size that depends on data has no hint.


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        shape, strides = (tuple(map(_concrete, sizes)) for sizes in (value.shape, value.stride()))
        return Operand(shape, strides, value.dtype, value.requires_grad and torch.is_grad_enabled())
    value = _concrete(value)
    return _ONE_RANK if callable(value) or hasattr(value, "reduce_sum") else value


def describe(arguments: dict[str, Any]) -> Description:
    return tuple((name, _describe(value)) for name, value in arguments.items())


def show_to_compiler(arguments: dict[str, Any]) -> None:
    """While Dynamo traces a call, leave its description for `traced_description`.

    A function that Dynamo treats as constant takes no symbolic size, and making sizes constant would recompile the
    graph for every length. `comptime` sees them without that.
    """
    from torch._dynamo.comptime import comptime

    _forget_traced()
    for name, value in arguments.items():
        if value is None or isinstance(value, (Tensor, bool, int, float, str)) or _is_names(value):
            comptime(_note_local_value)
        else:
            _note_callback(name)


def _is_names(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, str) for each in value)


@constant_when_compiled
def _forget_traced() -> None:
    _traced.clear()


@constant_when_compiled
def _note_callback(name: str) -> None:
    _traced[name] = _ONE_RANK


def _note_local_value(context: Any) -> None:
    value = context.get_local("value")
    known = value.as_python_constant() if value.is_python_constant() else value.as_fake()
    _traced[context.get_local("name").as_python_constant()] = _describe(known)


def traced_description() -> Description:
    return tuple(_traced.items())
