"""Other modules' globals: their references to a vendor's library, and their caches."""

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
from hp_census._trace.hollow import Hollow

_LEFT_ALONE = {*sys.stdlib_module_names, *LIBRARIES, "torch", "sympy", "numpy", "hp_census"} - {"__main__"}
_MEMOIZED = type(functools.cache(len))
_CONTAINERS = (dict, list, set, tuple)
_DEPTH = 4  # how far into nested containers a cache is searched

_Globals = dict[str, Any]


class ModuleState:
    """Every module's globals as they are now, to go back to."""

    def __init__(self) -> None:
        self._before = {id(names): (names, dict(names)) for names in _all_globals()}
        # They are held, so that no new tensor can get one's id.
        self._old_fakes = {
            id(fake): fake for _, names in self._before.values() for value in names.values() for fake in _fakes(value)
        }

    def rebind(self, stand_ins: Mapping[int, object]) -> None:
        """`stand_ins` goes by the id of the object that each replaces."""
        for names, before in self._before.values():
            names.update({name: stand_ins[id(value)] for name, value in before.items() if id(value) in stand_ins})

    def restore(self, *, stand_ins_stay: bool) -> None:
        scripts = _running_at_top_level()
        for names in _all_globals():
            before = self._before.get(id(names), (names, None))[1]
            for name, value in list(names.items()):
                if type(value) in (Kernel, StandIn):
                    if before is not None and name in before:
                        names[name] = before[name]
                    elif not stand_ins_stay:
                        names[name] = real_one(value) or value
                # A script's other globals are its results.
                elif (id(names) not in scripts or "cache" in name.lower()) and self._is_stale(value):
                    self._drop(names, name, before)

    def _is_stale(self, value: object) -> bool:
        return any(id(fake) not in self._old_fakes for fake in _fakes(value))

    def _drop(self, names: _Globals, name: str, before: _Globals | None) -> None:
        value = names[name]
        if isinstance(value, _MEMOIZED):
            value.cache_clear()
        elif isinstance(value, dict | list | set):
            self._prune(value)
        elif before is None:  # imported inside the block, so its first value is unknown
            names[name] = None
        elif name in before:
            names[name] = before[name]
        else:
            del names[name]

    def _prune(self, cache: dict[Any, Any] | list[Any] | set[Any]) -> None:
        if isinstance(cache, dict):
            for key in [key for key, entry in cache.items() if self._is_stale(key) or self._is_stale(entry)]:
                del cache[key]
        elif isinstance(cache, list):
            cache[:] = [entry for entry in cache if not self._is_stale(entry)]
        else:
            cache.difference_update([entry for entry in cache if self._is_stale(entry)])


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


def _fakes(value: Any, depth: int = _DEPTH) -> Iterator[Tensor]:
    """The tensors without contents in a value. It asks for types alone, because proxies act on any other question."""
    kind = type(value)
    if issubclass(kind, Tensor):
        if issubclass(kind, FakeTensor | Hollow) or value.is_meta:
            yield value
    elif depth and (issubclass(kind, _CONTAINERS) or kind is _MEMOIZED):
        for part in gc.get_referents(value):
            if issubclass(type(part), (Tensor, *_CONTAINERS)):
                yield from _fakes(part, depth - 1)
