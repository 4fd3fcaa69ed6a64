"""Collecting the reads of one run of a factory."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from torch import nn

from hp_modules._core.function_copy import globals_in, names_in, wrapped_by
from hp_modules._core.reads import Absent, Guard, Place, Read, guard_of
from hp_modules._recognition.structure import class_forward

_LIBRARIES = ("torch", "transformers", "kernels", "accelerate", "hp_modules", "hp_ops", "hp_eager")
# Each entry has some reads, and the module at which those with no root start.
_Collected = list[tuple[nn.Module | None, tuple[Read, ...]]]
_collected: ContextVar[_Collected | None] = ContextVar("collected", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[None]:
    """Collect reads for `guard_for`. An error hands them to the block outside, whose guard then covers the refusal."""
    outer = _collected.get()
    inner: _Collected = []
    token = _collected.set(inner)
    try:
        yield
    except Exception:
        if outer is not None:
            outer += inner
        raise
    finally:
        _collected.reset(token)


def note_reads(subject: object, reads: Iterable[Read]) -> None:
    collected = _collected.get()
    if collected is not None:
        collected.append((subject if isinstance(subject, nn.Module) else None, tuple(reads)))


def depend_on(holder: object, *paths: str) -> None:
    """Have the running factory run again if one of these attributes changes, appears or goes.

    `holder` is the factory's module, a module inside it, or an object that all modules share.
    """
    for path in paths:
        place, value = Place() if isinstance(holder, nn.Module) else Place.at(holder), holder
        for name in path.split("."):
            place, value = place.then("attribute", name), getattr(value, name, Absent)
        note_reads(holder, [Read.of(place, value)])


def depend_on_code(code: object) -> None:
    """Have the running factory run again if this function, or this module's forward, or a helper of it is patched."""
    reads: list[Read] = []
    if isinstance(code, nn.Module):
        _add_method(code, "forward", reads, set())
    else:
        _add_function(code, None, reads, set())
    note_reads(code, reads)


def guard_for(module: nn.Module) -> Guard:
    """A guard over the module's code, and over all that has been collected for it and the modules inside it."""
    reads: list[Read] = []
    _add_method(module, "forward", reads, set())
    for subject, noted in _collected.get() or ():
        path = "" if subject is None else next((name for name, part in module.named_modules() if part is subject), None)
        if path is not None:
            prefix = tuple(("attribute", name) for name in path.split(".") if name)
            for read in noted:
                reads.append(read if read.place.root else read._replace(place=Place(None, prefix + read.place.steps)))
    return guard_of(reads)


def beneath_kernel(function: Any) -> Any:
    """`kernels` turns a function into a module whose forward holds it in a closure. Anything else is returned as is."""
    forward = class_forward(function) if isinstance(function, nn.Module) else None
    if isinstance(forward, FunctionType) and package_of(forward) == "kernels":
        cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
        return cells["func"].cell_contents if "func" in cells else function
    return function


def package_of(function: object) -> str:
    """`functools.wraps` copies `__module__` to a patch, but not the globals."""
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def _add_method(module: nn.Module, name: str, reads: list[Read], seen: set[object]) -> None:
    method = getattr(type(module), name)
    reads.append(Read.of(Place().then("type").then("attribute", name), method))
    _add_function(method, module, reads, seen)


def _add_function(function: Any, module: nn.Module | None, reads: list[Read], seen: set[object]) -> None:
    """A library's function in another file is known by identity alone, because following it would reach most of it."""
    is_first, function = not seen, beneath_kernel(function)
    while (inner := wrapped_by(function)) is not None:
        function = beneath_kernel(inner)
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    scope = function.__globals__
    for name in ("__code__", "__defaults__", "__kwdefaults__") if is_first else ("__code__",):
        reads.append(Read.of(Place.at(function).then("attribute", name), getattr(function, name)))
    for name in globals_in(function.__code__):
        value = scope.get(name, Absent)
        if is_first or (callable(value) and value is not Absent):  # A copy of the first holds all of its globals.
            reads.append(Read.of(Place.at(scope).then("item", name), value))
        helper = beneath_kernel(value)
        while isinstance(helper, FunctionType) and helper.__globals__ is not scope and wrapped_by(helper):
            helper = beneath_kernel(wrapped_by(helper))
        if isinstance(helper, FunctionType) and (helper.__globals__ is scope or package_of(helper) not in _LIBRARIES):
            _add_function(helper, None, reads, seen)
    for name in sorted(names_in(function.__code__)) if module is not None else ():
        if not hasattr(nn.Module, name) and isinstance(getattr(type(module), name, None), FunctionType):
            if name not in vars(module):
                reads.append(Read(Place(), "lacks", name))
            _add_method(module, name, reads, seen)  # type: ignore[arg-type]
