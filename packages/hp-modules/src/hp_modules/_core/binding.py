"""Methods that one module has for itself, and that leave it as easy to free and to copy as any other.

A bound method in a module's own `__dict__` would make the module refer to itself, so that `del model` frees nothing
until a full garbage collection. `copy.copy` would also leave the copy's method bound to the original.
"""

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

from torch import nn

from hp_modules._core.function_copy import signature_of


class Owner:
    """A weak reference to a module, for use in that module's own attributes.

    A caller may keep `module.forward` and drop the module. So this holds the module's attributes, which refer back to
    it only while the module lives, and can make the module again from them.
    """

    def __init__(self, module: nn.Module) -> None:
        self.reference: Callable[[], nn.Module | None] = weakref.ref(module)
        self._kind, self._attributes = type(module), vars(module)
        self._methods: dict[str, Callable[..., Any]] = {}
        self._watch: weakref.ref[nn.Module] = weakref.ref(module, self._let_go)

    def __call__(self) -> nn.Module:
        module = self.reference()
        return self._revive() if module is None else module

    def _let_go(self, _: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting():  # This file's globals may be None by now.
            return
        del self._watch
        for name, value in list(self._attributes.items()):
            if isinstance(value, (WeaklyBound, PickleHook)) and value.owner is self:
                del self._attributes[name]
                if isinstance(value, WeaklyBound):
                    self._methods[name] = value.func

    def _revive(self) -> nn.Module:
        module = object.__new__(self._kind)
        vars(module).update(self._attributes)
        bind(module, self._methods)
        self.reference = lambda: module
        return module


class WeaklyBound(functools.partial[Any]):
    """Stands for a bound method. Its function starts with `self = owned(self)`.

    It is a partial because torch.compile traces those, and because calling one adds no Python frame.
    """

    @property
    def owner(self) -> Owner:
        owner: Owner = self.args[0]
        return owner

    @property
    def __self__(self) -> nn.Module:
        return self.owner()

    @property
    def __func__(self) -> Callable[..., Any]:
        return self.func

    @property
    def __code__(self) -> CodeType:
        return self.func.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        """That of the class's method as it is now, which `Trainer` reads to choose a data set's columns."""
        return _without_self(signature_of(getattr(type(self.__self__), self.func.__name__)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeaklyBound":
        return _bound(self.func, _owner_of_copy(self.owner, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.func.__name__)


class PickleHook:
    """An attribute of a fused module. Pickle stores it as a call of `_stored.restore`, which fuses again on loading."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner

    def __deepcopy__(self, memo: dict[int, Any]) -> "PickleHook":
        return PickleHook(_owner_of_copy(self.owner, memo))


def _owner_of_copy(owner: Owner, memo: dict[int, Any]) -> Owner:
    if id(owner) not in memo:
        module = copy.deepcopy(owner(), memo)
        memo.setdefault(id(owner), Owner(module))  # Copying the module may have got here first.
    copied: Owner = memo[id(owner)]
    return copied


def owned(module: nn.Module | Owner) -> nn.Module:
    """The module itself. Wrappers such as Accelerate's take a method's `__func__`, and pass it the module."""
    return module() if isinstance(module, Owner) else module


def _bound(function: Callable[..., Any], owner: Owner) -> WeaklyBound:
    method = WeaklyBound(function, owner)
    vars(method).update(_attributes_of_method(function))
    return method


@functools.cache
def _attributes_of_method(function: Callable[..., Any]) -> dict[str, Any]:
    """What `inspect` and other libraries' wrappers read from a bound method."""
    attributes = {name: getattr(function, name) for name in ("__name__", "__qualname__", "__doc__", "__module__")}
    attributes |= vars(function)
    if "__signature__" in attributes:
        attributes["__signature__"] = _without_self(attributes["__signature__"])
    return attributes


def _without_self(signature: inspect.Signature) -> inspect.Signature:
    parameters = list(signature.parameters.values())
    is_named = bool(parameters) and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
    return signature.replace(parameters=parameters[1:]) if is_named else signature


def bind(module: nn.Module, methods: dict[str, Callable[..., Any]]) -> None:
    """Give the module these methods, and those that keep them its own in every kind of copy."""
    attributes, owner = vars(module), Owner(module)
    attributes["_hp_restorer"] = PickleHook(owner)
    copying: dict[str, Callable[..., Any]] = {
        "__reduce_ex__": __reduce_ex__,
        "_replicate_for_data_parallel": _replicate_for_data_parallel,
    }
    for name, function in (methods | copying).items():
        attributes.pop(name, None)  # Pickle must load the PickleHook before these, so they move to the end.
        attributes[name] = _bound(function, owner)


def unbind(module: nn.Module) -> None:
    """Remove what `bind` gave the module, except its forward."""
    for name in ("_hp_restorer", "__reduce_ex__", "_replicate_for_data_parallel", "named_modules"):
        vars(module).pop(name, None)


def rebind(new: nn.Module, source: nn.Module) -> None:
    """Bind to `new` the methods that it has from `source` by a shallow copy, so that they use its own weights."""
    owner = functools.cache(lambda: Owner(new))
    vars(new).update({name: _rebound(value, source, new, owner) for name, value in vars(new).items()})
    owner.cache_clear()


def _rebound(value: Any, old: nn.Module, new: nn.Module, owner: Callable[[], Owner]) -> Any:
    if isinstance(value, WeaklyBound):
        return _bound(value.func, owner()) if value.__self__ is old else value
    if isinstance(value, PickleHook):
        return PickleHook(owner()) if value.owner() is old else value
    if isinstance(value, MethodType) and value.__self__ is old:
        return MethodType(value.__func__, new)
    if isinstance(value, functools.partial) and value.args and value.args[0] is old:
        rebound = functools.partial(value.func, new, *value.args[1:], **value.keywords)
        vars(rebound).update({name: _rebound(item, old, new, owner) for name, item in vars(value).items()})
        return rebound
    return value


def __reduce_ex__(module: nn.Module | Owner, protocol: int) -> tuple[Any, ...]:
    """`copy` and pickle look this up on the instance. It is the one way to run code on a shallow copy."""
    module = owned(module)
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    return _CopyConstructor(reduced[0]), *reduced[1:]


class _CopyConstructor(functools.partial[nn.Module]):
    """Makes an empty module that will take over the methods in the state that it is given."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> nn.Module:
        module = self.func(*args, **kwargs)
        vars(module)["__setstate__"] = functools.partial(_set_state, module)
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded module is fused afresh, so a pickle holds the plain constructor and no private name."""
        return functools.partial, (self.func,)


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    hook = vars(module).get("_hp_restorer")
    if isinstance(hook, PickleHook) and hook.owner() is not module:
        rebind(module, hook.owner())


def _replicate_for_data_parallel(module: nn.Module | Owner) -> nn.Module:
    """DataParallel copies `__dict__` by hand."""
    module = owned(module)
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    rebind(replica, module)
    return replica
