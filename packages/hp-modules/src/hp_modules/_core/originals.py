"""Remembering the module that a user's factory replaced, so that `unfuse` can bring it back.

The record holds no weights. They may be moved, sharded or assigned later, and the old ones must then be freed.
"""

import copy
from typing import Any

from torch import nn

from hp_modules._core.binding import rebind
from hp_modules._core.fusion import HOOK_TABLES, TABLES, find_fusion, uninstall

ORIGINAL, REPLACED_BY = "_hp_original", "_hp_replaced_by"


def outline(module: nn.Module) -> nn.Module:
    """A stock copy of the module and its children, without hooks, and with None for each tensor of a checkpoint."""
    blank = object.__new__(type(module))
    vars(blank).update({name: copy.copy(value) if name in TABLES else value for name, value in vars(module).items()})
    rebind(blank, module)
    if find_fusion(blank):
        uninstall(blank)
    for name in HOOK_TABLES:
        vars(blank)[name].clear()
    blank._parameters.update(dict.fromkeys(blank._parameters))
    blank._buffers.update(dict.fromkeys(blank._buffers.keys() - blank._non_persistent_buffers_set))
    blank._modules.update({name: outline(child) for name, child in module._modules.items() if child is not None})
    return blank


class Before:
    """A module as it is just before a user's factory gets it."""

    def __init__(self, module: nn.Module) -> None:
        self._source, self._outline, self._attributes = module, outline(module), dict(vars(module))
        self._children = dict(module._modules)
        self._hooks = _hook_ids(module)

    def record_on(self, new: nn.Module) -> None:
        """The record is plain data and a stock module, because it is pickled with `new`."""
        for name, child in self._children.items():
            if new._modules.get(name) is child:
                self._outline._modules[name] = None
        changed = None
        if new is self._source:
            now, then, absent = vars(new), self._attributes, object()
            changed = [name for name in {*now, *then} if now.get(name, absent) is not then.get(name, absent)]
        vars(new)[ORIGINAL] = {
            "outline": self._outline,
            "changed": changed,
            "had_new_class": type(new) is not type(self._outline),
            "hooks": _hook_ids(new) - self._hooks,
        }


def _hook_ids(module: nn.Module) -> set[int]:
    return {number for name in HOOK_TABLES for number in vars(module)[name]}


def original_of(module: nn.Module) -> nn.Module:
    """The module that this one replaced, with this one's weights, hooks and mode.

    If the factory changed its module in place, that is undone, and the result is `module` itself.
    """
    record: dict[str, Any] = vars(module)[ORIGINAL]
    original = _filled(record["outline"], module)
    for name in HOOK_TABLES:
        for number in record["hooks"]:
            vars(module)[name].pop(number, None)
    if record["changed"] is None:
        return original
    for name in {*record["changed"], ORIGINAL, REPLACED_BY, "_modules", "_parameters", "_buffers"}:
        vars(module).pop(name, None)
        if name in vars(original):
            vars(module)[name] = vars(original)[name]
    rebind(module, original)
    if record["had_new_class"]:
        module.__class__ = type(original)
    return module


def _filled(blank: nn.Module, current: nn.Module | None) -> nn.Module:
    """A copy of an outline, with the tensors, the hooks and the kept children that `current` has under its names."""
    module = outline(blank)
    if current is None:
        return module
    module.training, module._is_full_backward_hook = current.training, current._is_full_backward_hook
    vars(module).update({name: vars(current)[name] for name in HOOK_TABLES})
    for table in ("_parameters", "_buffers"):
        held = vars(current)[table]
        vars(module)[table].update({name: held[name] for name in vars(module)[table] if name in held})
    for name, child in blank._modules.items():
        kept = current._modules.get(name)
        module._modules[name] = kept if child is None else _filled(child, kept)
    return module
