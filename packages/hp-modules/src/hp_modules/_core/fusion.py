"""Giving one module a fused forward, while its type, weights and hooks stay as they were.

A factory calls `replacement`, which makes a shallow copy of the module and binds the fused forward to that copy as an
instance attribute. `fuse` then calls `apply_in_place`, which makes the original module equal to the copy.

Each call first asks `is_in_effect`, which runs the factory again if something that it relied on has changed.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, NamedTuple, TypeVar

from torch import is_grad_enabled, nn
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling

from hp_modules._core import hub_kernels
from hp_modules._core.binding import Owner, WeaklyBound, bind, rebind, unbind
from hp_modules._core.dependencies import collecting, guard_for
from hp_modules._core.errors import LeftAlone, UnknownModule
from hp_modules._core.forwards import (
    call_stock,
    forward_attribute,
    has_known_forward,
    holds_fused_forward,
    is_fused_forward,
    runs_class_forward,
)
from hp_modules._core.function_copy import signature_of, with_globals
from hp_modules._core.reads import Guard, guard_of
from hp_modules._core.stock_calls import decode, starts_decoding, wants_stock
from hp_modules._core.zero3 import with_torch_linear

_Settings = TypeVar("_Settings")
Forward = Callable[..., Any]
# Takes each operator's back end, and returns the globals to replace in the class's own forward.
Overrides = Callable[[Mapping[str, str]], Mapping[str, object]]

_BLANK = vars(nn.Module())
HOOK_TABLES = tuple(name for name, value in _BLANK.items() if "hooks" in name and isinstance(value, dict))
# The attributes of every module that are mutable containers: its parameters, buffers, children and hooks.
TABLES = tuple(name for name, value in _BLANK.items() if isinstance(value, (dict, set)))


# A value that changes at every step, as one on a schedule does, would otherwise cost a trial at every step.
_MAX_CHANGES = 64


class Refusal(NamedTuple):
    """Why a fused module runs its stock forward. That stands for as long as the guard holds."""

    reason: str
    guard: Guard


@dataclass
class Fusion:
    """What a factory decided for one module. The module keeps it in the attribute `_hp_fusion`."""

    factory: str
    backends: dict[str, str]  # operator -> the `backend` to call it with
    forward: Forward | None
    overrides: tuple[Overrides, ...]
    settings: Any  # the factory's own record of whatever the fused forward needs to know
    notes: tuple[str, ...] = field(compare=False)
    request: dict[str, Any] = field(compare=False)  # the factory's `backend` and options, for fusing again
    stock_attributes: dict[str, Any] = field(compare=False)  # the former values of attributes that the factory set
    guard: Guard  # over all that the decision rests on
    run_again: Forward = field(compare=False)  # the factory itself
    run: Forward = field(compare=False)  # `forward`, with its copies of the class's forward
    first_argument: str = field(compare=False)  # its name in the class's forward
    fallback: Forward = call_stock  # what runs in place of the fused forward
    refusal: Refusal | None = field(default=None, compare=False)
    partly: str | None = field(default=None, compare=False)  # why its main work runs stock under the fused forward
    changes: int = field(default=0, compare=False)  # how often the factory has run again
    # Each is told the module, and the reason why it is no longer fused or None if it is again.
    listeners: tuple[Callable[[nn.Module, str | None], None], ...] = field(default=(), compare=False)
    before_call: Callable[[nn.Module], None] | None = field(default=None, compare=False)
    first_step: Any = field(default=None, compare=False)  # the `FirstStep` that is watching, until it has seen one

    @property
    def has_forward(self) -> bool:
        return self.forward is not None or bool(self.overrides)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Fusion":
        return replace(self, stock_attributes=copy.deepcopy(self.stock_attributes, memo), first_step=None)


def fusion_of(module: nn.Module) -> Fusion:
    return module._hp_fusion  # type: ignore[return-value]


def settings_of(module: nn.Module, kind: type[_Settings]) -> _Settings:
    """The record that the module's factory gave to `replacement`. `kind` is its class."""
    settings: _Settings = fusion_of(module).settings
    return settings


def find_fusion(module: nn.Module) -> Fusion | None:
    """The module's own fusion, if any. A wrapper that forwards attribute lookups to a fused module has none."""
    return module.__dict__.get("_hp_fusion")


def replacement(
    module: nn.Module,
    context: Mapping[str, Any] | None,
    forward: Forward | None = None,
    *,
    overrides: Overrides | tuple[Overrides, ...] = (),
    attributes: Mapping[str, Any] | None = None,
    notes: Sequence[str] = (),
    partly: str | None = None,
    settings: object = None,
    fallback: Forward = call_stock,
) -> nn.Module:
    """A shallow copy of `module` that runs `forward(module, ...)`. `context` is the one that `@builtin` passed in.

    With `overrides` and no `forward`, the copy runs its class's own forward with those globals replaced. With both,
    `forward` gets that function as an extra first argument, or one such function for each entry of a tuple.
    `attributes` are set on the copy. `notes` go to the report, and `settings` to `settings_of`.
    `partly` says why the module's main work will still run stock, and what is fused. The report then lists it apart.
    `fallback(module, ...)` serves the calls that the fused forward must not take.
    """
    assert context is not None
    require_not_skipped(module, context)
    earlier = find_fusion(module)
    stock = {name: vars(module)[name] for name in attributes or ()} | (earlier.stock_attributes if earlier else {})
    variants = overrides if isinstance(overrides, tuple) else (overrides,)
    factory, backends, request = context["factory"], context["backends"], context["request"]
    if (forward is not None or variants) and not has_known_forward(module):
        raise LeftAlone("something else has replaced its forward")
    guard, class_forward = guard_for(module), type(module).forward
    fusion = Fusion(
        factory,
        backends,
        forward,
        variants,
        settings,
        tuple(notes),
        request,
        stock,
        guard,
        context["run_again"],
        _with_copies(class_forward, forward, variants, tuple(backends.items()), guard),
        _first_argument(class_forward),
        fallback,
        partly=partly,
        listeners=earlier.listeners if earlier else (),
    )
    fused = object.__new__(type(module))
    # The handles of existing hooks point at the source's tables, so the two modules share those.
    shared = HOOK_TABLES if any(vars(module).get(name) for name in HOOK_TABLES) else ()
    for name, value in vars(module).items():
        is_copied = name in TABLES and name not in shared
        vars(fused)[name] = copy.copy(value) if is_copied else value
    rebind(fused, module)
    vars(fused).update(attributes or {})
    install(fused, fusion)
    return fused


def require_not_skipped(module: nn.Module, context: Mapping[str, Any]) -> None:
    """Decline a module that the user wants left alone. A parent that cannot do without it then declines too."""
    reason = context["skips"].reason(module, context["factory"]) if "skips" in context else None
    if reason is not None:
        raise LeftAlone(reason)


def replace_children(fused: nn.Module, names: Sequence[str], factory: Forward, context: object) -> None:
    """Fuse each named child that exists, is not fused yet, and suits `factory`. The others stay as they are."""
    for name in names:
        child = fused._modules.get(name)
        if child is not None and find_fusion(child) is None:
            with contextlib.suppress(LeftAlone, UnknownModule):
                setattr(fused, name, factory(module=child, context=context))


def is_replacement_of(candidate: nn.Module, source: nn.Module) -> bool:
    """Whether `candidate` came from `replacement(source, ...)`."""
    fusion = find_fusion(candidate)
    return type(candidate) is type(source) and fusion is not None and fusion is not find_fusion(source)


def apply_in_place(source: nn.Module, fused: nn.Module) -> None:
    """Make `source` equal to its replacement, so that every wrapper or user that holds it holds a fused module."""
    for name, child in fused._modules.items():
        old = source._modules.get(name)
        if child is not None and old is not None and is_replacement_of(child, old):
            apply_in_place(old, child)
            fused._modules[name] = old
    for name, value in vars(fused).items():
        if name in TABLES:
            vars(source)[name].update(value)
        else:
            vars(source)[name] = value
    rebind(source, fused)
    install(source, fusion_of(fused))


def apply_again(module: nn.Module, factory: Forward, request: Mapping[str, Any]) -> None:
    """Run a factory, in place, on a module that it has taken before. A wrapper around the forward stays."""
    # An UnknownModule is a child that is fused by its parent's factory, which runs next.
    with _without_wrapper(module), contextlib.suppress(UnknownModule):
        apply_in_place(module, factory(module=module, **request))


@contextlib.contextmanager
def _without_wrapper(module: nn.Module) -> Iterator[None]:
    """A factory declines a module whose forward is wrapped, so the wrapper is set aside while it runs."""
    attribute = forward_attribute(module)
    wrapper = None if has_known_forward(module) or not _had_forward(module) else vars(module)[attribute]
    if wrapper is not None:
        vars(module)[attribute] = MethodType(type(module).forward, module)
    try:
        yield
    finally:
        if wrapper is not None:
            vars(module)[attribute] = wrapper


def _had_forward(module: nn.Module) -> bool:
    """A module that was fused with no forward of ours has none beneath its wrapper, which its factory must then see."""
    fusion = find_fusion(module)
    return holds_fused_forward(module) if fusion is None else fusion.has_forward


def is_in_effect(module: nn.Module) -> bool:
    """Whether the module is fused, and its fusion is right for it as it now is. This may give it a new fusion.

    Compiled code cannot run a factory, so there any change means the stock forward.
    """
    fusion: Fusion | None = module.__dict__.get("_hp_fusion")
    if fusion is None:
        return False
    holds = fusion.guard.holds(module)
    if (holds and fusion.refusal is None) or is_compiling():
        return holds
    if holds:
        return _change(module, replace(fusion, refusal=None))
    if fusion.refusal is not None and fusion.refusal.guard.holds(module):
        return False
    return _change(module, _decide_again(module, fusion))


def _change(module: nn.Module, fusion: Fusion) -> bool:
    """A shallow copy of the module shares its Fusion, so that is replaced and never changed."""
    vars(module)["_hp_fusion"] = fusion
    for listener in fusion.listeners:
        listener(module, None if fusion.refusal is None else fusion.refusal.reason)
    return fusion.refusal is None


def is_training_call(module: nn.Module) -> bool:
    """Whether this call counts for the report. Generation takes other routes, and compiled code can tell nobody."""
    return not is_compiling() and module.training and is_grad_enabled()


def set_partly(module: nn.Module, reason: str | None) -> None:
    """Tell the reports why the module's main work now runs stock, or with None that it no longer does."""
    fusion = find_fusion(module)
    if fusion is not None and fusion.partly != reason:
        _change(module, replace(fusion, partly=reason))


class OnlyFused:
    """Keeps a factory that runs again from fusing a child that the user had skipped."""

    def reason(self, module: nn.Module, factory: str) -> str | None:
        return None if find_fusion(module) else "it was not fused"


@_disable_dynamo
def _decide_again(module: nn.Module, old: Fusion) -> Fusion:
    if old.changes >= _MAX_CHANGES:
        return replace(old, refusal=Refusal("what its forward reads keeps changing", guard_of([])))
    change = f"{old.guard.describe_change(module)} after fusing"
    with collecting():
        try:
            with _without_wrapper(module), with_torch_linear():
                context = {"skips": OnlyFused(), "after_change": True}
                new = fusion_of(old.run_again(module=module, context=context, **old.request))
            if not new.guard.holds(module):
                raise LeftAlone("what its forward reads keeps changing")
        except Exception as error:  # The stock forward may work whatever went wrong here.
            refusal = Refusal(f"{change}, and now {error.__cause__ or error}", guard_for(module))
            return replace(old, refusal=refusal, changes=old.changes + 1)
    notes = (f"{type(module).__name__} was fused anew, because {change}", *new.notes)
    return replace(new, notes=notes, before_call=old.before_call, first_step=old.first_step, changes=old.changes + 1)


def has_lost_forward(module: nn.Module) -> bool:
    """Whether the module was given a fused forward, and now runs the stock one again."""
    fusion = find_fusion(module)
    return fusion is not None and fusion.has_forward and runs_class_forward(module)


def install(module: nn.Module, fusion: Fusion) -> None:
    """Record the fusion on the module, and bind its forward."""
    vars(module)["_hp_fusion"] = fusion
    methods: dict[str, Forward] = {}
    if fusion.has_forward:
        methods[forward_attribute(module)] = fused_function(module)
        if hub_kernels.is_kernelizable(module):
            methods["named_modules"] = hub_kernels.named_modules
    bind(module, methods)


def uninstall(module: nn.Module) -> None:
    """Make the module stock again. A wrapper that still holds the fused forward gets the class's through it."""
    state = vars(module)
    if is_fused_forward(state.get("forward")):
        del state["forward"]
        state.pop("_kernel_repo", None)  # The hub kernel that we replaced is not coming back.
    # Accelerate keeps the forward that it has wrapped in an attribute.
    for name, value in list(state.items()):
        if isinstance(value, (MethodType, WeaklyBound)) and is_fused_forward(value):
            state[name] = MethodType(type(module).forward, module)
    state.update(fusion_of(module).stock_attributes)
    del state["_hp_fusion"]
    unbind(module)


@functools.lru_cache(maxsize=256)
def _first_argument(stock: Forward) -> str:
    """The name of the argument after `self`, if a call may give that either by name or by position."""
    parameters = list(signature_of(stock).parameters.values())[1:2]
    return next((each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD), "")


@functools.lru_cache(maxsize=256)
def _with_copies(
    stock: Forward,
    fused: Forward | None,
    variants: tuple[Overrides, ...],
    backends: tuple[tuple[str, str], ...],
    guard: Guard,
) -> Forward:
    """`guard` is a cache key. It has the values of the globals that the copies keep."""
    copies = [with_globals(stock, overrides(dict(backends))) for overrides in variants]
    if fused is None:
        return copies[0] if copies else call_stock
    return functools.partial(fused, *copies) if copies else fused


def fused_function(module: nn.Module) -> Forward:
    """The function to bind as the module's `forward`. All modules of one class share it."""
    return _build_function(type(module).forward)


@functools.cache
def _build_function(stock: Forward) -> Forward:
    """The function built has the stock signature, which `Trainer` and `generate` read."""
    signature = signature_of(stock)
    is_whole_model = "input_ids" in signature.parameters and "inputs_embeds" in signature.parameters

    def forward(module: nn.Module | Owner, /, *args: Any, **kwargs: Any) -> Any:
        self = module() if isinstance(module, Owner) else module
        fusion = self.__dict__.get("_hp_fusion")
        if fusion is not None and wants_stock():
            return fusion.fallback(self, *args, **kwargs)
        if fusion is not None and is_whole_model and starts_decoding(args, kwargs):
            return decode(fusion.fallback, self, *args, **kwargs)
        # Compiled code must not read the watchers, or it would be compiled again once they are gone.
        if fusion is not None and not is_compiling():
            if fusion.first_step is not None and fusion.first_step.wants(self):
                return fusion.first_step.run(self, forward, args, kwargs)
            if fusion.before_call is not None:
                fusion.before_call(self)
        if fusion is None:
            return call_stock(self, *args, **kwargs)
        if not is_in_effect(self):
            return fusion_of(self).fallback(self, *args, **kwargs)
        fusion = fusion_of(self)
        # Each class has its own name for the first argument; ours have one.
        if not args and fusion.first_argument in kwargs:
            args = (kwargs.pop(fusion.first_argument),)
        return fusion.run(self, *args, **kwargs)

    # torch.compile keeps only a few graphs for each code object, which all kinds of module would otherwise share.
    forward.__code__ = forward.__code__.replace()
    forward.__doc__ = stock.__doc__
    vars(forward).update(__signature__=signature, is_fused=True)
    return forward
