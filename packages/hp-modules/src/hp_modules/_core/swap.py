"""Putting replacements into a model, and taking them all back if one fails."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.jit import ScriptModule

from hp_modules._core.binding import rebind
from hp_modules._core.fusion import HOOK_TABLES, TABLES, apply_in_place, is_replacement_of
from hp_modules._core.originals import REPLACED_BY, Before


def snapshot(model: nn.Module) -> Callable[[], None]:
    """A function that gives every module back its present class, attributes, children, parameters and hooks."""
    saved = [
        (
            module,
            type(module),
            dict(vars(module)),
            {name: copy.copy(vars(module)[name]) for name in TABLES if name in vars(module)},
        )
        for module in model.modules()
        if not isinstance(module, ScriptModule)  # Its tables are not dicts, and nothing changes them.
    ]

    def restore() -> None:
        for module, kind, attributes, tables in saved:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)
            for name, table in tables.items():  # Hook handles point at these, so they are refilled in place.
                attributes[name].clear()
                attributes[name].update(table)

    return restore


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    restore = snapshot(model)
    try:
        yield
    except BaseException:
        restore()
        raise


def replaced_by(module: nn.Module) -> str | None:
    """The qualified name of the user's factory that made this module."""
    return vars(module).get(REPLACED_BY)


def structure(module: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds, by name. Unlike `state_dict` this runs no hook, so it gathers no shards."""
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    for prefix, part in module.named_modules(remove_duplicate=False):
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            if name not in part._non_persistent_buffers_set:
                tensors[f"{prefix}.{name}".removeprefix(".")] = buffer
    return tensors


def swap_in(model: nn.Module, source: nn.Module, new: nn.Module, factory: str, before: Before) -> None:
    """Put what a user's factory returned wherever the model has `source`."""
    if is_replacement_of(new, source):
        apply_in_place(source, new)
        new = source
    if new is not source:
        if source is model:
            raise TypeError(f"{factory} returned a new module for the model itself, which cannot be swapped in place")
        if not any(part is source for part in new.modules()):  # A source that is kept runs its own hooks.
            _take_over_hooks(source, new)
            rebind(new, source)
        new.training = source.training
        put_in_place_of(model, source, new)
    before.record_on(new)
    vars(new)[REPLACED_BY] = factory


def put_in_place_of(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    kept = set(new.modules())
    for parent in [module for module in model.modules() if module not in kept]:
        parent._modules.update({name: new for name, child in parent._modules.items() if child is old})


def _take_over_hooks(source: nn.Module, new: nn.Module) -> None:
    """Move the source's hook tables themselves to `new`, so that the handles of its hooks keep working."""
    for name in HOOK_TABLES:
        table = vars(source)[name]
        table.update(vars(new)[name])
        vars(new)[name] = table
    if source._is_full_backward_hook is not None:
        new._is_full_backward_hook = source._is_full_backward_hook
