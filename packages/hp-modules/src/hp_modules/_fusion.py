"""How one module comes to run a fused forward, with its type, weights and hooks as they were."""

import contextlib
import copy
import functools
import gc
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from hp_modules import _hub_kernels as hub_kernels
from hp_modules._stock import LeftAlone, UnknownModule, globals_now, runs_class_forward, with_globals

Forward = Callable[..., Any]
StockGlobals = Callable[[Mapping[str, str]], Mapping[str, object]]

_FUSION, _RESTORER, _REPLICATE = "_hp_fusion", "_hp_restorer", "_replicate_for_data_parallel"
_WRAPPER_DEPTH = 12  # references between a module and its forward: enough for a few wrappers on top of each other
_BLANK = vars(nn.Module())
HOOK_TABLES = tuple(name for name, value in _BLANK.items() if "hooks" in name and isinstance(value, dict))
TABLES = tuple(name for name, value in _BLANK.items() if isinstance(value, (dict, set)))


@dataclass
class Fusion:
    """What a factory decided for one module. Everything in it pickles."""

    factory: str
    backends: dict[str, str]  # operator -> the `backend` to call it with
    forward: Forward | None
    stock_globals: tuple[StockGlobals, ...]
    settings: dict[str, Any]
    notes: tuple[str, ...] = field(compare=False)


def fusion_of(module: nn.Module) -> Fusion:
    return module._hp_fusion  # type: ignore[return-value]


def find_fusion(module: nn.Module) -> Fusion | None:
    """Unlike `getattr`, this does not see through wrappers that pass attributes on."""
    return module.__dict__.get(_FUSION)


def replacement(
    module: nn.Module,
    context: Mapping[str, Any] | None,
    forward: Forward | None = None,
    *,
    stock_globals: StockGlobals | tuple[StockGlobals, ...] = (),
    notes: Sequence[str] = (),
    **settings: Any,
) -> nn.Module:
    """A shallow copy of `module` that runs `forward(module, ...)`. `context` is the one that `@builtin` passed in.

    With `stock_globals` the copy runs its class's own forward, which sees `stock_globals(backends)` in place of the
    globals of those names; a `forward` given as well gets that function as its first argument, or one such function
    for each of several. All are module-level functions, so that they pickle.
    `notes` go to the report, and `settings` to `fusion_of(module).settings`.
    The factory may go on to set attributes of the copy, or its children to their own replacements.
    """
    assert context is not None
    variants = stock_globals if isinstance(stock_globals, tuple) else (stock_globals,)
    fusion = Fusion(context["factory"], context["backends"], forward, variants, settings, tuple(notes))
    if (forward or stock_globals) and not has_known_forward(module):
        raise LeftAlone("something else has replaced its forward")
    twin = object.__new__(type(module))
    # The handles of existing hooks point at the source's tables, so the two share those.
    shared = HOOK_TABLES if any(vars(module).get(name) for name in HOOK_TABLES) else ()
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if name in TABLES and name not in shared else _moved(value, module, twin)
    _install(twin, fusion)
    return twin


def replace_children(fused: nn.Module, names: Sequence[str], factory: Forward, context: object) -> None:
    """Those that are there, not fused yet, and that `factory` takes. The parent calls them either way."""
    for name in names:
        child = fused._modules.get(name)
        if child is not None and find_fusion(child) is None:
            with contextlib.suppress(LeftAlone, UnknownModule):
                setattr(fused, name, factory(module=child, context=context))


def is_twin(candidate: nn.Module, source: nn.Module) -> bool:
    """`candidate` came from `replacement(source, ...)`."""
    fusion = find_fusion(candidate)
    return type(candidate) is type(source) and fusion is not None and fusion is not find_fusion(source)


def adopt(source: nn.Module, twin: nn.Module) -> None:
    """Make `source` itself what `twin` is, so that wrappers and users who hold on to it hold the fused module."""
    for name, child in twin._modules.items():
        old = source._modules.get(name)
        if child is not None and old is not None and is_twin(child, old):
            adopt(old, child)
            twin._modules[name] = old
    for name, value in vars(twin).items():
        if name in TABLES:
            vars(source)[name].update(value)
        else:
            vars(source)[name] = _moved(value, twin, source)
    _install(source, fusion_of(twin))


def rebind(new: nn.Module, source: nn.Module) -> None:
    """`new` may be a plain shallow copy of `source`. Make what it took over run on its own weights."""
    vars(new).update({name: _moved(value, source, new) for name, value in vars(new).items()})


def runs_fused_forward(module: nn.Module) -> bool:
    """Nothing but Accelerate's device wrapper has taken the place of the forward that we installed."""
    return _is_ours(module.__dict__.get(_forward_slot(module)))


def has_lost_forward(module: nn.Module) -> bool:
    """The module was given a fused forward, and now runs the stock one again."""
    fusion = find_fusion(module)
    installed = fusion is not None and (fusion.forward is not None or bool(fusion.stock_globals))
    return installed and runs_class_forward(module, _forward_slot(module))


def restore_forward(module: nn.Module) -> None:
    _install(module, fusion_of(module))


def reaches_fused_forward(module: nn.Module) -> bool:
    """Whether the module still holds its fused forward anywhere, as it does if a wrapper is going to call that."""
    fusion = fusion_of(module)
    if fusion.forward is None and not fusion.stock_globals:
        return True
    holders: list[object] = [value for value in vars(module).values() if callable(value)]
    for _ in range(_WRAPPER_DEPTH):
        if any(isinstance(holder, FunctionType) and _is_ours(holder) for holder in holders):
            return True
        holders = [held for holder in holders for held in _held_by(holder)]
    return False


def _is_ours(forward: object) -> bool:
    # functools.wraps copies our mark to a wrapper, and adds `__wrapped__`.
    return getattr(forward, "is_fused", False) and not hasattr(forward, "__wrapped__")


def _held_by(holder: object) -> list[object]:
    """What a wrapper may be going to call: its closure, defaults, arguments and attributes."""
    if isinstance(holder, FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__, vars(holder)]
    is_wrapper = callable(holder) and not isinstance(holder, (type, nn.Module))
    return gc.get_referents(holder) if is_wrapper or isinstance(holder, (tuple, dict, CellType)) else []


def has_known_forward(module: nn.Module) -> bool:
    """Ours or its class's, perhaps beneath Accelerate's device wrapper."""
    return runs_fused_forward(module) or runs_class_forward(module, _forward_slot(module))


def has_accelerate_wrapper(module: nn.Module) -> bool:
    return "_hf_hook" in module.__dict__ and "_old_forward" in module.__dict__


def _forward_slot(module: nn.Module) -> str:
    # Accelerate's wrapper moves weights and inputs, then calls `_old_forward`. We go beneath it.
    return "_old_forward" if has_accelerate_wrapper(module) else "forward"


def _moved(value: Any, old: nn.Module, new: nn.Module) -> Any:
    """An attribute of `old` as `new` should have it: what was bound to the one is bound to the other."""
    if isinstance(value, MethodType) and value.__self__ is old:
        return MethodType(value.__func__, new)
    if isinstance(value, _Restorer) and value.module is old:
        return _Restorer(new, value.fusion)
    if isinstance(value, functools.partial) and value.args and value.args[0] is old:
        moved = functools.partial(value.func, new, *value.args[1:], **value.keywords)
        vars(moved).update({name: _moved(item, old, new) for name, item in vars(value).items()})
        return moved
    return value


def _install(module: nn.Module, fusion: Fusion) -> None:
    state = vars(module)
    state[_FUSION], state[_RESTORER] = fusion, _Restorer(module, fusion)
    if fusion.forward is None and not fusion.stock_globals:
        return
    stock, backends = type(module).forward, tuple(fusion.backends.items())
    copied_globals = globals_now(stock) if fusion.stock_globals else ()
    function = _forward_function(stock, fusion.forward, fusion.stock_globals, backends, copied_globals)
    methods = {_forward_slot(module): function, _REPLICATE: _replicate_for_data_parallel}
    if hub_kernels.is_kernelizable(module):
        methods["named_modules"] = hub_kernels.named_modules
    for name, method in methods.items():
        state.pop(name, None)  # so that it follows the restorer in a pickle
        state[name] = MethodType(method, module)


@functools.cache
def _forward_function(
    stock: Forward,
    fused: Forward | None,
    variants: tuple[StockGlobals, ...],
    backends: tuple[tuple[str, str], ...],
    copied_globals: tuple[int, ...],
) -> Forward:
    """The function to bind as `forward`. It shows the stock signature, which Trainer and `generate` read.

    `copied_globals` only keys the cache: a copy of `stock` made for an earlier model would miss a patch made since.
    """
    rebound = [with_globals(stock, variant(dict(backends))) for variant in variants]
    run = rebound[0] if fused is None else functools.partial(fused, *rebound) if rebound else fused
    signature = inspect.signature(stock)
    first = [*signature.parameters, ""][1]

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not args and first in kwargs:  # classes that share a fused forward name this one differently
            args = (kwargs.pop(first),)
        return run(self, *args, **kwargs)

    # torch.compile keeps a few graphs for each code object, which all kinds of module would otherwise share.
    forward.__code__ = forward.__code__.replace()
    forward.__doc__ = stock.__doc__
    vars(forward).update(__signature__=signature, is_fused=True)
    return forward


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """DataParallel copies `__dict__`, which would leave each replica running on the original's weights."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    rebind(replica, module)
    return replica


class _Restorer:
    """Pickle stores a bound method as `getattr(module, name)`. This is loaded first, and makes that the fused one."""

    def __init__(self, module: nn.Module, fusion: Fusion) -> None:
        self.module, self.fusion = module, fusion

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.module, self.fusion)


def _restore(module: nn.Module, fusion: Fusion) -> _Restorer:
    _install(module, fusion)
    restorer: _Restorer = vars(module)[_RESTORER]
    return restorer
