"""Recognising the modules that we know, without importing their libraries, and running their own code."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn

from hp_modules._hub_kernels import is_hub_forward

# A subclass may redefine these and still compute the same function.
_HARMLESS_OVERRIDES = ("__init__", "extra_repr", "reset_parameters")
# Where Transformers' functions, and the decorators that it puts on them, are written.
_STOCK_PACKAGES = ("transformers", "kernels", "torch")


class UnknownModule(TypeError):
    """The factory is not for this kind of module. A plan that asks for it fails."""


class LeftAlone(TypeError):
    """The right kind of module, but not known to compute the same function. `fuse` and plans report it and go on."""


class NothingToReplace(LeftAlone):
    """Only some modules of its class have work for the factory. No report lists the others."""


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
    """Those after the first, whose name may differ."""
    theirs, ours = (list(inspect.signature(call).parameters)[2:] for call in (type(module).forward, fused))
    if theirs != ours:
        raise LeftAlone(f"its forward takes {', '.join(theirs)} in this release of Transformers")


def require_stock_globals(module: nn.Module, names: Collection[str]) -> None:
    """The forward uses one of these at least, and they are Transformers' own."""
    forward = type(module).forward
    scope, used = inspect.unwrap(forward).__globals__, global_names(forward).intersection(names)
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


def runs_class_forward(module: nn.Module, attribute: str = "forward") -> bool:
    """The instance has no forward of its own, or its class's, as removing a wrapper leaves it, or a hub kernel."""
    if attribute not in module.__dict__:
        return True
    own = module.__dict__[attribute]
    if getattr(own, "__self__", None) is not module:
        return False
    return own.__func__ is type(module).forward or is_hub_forward(module, own)


def call_stock(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's unfused forward. Its children stay as they are."""
    return type(module).forward(module, *args, **kwargs)


def global_names(function: Callable[..., Any]) -> set[str]:
    """The globals that a function refers to, beneath its decorators."""
    inner = inspect.unwrap(function)
    return set(inner.__code__.co_names) & set(inner.__globals__)


def globals_now(function: Callable[..., Any]) -> tuple[int, ...]:
    """Changes when someone patches a global that the function refers to."""
    scope = inspect.unwrap(function).__globals__
    return tuple(id(scope[name]) for name in sorted(global_names(function)))


def with_globals(function: Any, overrides: Mapping[str, object]) -> Callable[..., Any]:
    """A private copy of `function`, decorators included, that sees `overrides` in place of those globals."""
    inner, closure, scope = getattr(function, "__wrapped__", None), function.__closure__, function.__globals__
    if inner is None:
        # Given `__name__`, torch.compile would read the globals of the module of that name instead.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | dict(overrides)
    elif any(cell.cell_contents is inner for cell in closure or ()):
        rebound = CellType(with_globals(inner, overrides))
        closure = tuple(rebound if cell.cell_contents is inner else cell for cell in closure)
    else:
        raise LeftAlone(f"{function.__qualname__} has a decorator that cannot be copied")
    # torch.compile tells functions apart by their code objects, so the copy gets its own.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
