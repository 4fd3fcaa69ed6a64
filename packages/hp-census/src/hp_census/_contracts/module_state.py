"""Keeps an `npu_contracts` block from leaving anything behind in other modules' globals.

A module may hold the vendor's library in a global, which must point to the stand-in inside the block and back again
after it. And it may cache a fake tensor, such as a mask, which a later real run must not find.

The search for such tensors runs none of the code of the objects that it passes. Some mappings build an object when an
item is read, as Transformers' table of activations does, and lazy modules import on any access.
"""

import builtins
import functools
import gc
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from hp_census import _internals
from hp_census._contracts.registry import LIBRARIES
from hp_census._contracts.stand_ins import KernelStandIn, ModuleStandIn, original_of
from hp_census._tensors import DatalessTensor

_LEFT_ALONE = {*sys.stdlib_module_names, *LIBRARIES, "torch", "sympy", "numpy", "hp_census"} - {"__main__"}
_MEMOIZED = type(functools.cache(len))
_CONTAINERS = (dict, list, set, tuple)
_DEPTH = 4  # How many levels of nested containers are searched in one global.

_Globals = dict[str, Any]


class ModuleState:
    """A snapshot of the loaded modules' globals, with a shallow copy of each dict and list among them."""

    def __init__(self) -> None:
        # Each object and its copy, by the object's id. Holding the object keeps a new one from getting that id.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._modules = list(_all_globals())
        for part in _parts(self._modules, _DEPTH + 2):
            # dict.copy can call a subclass's __getitem__, and dict.items never does.
            copy = dict(dict.items(part)) if issubclass(type(part), dict) else None
            self._copies[id(part)] = part, list.copy(part) if issubclass(type(part), list) else copy

    def rebind(self, stand_ins: Mapping[int, object]) -> None:
        """Point each global that holds a vendor's object at its stand-in. `stand_ins` is keyed by the object's id."""
        for names in self._modules:
            names.update({name: stand_ins[id(value)] for name, value in list(names.items()) if id(value) in stand_ins})

    def restore(self, *, stand_ins_stay: bool) -> None:
        """Restore the rebound globals, and drop the stale tensors: fake ones that were not in the snapshot.

        `stand_ins_stay` says that an outer block is still open, so modules imported since keep their stand-ins.
        """
        scripts, modules = _running_at_top_level(), list(_all_globals())
        any_stale = self._is_stale(modules, _DEPTH + 2)  # This one search usually spares one for each module.
        for names in modules:
            before, stale = self._before(names), any_stale and self._is_stale(names, _DEPTH + 1)
            for name, value in list(names.items()):
                if type(value) is KernelStandIn or type(value) is ModuleStandIn:
                    if before is not None and name in before:
                        names[name] = before[name]
                    elif not stand_ins_stay:
                        names[name] = original_of(value) or value
                # The globals of the running script are its results, so only those named like a cache are cleared.
                elif stale and (id(names) not in scripts or "cache" in name.lower()) and self._is_stale(value):
                    if before is not None:
                        self._revert(names, name)
                    elif not self._prune(value):
                        names[name] = None  # The module is newer than the snapshot, so no earlier value is known.

    def _before(self, container: object) -> Any:
        """The snapshot's copy of a dict or list, or None."""
        return self._copies.get(id(container), (None, None))[1]

    def _is_stale(self, value: object, depth: int = _DEPTH) -> bool:
        return any(_is_fake(part) and id(part) not in self._copies for part in _parts(value, depth))

    def _revert(self, table: dict[Any, Any], key: Any) -> None:
        """Undo what has happened to one entry that holds a stale tensor."""
        before = self._before(table) or {}
        if key not in before:
            del table[key]
        elif before[key] is table[key]:
            self._prune(table[key])
        else:
            table[key] = before[key]

    def _prune(self, cache: Any) -> bool:
        """Remove the stale tensors from a container, in place. Returns False if `cache` is not a mutable container."""
        if type(cache) is _MEMOIZED:
            cache.cache_clear()
        elif isinstance(cache, dict):
            for key in [key for key, entry in cache.items() if self._is_stale(key) or self._is_stale(entry)]:
                self._revert(cache, key)
        elif isinstance(cache, list):
            slots, before = dict(enumerate(cache)), self._before(cache) or []
            for position in [position for position, entry in slots.items() if self._is_stale(entry)]:
                if position >= len(before):
                    del slots[position]
                elif before[position] is not slots[position] or not self._prune(slots[position]):
                    slots[position] = before[position]
            cache[:] = slots.values()
        elif isinstance(cache, set):
            cache.difference_update([entry for entry in cache if self._is_stale(entry)])
        else:
            return False
        return True


def _all_globals() -> Iterator[_Globals]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] not in _LEFT_ALONE:
            yield object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module import.


def _running_at_top_level() -> set[int]:
    """The ids of the globals of the modules whose top-level code is on the call stack."""
    found, frame = set(), inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            found.add(id(frame.f_globals))
        frame = frame.f_back
    return found


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """The containers and fake tensors in a value. It uses only `type`, as even `isinstance` runs a proxy's code."""
    level, seen = [value], {id(vars(builtins))}
    for _ in range(depth + 1):
        kinds = {id(kind): kind for kind in map(type, level)}
        holders = {key for key, kind in kinds.items() if kind is _MEMOIZED or issubclass(kind, _CONTAINERS)}
        tensors = {key for key, kind in kinds.items() if issubclass(kind, Tensor)}
        containers = {id(part): part for part in level if id(type(part)) in holders and id(part) not in seen}
        seen.update(containers)
        yield from containers.values()
        if tensors:
            yield from (part for part in level if id(type(part)) in tensors and _is_fake(part))
        level = gc.get_referents(*containers.values())


def _is_fake(value: Any) -> bool:
    return issubclass(type(value), Tensor) and (
        isinstance(value, _internals.fake_tensor.FakeTensor | DatalessTensor) or value.is_meta
    )
