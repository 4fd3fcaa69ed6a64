"""Other modules' globals: their references to a vendor's library, and their caches."""

import builtins
import functools
import gc
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from hp_census._contracts.registry import LIBRARIES
from hp_census._contracts.stand_ins import Kernel, StandIn, real_one
from hp_census._trace.tensor import Hollow

_LEFT_ALONE = {*sys.stdlib_module_names, *LIBRARIES, "torch", "sympy", "numpy", "hp_census"} - {"__main__"}
_MEMOIZED = type(functools.cache(len))
_CONTAINERS = (dict, list, set, tuple)
_DEPTH = 4  # how far into nested containers a cache is searched

_Globals = dict[str, Any]


class ModuleState:
    """Every module's globals, and the containers among them, as they are now."""

    def __init__(self) -> None:
        # By id. Each entry holds its object, so that no new one can get that id.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._modules = list(_all_globals())
        for part in _parts(self._modules, _DEPTH + 2):
            kind = type(part)
            copy = dict.copy(part) if issubclass(kind, dict) else list.copy(part) if issubclass(kind, list) else None
            self._copies[id(part)] = part, copy

    def rebind(self, stand_ins: Mapping[int, object]) -> None:
        """`stand_ins` goes by the id of the object that each replaces."""
        for names in self._modules:
            names.update({name: stand_ins[id(value)] for name, value in list(names.items()) if id(value) in stand_ins})

    def restore(self, *, stand_ins_stay: bool) -> None:
        """Take the stand-ins out of every module, and the fake tensors that came since."""
        scripts, modules = _running_at_top_level(), list(_all_globals())
        any_stale = self._is_stale(modules, _DEPTH + 2)  # one search of everything is quicker than one for each
        for names in modules:
            before, stale = self._before(names), any_stale and self._is_stale(names, _DEPTH + 1)
            for name, value in list(names.items()):
                if type(value) is Kernel or type(value) is StandIn:
                    if before is not None and name in before:
                        names[name] = before[name]
                    elif not stand_ins_stay:
                        names[name] = real_one(value) or value
                # A script's other globals are its results.
                elif stale and (id(names) not in scripts or "cache" in name.lower()) and self._is_stale(value):
                    if before is not None:
                        self._revert(names, name)
                    elif not self._prune(value):
                        names[name] = None  # it was imported since, so what it began with is unknown

    def _before(self, container: object) -> Any:
        return self._copies.get(id(container), (None, None))[1]

    def _is_stale(self, value: object, depth: int = _DEPTH) -> bool:
        return any(_is_fake(part) and id(part) not in self._copies for part in _parts(value, depth))

    def _revert(self, table: dict[Any, Any], key: Any) -> None:
        before = self._before(table) or {}
        if key not in before:
            del table[key]
        elif before[key] is table[key]:
            self._prune(table[key])
        else:
            table[key] = before[key]

    def _prune(self, cache: Any) -> bool:
        """False if it is no container that can be changed."""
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
            yield object.__getattribute__(module, "__dict__")  # which does not wake a lazy module


def _running_at_top_level() -> set[int]:
    found, frame = set(), inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            found.add(id(frame.f_globals))
        frame = frame.f_back
    return found


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """The containers and fake tensors in a value. It goes by types alone, because proxies act on any other question."""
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
    return issubclass(type(value), Tensor) and (isinstance(value, FakeTensor | Hollow) or value.is_meta)
