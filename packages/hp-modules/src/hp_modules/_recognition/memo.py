"""Recognising each kind of module once, though a model holds a hundred of them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hp_modules._core.errors import LeftAlone
from hp_modules._core.function_copy import names_in
from hp_modules._core.fusion import find_fusion
from hp_modules._recognition.structure import shape_of

_Result = TypeVar("_Result")
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_NOT_SETTINGS = frozenset(
    [*vars(nn.Module()), "forward", "named_modules", "_replicate_for_data_parallel", "_hp_fusion", "_hp_restorer"]
) | {"__reduce_ex__", "_is_hf_initialized", "_kernel_funcs", "_kernel_repo", "_hf_hook", "_old_forward"}
_MAX_REMEMBERED = 512


def reachable_functions(root: object) -> list[FunctionType]:
    """The methods of a module, or a function, and every function outside torch that those can call by name."""
    found: dict[FunctionType, None] = {}
    pending = list(_functions_of(root))
    while pending:
        function = pending.pop()
        scope = function.__globals__
        if function in found or str(scope.get("__name__")).startswith(("torch.", "transformers.utils")):
            pending += [] if function in found else _functions_of(getattr(function, "__wrapped__", None))
            continue
        found[function] = None
        held = [cell.cell_contents for cell in function.__closure__ or ()]
        for value in (*held, *(scope.get(name) for name in sorted(names_in(function.__code__)))):
            pending += _functions_of(value)
    return list(found)


def _functions_of(value: object) -> Iterator[FunctionType]:
    if isinstance(value, nn.Module):
        for kind in type(value).__mro__[:-2]:
            yield from (item for name, item in vars(kind).items() if inspect.isfunction(item) and name != "__init__")
    elif isinstance(value, FunctionType):
        yield value


def remembered(recognise: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache a recogniser's result, or its refusal, by everything that decides what a module or function computes.

    That is its code, including helpers that may have been patched, the globals and class attributes that the code
    reads, its settings, and its parameters' shapes.
    """
    results: dict[object, tuple[Any, LeftAlone | None]] = {}

    @functools.wraps(recognise)
    def cached(*subjects: Any) -> _Result:
        key = _key(subjects)
        if key not in results:
            if len(results) >= _MAX_REMEMBERED:
                results.clear()
            try:
                results[key] = recognise(*subjects), None
            except LeftAlone as refusal:
                results[key] = None, LeftAlone(str(refusal))
        result, reason = results[key]
        if reason is not None:
            raise LeftAlone(str(reason))
        return result  # type: ignore[no-any-return]

    return cached


def _key(value: Any, depth: int = 0) -> object:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, torch.jit.ScriptModule):  # No trial runs its code.
        return type(value)
    if isinstance(value, nn.Module):
        fusion = find_fusion(value)
        state = vars(value) | (fusion.stock_attributes if fusion else {})
        functions = tuple(reachable_functions(value))
        # Unless the code reads it, `layer_idx` must not make every layer a case of its own.
        named = set[str]().union(*(names_in(function.__code__) for function in functions))
        settings = tuple(
            (name, _key(item, 1))
            for name, item in state.items()
            if name not in _NOT_SETTINGS and (name in named or name != "layer_idx")
        )
        parts = tuple(
            (name, _key(part)) for table in (value._parameters, value._modules) for name, part in table.items()
        )
        shared = tuple(_attributes_key(kind, named) for kind in type(value).__mro__[:-2])
        return type(value), _code_key(functions), shared, settings, parts, tuple(value._buffers)
    if isinstance(value, Tensor):
        return tuple(shape_of(value))
    if isinstance(value, (FunctionType, MethodType)):
        function = getattr(value, "__func__", value)
        return _code_key(reachable_functions(function)) or function
    if isinstance(value, functools.partial):
        return _key(value.func), _key(value.args, 1), _key(value.keywords, 1)
    if depth < 3 and isinstance(value, (list, tuple)):
        return tuple(_key(item, depth + 1) for item in value)
    if depth < 3 and (isinstance(value, dict) or hasattr(value, "__dict__")):  # A config is known by its values.
        items = value if isinstance(value, dict) else vars(value)
        return type(value), tuple((name, _key(item, depth + 1)) for name, item in items.items())
    return value if inspect.isbuiltin(value) else type(value)


def _code_key(functions: Iterable[FunctionType]) -> tuple[object, ...]:
    """The functions, and the present values of the globals and closure variables that they read."""
    key: list[object] = []
    for function in functions:
        names, scope = names_in(function.__code__), function.__globals__
        key.append(function)
        for value in (
            *(cell.cell_contents for cell in function.__closure__ or ()),
            *(scope[name] for name in names if name in scope),
        ):
            key += _value_key(value), _attributes_key(value, names)
    return tuple(key)


def _attributes_key(holder: object, names: Set[str]) -> tuple[object, ...]:
    """Those attributes of a class, a Python module or another object that the code names."""
    attributes = getattr(holder, "__dict__", None) or {}
    return tuple([(name, _value_key(attributes[name])) for name in attributes.keys() & names])


def _value_key(value: object, nested: bool = False) -> object:
    """A function is known by identity here. Following it could loop, as when it reads a table that lists it."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if callable(value) and isinstance(value, Hashable) and not isinstance(value, nn.Module):
        return value
    if isinstance(value, dict) and not nested:
        return tuple((name, _value_key(item, nested=True)) for name, item in value.items())
    if isinstance(value, (list, tuple)) and not nested:
        return tuple(_value_key(item, nested=True) for item in value)
    return type(value)
