"""Recognising the modules that we know, without importing their libraries."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torch import nn

from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.function_copy import used_globals

# A subclass may redefine these and still compute the same function.
_HARMLESS_OVERRIDES = ("__init__", "extra_repr", "reset_parameters")
# Where Transformers' functions, and the decorators that it puts on them, are written.
_STOCK_PACKAGES = ("transformers", "kernels", "torch")


def transformers_classes(suffix: str, *model_types: str) -> list[str]:
    """Qualified names: ("MLP", "qwen3_5_moe") is `Qwen3_5MoeMLP` in that model type's modeling file."""
    names = []
    for model_type in model_types:
        prefix = "".join(f"_{part}" if part.isdigit() else part.capitalize() for part in model_type.split("_"))
        names.append(f"transformers.models.{model_type}.modeling_{model_type}.{prefix}{suffix}")
    return names


def qualified_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def known_base(module: nn.Module, classes: Collection[str]) -> type | None:
    """The nearest of the module's classes whose qualified name is listed."""
    return next((base for base in type(module).__mro__ if qualified_name(base) in classes), None)


def is_one_of(classes: Collection[str]) -> Callable[[nn.Module], bool]:
    return lambda module: known_base(module, classes) is not None


def require_known(module: nn.Module, classes: Collection[str]) -> str:
    """The listed name of the module's class, provided that the module still runs that class's code."""
    base = known_base(module, classes)
    if base is None:
        raise UnknownModule(f"{qualified_name(type(module))} is not a class that it knows")
    for name, method in vars(base).items():
        if not inspect.isfunction(method) or name in _HARMLESS_OVERRIDES:
            continue
        if not is_stock_code(method):
            raise LeftAlone(f"something else has patched {base.__name__}.{name}")
        # A decoder layer's forward is wrapped again in each subclass, such as the one that FSDP makes.
        inherited = inspect.getattr_static(type(module), name)
        if method not in _wrapping(inherited) or not is_stock_code(inherited):
            raise LeftAlone(f"its class {type(module).__name__} overrides {name}")
        if name != "forward" and name in vars(module):
            raise LeftAlone(f"something else has replaced its {name}")
    return qualified_name(base)


def require_known_child(module: nn.Module, name: str, classes: Collection[str]) -> type:
    """The class of a child whose work a fused forward will do in its place."""
    child = module.get_submodule(name)
    try:
        require_known(child, classes)
    except (LeftAlone, UnknownModule) as refusal:
        raise LeftAlone(f"its {name} is not the stock one: {refusal}") from refusal
    return type(child)


def require_same_arguments(module: nn.Module, fused: Callable[..., Any]) -> None:
    """The module's forward must name its arguments after the hidden states as `fused` does."""
    theirs, ours = (list(inspect.signature(call).parameters)[2:] for call in (type(module).forward, fused))
    if theirs != ours:
        raise LeftAlone(f"its forward takes {', '.join(theirs)} in this release of Transformers")


def require_stock_globals(module: nn.Module, names: Collection[str]) -> None:
    """The forward must use at least one of these globals, and none that it uses may have been patched."""
    forward = type(module).forward
    scope, used = inspect.unwrap(forward).__globals__, used_globals(forward).keys() & names
    if not used:
        raise LeftAlone(f"its forward does not use {' or '.join(names)} in this release of Transformers")
    for name in sorted(used):
        if not is_stock_code(scope[name]):
            raise LeftAlone(f"something else has patched {name} in {scope['__name__']}")


def is_stock_code(function: object) -> bool:
    return all(_written_in(layer).partition(".")[0] in _STOCK_PACKAGES for layer in _wrapping(function))


def _wrapping(function: object) -> Iterator[object]:
    """The function, then each that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _written_in(function: object) -> str:
    # `functools.wraps` copies `__module__` to a patch, but not the globals.
    return str(function.__globals__.get("__name__")) if inspect.isfunction(function) else type(function).__module__
