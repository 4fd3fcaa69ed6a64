"""What makes a function a factory, and the registry of our own."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import nn

from hp_modules._core.dependencies import collecting
from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.fusion import require_not_skipped
from hp_ops.backends import backend_for

Context = Mapping[str, Any] | None
Factory = Callable[..., nn.Module]
_Factory = TypeVar("_Factory", bound=Callable[..., Any])

_MARK = "_hp_module_replacement"
PROTOCOL = ("module", "module_fqn", "context")


def module_replacement(factory: _Factory) -> _Factory:
    """Mark a function, or a class, as a factory that plans may name.

    It takes `module`, `module_fqn` and `context` by keyword, and any options of its own, but no `**kwargs`. It
    returns the module to use instead, which must hold the same Parameters under the same names.
    """
    if not callable(factory):
        raise TypeError(f"@module_replacement goes on a function or a class, not {factory!r}")
    parameters = signature_of(factory).parameters
    name = getattr(factory, "__name__", repr(factory))
    for required in PROTOCOL:
        if required not in parameters or parameters[required].kind is inspect.Parameter.POSITIONAL_ONLY:
            raise TypeError(f"{name} must take the keyword argument {required!r} to be a module replacement")
    if any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values()):
        raise TypeError(f"{name} must not take **kwargs, which would hide a misspelt option in a plan")
    setattr(factory, _MARK, True)
    return factory


def is_factory(candidate: object) -> bool:
    return getattr(candidate, "__dict__", {}).get(_MARK) is True


def signature_of(factory: Callable[..., Any]) -> inspect.Signature:
    # Some Python releases prefer an inherited `__init__`, such as nn.Module's, to the class's own `__new__`.
    if isinstance(factory, type) and "__new__" in vars(factory):
        return inspect.signature(functools.partial(factory.__new__, factory))
    return inspect.signature(factory)


@dataclass(frozen=True)
class Builtin:
    factory: Factory
    claims: Callable[[nn.Module], bool]
    last_resort: bool
    targets: Sequence[str]


_BUILTINS: dict[str, Builtin] = {}


def builtin(
    *,
    claims: Callable[[nn.Module], bool],
    named: str,
    operators: Sequence[str],
    targets: Sequence[str] = (),
    last_resort: bool = False,
    takes_any: bool = False,
) -> Callable[[_Factory], _Factory]:
    """Declare one of our own factories.

    `claims(module)` is a quick look at a module's structure, by which `fuse` picks the factory; a `last_resort` gets
    only what no other claims. The factory then proves what the module computes. A module that it does not claim raises
    `LeftAlone` if its class's name matches the pattern `named`, and otherwise `UnknownModule`. With `takes_any`, the
    factory runs on such a module too, when a plan or a user asks for that.
    `operators` are the hp_ops functions that it calls.
    `targets` are globs for the last components of HyperParallel's names for it, for plans. The decorated factory
    gains a `backend` option, and finds each operator's back end in `context["backends"]`. When it declines a module,
    the decorator adds the module's name to the error.
    """

    def declare(build: _Factory) -> _Factory:
        name, signature = build.__name__, inspect.signature(build)

        @functools.wraps(build)
        def factory(
            *,
            module: nn.Module,
            module_fqn: str = "",
            context: Context = None,
            backend: str | None = None,
            **options: Any,
        ) -> Any:
            requested = (context or {}).get("backend", "auto") if backend is None else backend
            backends = {operator: backend_for(operator, requested) for operator in operators}
            context = {**(context or {}), "factory": name, "backend": requested, "backends": backends}
            context["run_again"] = factory
            context["request"] = {"backend": requested, **options}
            try:
                if not isinstance(module, nn.Module):
                    raise UnknownModule(f"module must be an nn.Module, not {type(module).__name__}")
                if not takes_any and not claims(module):
                    if any(re.search(named, kind.__name__) for kind in type(module).__mro__):
                        raise LeftAlone("it is not built as any form that the factory knows")
                    raise UnknownModule(
                        f"{type(module).__module__}.{type(module).__qualname__} is not a class that it knows"
                    )
                require_not_skipped(module, context)
                with collecting():
                    return build(module=module, module_fqn=module_fqn, context=context, **options)
            except (LeftAlone, UnknownModule) as refusal:
                raise type(refusal)(f"{name} cannot replace {module_fqn or 'this module'}: {refusal}") from refusal

        option = inspect.Parameter("backend", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=str | None)
        vars(factory)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), option])
        _BUILTINS[name] = Builtin(module_replacement(factory), claims, last_resort, targets)
        return cast(_Factory, factory)

    return declare


def builtins() -> Mapping[str, Builtin]:
    """Our own factories, by name. Importing the package declares them all."""
    return _BUILTINS


def is_builtin(factory: Factory) -> bool:
    return any(entry.factory is factory for entry in builtins().values())
