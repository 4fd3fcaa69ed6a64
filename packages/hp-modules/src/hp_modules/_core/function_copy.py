"""Running a class's own forward with some of its globals replaced, for one instance and with no patching."""

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from hp_modules._core.errors import LeftAlone


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code names, in its lambdas and comprehensions too."""
    return frozenset(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.lru_cache(maxsize=1024)
def globals_in(code: CodeType, opnames: tuple[str, ...] = ("LOAD_GLOBAL",)) -> tuple[str, ...]:
    """The globals and builtins that the code loads, in its lambdas and comprehensions too."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname in opnames}
    inner = (globals_in(each, opnames) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(sorted(names.union(*inner)))


def wrapped_by(function: Any) -> Any:
    """The function that a decorator wraps, or None. One decorator of Transformers 5.13 and 5.14 does not say which."""
    if getattr(function, "__qualname__", "").startswith("force_accelerate_hooks."):
        return inspect.getclosurevars(function).nonlocals.get("forward_func")
    return getattr(function, "__wrapped__", None)


def unwrap(function: Any) -> Any:
    inner = wrapped_by(function)
    return function if inner is None else unwrap(inner)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function if hasattr(function, "__signature__") else unwrap(function))


def used_globals(function: Callable[..., Any]) -> dict[str, Any]:
    """The globals that the function beneath the decorators refers to, by name."""
    inner = unwrap(function)
    if not inspect.isfunction(inner):
        return {}
    return {name: inner.__globals__[name] for name in sorted(names_in(inner.__code__)) if name in inner.__globals__}


def with_globals(function: Any, overrides: Mapping[str, object]) -> Callable[..., Any]:
    """A private copy of `function`, decorators included, that sees `overrides` in place of those globals.

    The copy keeps the present values of the other globals. A fusion's guard has it made again when one changes.
    """
    inner, closure, scope = wrapped_by(function), function.__closure__, function.__globals__
    if inner is None:
        code = function.__code__
        if globals_in(code, ("STORE_GLOBAL", "DELETE_GLOBAL")) or "globals" in globals_in(code):
            raise LeftAlone(f"{function.__qualname__} may assign a global, which a copy of it cannot do")
        # If the copy's globals had a `__name__`, torch.compile would read those of the real module of that name.
        # The other globals of a training script include its model, which a cached copy must not keep alive.
        kept = {*names_in(code), "__builtins__", "__file__", "__package__", "__spec__"} - {"__name__"}
        scope = {name: scope[name] for name in kept if name in scope} | dict(overrides)
    elif any(cell.cell_contents is inner for cell in closure or ()):
        # A decorator holds the function that it wraps in a closure cell, so the copy gets a cell of its own.
        rebound = CellType(with_globals(inner, overrides))
        closure = tuple(rebound if cell.cell_contents is inner else cell for cell in closure)
    else:
        raise LeftAlone(f"{function.__qualname__} has a decorator that cannot be copied")
    # torch.compile tells functions apart by their code objects, so the copy gets its own.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
