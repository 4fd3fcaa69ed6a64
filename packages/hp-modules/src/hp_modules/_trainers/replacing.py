"""Putting a switch in the place of a trainer's function. It runs ours only when all of these hold:

- the model at work is one that `fuse_on_load` serves;
- the two functions have agreed on the entry's small case, in values and gradients;
- the call uses no option that ours lacks.

The switches stay when a `fuse_on_load` block ends, as its models stay fused.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch

from _hp_fuse import after_import
from hp_modules._trainers.entry import Call, Entry
from hp_modules._trainers.service import Service, model_at_work, service_of
from hp_ops.backends import record_backends

_OPERATORS = ("linear_log_probs", "linear_divergence")
Default = Callable[[], Service | None]

_awaited: set[Entry] = set()
_installed: set[Entry] = set()
_trial = threading.local()  # On the thread that runs a small case, its `service` decides every call.


def install(entries: Iterable[Entry], default: Default) -> None:
    """Switch each entry's functions, now or when its module is imported. `default` serves calls with no model."""
    for entry in entries:
        module = sys.modules.get(entry.module)
        if module is None:
            if entry not in _awaited:
                _awaited.add(entry)
                after_import(entry.module, functools.partial(_install, entry, default))
        # A trainer's module may be importing Transformers at this moment. The next model's loading then finds it whole.
        elif not getattr(getattr(module, "__spec__", None), "_initializing", False):
            _install(entry, default)


def is_trainer_loaded() -> bool:
    """Whether a switch may be called. A trainer may import an entry's module as late as its first forward."""
    return any(entry.module.partition(".")[0] in sys.modules for entry in _awaited | _installed)


def _install(entry: Entry, default: Default) -> None:
    if entry in _installed:
        return
    for path, ours in entry.replacements.items():
        module, _, dotted = path.rpartition(":")
        *owners, name = dotted.split(".")
        holder: Any = sys.modules.get(module or entry.module)
        for owner in owners:
            holder = getattr(holder, owner, None)
        stock = getattr(holder, name, None)
        if isinstance(stock, type) and issubclass(stock, torch.autograd.Function):
            setattr(holder, name, _with_apply(stock, _switch(entry, stock.apply, ours, default)))
        elif _is_function(holder, name):
            setattr(holder, name, _switch(entry, stock, ours, default))
        else:  # This release does without the name.
            continue
        _installed.add(entry)


def _with_apply(function: type[torch.autograd.Function], switch: Callable[..., Any]) -> type:
    """A subclass whose `apply` is the switch. Users' subclasses of that run their own forward."""

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return switch(*args, **kwargs) if cls is switched else super(switched, cls).apply(*args, **kwargs)

    switched: Any = type(function.__name__, (function,), {"apply": classmethod(apply)})
    return cast(type, switched)


def _is_function(holder: Any, name: str) -> bool:
    if isinstance(holder, type):  # A static method would become an ordinary one.
        return inspect.isfunction(inspect.getattr_static(holder, name, None))
    return inspect.isroutine(getattr(holder, name, None))


def _switch(entry: Entry, stock: Any, ours: Callable[..., Any], default: Default) -> Callable[..., Any]:
    is_apply = isinstance(getattr(stock, "__self__", None), type) and stock.__name__ == "apply"
    signature = inspect.signature(functools.partial(stock.__self__.forward, None) if is_apply else stock)
    taken = list(inspect.signature(ours).parameters)[1:]
    gone = [name for name in taken if name not in signature.parameters]

    @functools.wraps(stock)
    def switch(*args: Any, **kwargs: Any) -> Any:
        service = None if torch.compiler.is_compiling() else _service(entry, args, default)
        if service is None:
            return stock(*args, **kwargs)
        if gone:
            service.note(f"{entry.title} is left alone: this release has no argument {gone[0]}")
            return stock(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        lacking = [
            name
            for name, value in bound.arguments.items()
            if name not in taken and not _is_default(value, signature.parameters[name].default)
        ]
        if lacking:
            service.note(f"{entry.title} stays in calls with {', '.join(lacking)}")
            return stock(*args, **kwargs)
        bound.apply_defaults()
        call = Call(functools.partial(stock, *args, **kwargs), sys._getframe(1).f_code.co_name, service.backend)
        with record_backends() as ran:
            result = ours(call, **{name: bound.arguments[name] for name in taken})
        for operator in _OPERATORS:
            for backend in sorted(ran.get(operator, ())):
                service.has_run = True
                service.note(f"{entry.title} is replaced by {operator}, on {backend}")
        return result

    return switch


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, (str, int, float)) and value == default)


def _service(entry: Entry, args: tuple[Any, ...], default: Default) -> Service | None:
    """None leaves this call to the trainer."""
    if hasattr(_trial, "service"):
        return cast(Service | None, _trial.service)
    model = model_at_work(args[0] if args else None)
    service = default() if model is None else service_of(model)
    if service is not None and (objection := _objection(entry)) is not None:
        service.note(f"{entry.title} is left alone: {objection}")
        return None
    return service


@functools.cache
def _objection(entry: Entry) -> str | None:
    """Why the trainer's code must stay, if it must."""
    # A new thread has none of the step's modes: no autocast, no default device, and no hook on saved tensors.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_compare, entry).result()
        except Exception as error:
            return f"a small case could not be run on this release: {error!r}"


def _compare(entry: Entry) -> str | None:
    """Run the case once as the trainer has it, and once as ours."""
    from hp_modules._trainers.small_case import are_same, outcome  # This imports Transformers.

    module, _trial.service = sys.modules[entry.module], None
    expected = outcome(entry.reference or entry.case, module, fused=False)
    _trial.service = Service("torch", lambda _: None)
    with record_backends() as ran:
        found = outcome(entry.case, module, fused=True)
    if not are_same(found, expected):
        return "on a small case, this release computes something else than our operator"
    return None if ran.keys() & _OPERATORS else "on a small case, this release does not reach our operator"
