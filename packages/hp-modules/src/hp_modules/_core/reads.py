"""What a factory's decision rests on, and the guard that compares those values at every call.

A guard is generated as straight-line Python. That is quick, and torch.compile traces it and so watches the same values.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from hp_modules._core.zero3 import is_zero3_linear
from hp_ops.backends import constant_when_compiled


class Absent:
    """Stands for the value of an attribute, a key or a global that does not exist."""


_SCALARS = (bool, int, float, str, bytes, type(None), type(...), torch.dtype, torch.memory_format)
# Copies of a module share these, so they are compared by identity.
_DEFINITIONS = (FunctionType, BuiltinFunctionType, type, ModuleType)
_STEPS = {
    "attribute": "getattr({holder}, {key!r}, Absent)",
    "item": "{holder}.get({key!r}, Absent)",
    "type": "type({holder})",
}
_TESTS = {
    "is": "{value} is {expected}",
    "is linear": "{value} is {expected} or is_zero3_linear({value})",
    "equals": "type({value}) is {kind} and {value} == {expected}",
    "has items": "isinstance({value}, (list, tuple)) and tuple({value}) == {expected}",
    "has pairs": "type({value}) is {kind} and tuple({value}.items()) == {expected}",
    # The lookup makes torch.compile watch the instance for that name.
    "lacks": "{expected} not in {value}.__dict__ and getattr({value}, {expected}) is not None",
    "has type": "type({value}) is {kind}",
    "is module": "isinstance({value}, Module)",
    "is bound": "getattr({value}, '__self__', Absent) is {holder}",
}
# torch.compile cannot trace these attributes of a function. They are compared once, while it compiles.
_UNTRACED = ("__code__", "__defaults__", "__kwdefaults__", "cell_contents", "fget")


def is_constant(value: object) -> bool:
    """Whether the value cannot change, and equals itself."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in _SCALARS and value == value


@dataclass(frozen=True, eq=False)
class Same:
    """Holds any object, and compares it by identity."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class Place(NamedTuple):
    """Where a value is found. It starts at an object, or with no `root` at the module that the guard is given."""

    root: Same | None = None
    steps: tuple[tuple[str, Hashable], ...] = ()

    @classmethod
    def at(cls, root: object) -> "Place":
        return cls(Same(root))

    def then(self, step: str, key: Hashable = None) -> "Place":
        return Place(self.root, (*self.steps, (step, key)))


class Read(NamedTuple):
    place: Place
    test: str  # a key of `_TESTS`
    expected: Hashable = None
    kind: type | None = None

    @classmethod
    def of(cls, place: Place, value: object) -> "Read":
        """An object of the module's own is known only by its type, because a deep copy has another."""
        if is_constant(value):
            return cls(place, "equals", value, type(value))
        if place.root is not None or isinstance(value, _DEFINITIONS):
            return cls(place, "is linear" if value is torch._C._nn.linear else "is", Same(value))
        return cls(place, "has type", kind=type(value))


@dataclass(frozen=True)
class Guard:
    reads: tuple[Read, ...]
    holds: Callable[[nn.Module], bool] = field(compare=False)  # whether all of them are as they were

    def describe_change(self, module: nn.Module) -> str:
        """Name the first read that is not as it was."""
        for read in self.reads:
            if not _function("holds", "module", [read], lambda: True)(module):
                keys = [key for _, key in read.place.steps if key is not None]
                name = read.expected if read.test == "lacks" else keys[-1] if keys else "class"
                is_code = (
                    isinstance(read.expected, Same) and callable(read.expected.value) and read.expected != Same(Absent)
                )
                return f"its {name} was {'patched' if is_code else 'changed'}"
        return "it was changed"


def guard_of(reads: Iterable[Read]) -> Guard:
    """Equal modules get the same guard, so that they can share compiled code."""
    return _guard_of(tuple(dict.fromkeys(reads)))


@functools.lru_cache(maxsize=256)
def _guard_of(reads: tuple[Read, ...]) -> Guard:
    untraced = [read for read in reads if read.place.root and any(key in _UNTRACED for _, key in read.place.steps)]
    rest = constant_when_compiled(_function("definitions_hold", "", untraced, lambda: True))
    return Guard(reads, _function("holds", "module", [read for read in reads if read not in untraced], rest))


def _function(name: str, parameter: str, reads: Iterable[Read], rest: Callable[[], bool]) -> Callable[..., bool]:
    """A function that returns False at the first read that has changed, and otherwise `rest()`."""
    scope: dict[str, Any] = {"Absent": Absent, "Module": nn.Module, "is_zero3_linear": is_zero3_linear, "rest": rest}
    lines, variables = [f"def {name}({parameter}):"], {Place(): parameter}

    def name_of(value: object) -> str:
        if value is None:
            return "None"
        # With dynamic shapes torch.compile makes a global float symbolic, and fails if two checkpoints share it.
        if type(value) is float and math.isfinite(value):
            return repr(value)
        scope[given := f"given_{len(scope)}"] = value.value if isinstance(value, Same) else value
        return given

    def variable(place: Place) -> str:
        if place not in variables and not place.steps:
            variables[place] = name_of(place.root)
        elif place not in variables:
            holder, (step, key) = variable(Place(place.root, place.steps[:-1])), place.steps[-1]
            variables[place] = f"value_{len(variables)}"
            lines.append(f"{variables[place]} = {_STEPS[step].format(holder=holder, key=key)}")
        return variables[place]

    for place, test, expected, kind in reads:
        holder, value = variable(Place(place.root, place.steps[:-1])), variable(place)
        template = _TESTS["is" if kind is type(None) else test]
        condition = template.format(value=value, holder=holder, expected=name_of(expected), kind=name_of(kind))
        lines.append(f"if not ({condition}): return False")
    exec(compile("\n    ".join([*lines, "return rest()"]), "<guard>", "exec"), scope)
    function: Callable[..., bool] = scope[name]
    return function
