"""The factories and the modules that a user wants left alone."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn


def skip_names(skip: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"skip takes factories' names and patterns of modules as text, not {type(name).__name__}")
        if not name.strip():
            raise ValueError("skip takes a factory's name or a pattern of modules, not an empty text")
    return tuple(dict.fromkeys(name.strip() for name in names))


class Skips:
    """Each name is a factory's, or a pattern. A pattern covers the modules that it matches and all inside them."""

    def __init__(self, names: tuple[str, ...], modules_by_name: Mapping[str, list[nn.Module]]) -> None:
        self._names, self._used = names, set[str]()
        self._covered = {
            pattern: {
                part
                for name, modules in modules_by_name.items()
                if fnmatchcase(name, pattern)
                for module in modules
                for part in module.modules()
            }
            for pattern in names
        }

    def reason(self, module: nn.Module, factory: str) -> str | None:
        """Why this factory must leave this module alone, or None."""
        found = [
            name
            for name in self._names
            if name in (factory, factory.rpartition(".")[2]) or module in self._covered[name]
        ]
        self._used.update(found)
        return f"skip names {found[0]}" if found else None

    def unused(self, factories: Collection[str]) -> list[str]:
        """A sentence for each name that has held nothing back."""
        spellings, notes = {factory.lower(): factory for factory in factories}, []
        for name in self._names:
            if name not in self._used:
                close = [] if name in factories else difflib.get_close_matches(name.lower(), spellings, 1, 0.8)
                advice = f"; did you mean {spellings[close[0]]}?" if close else ""
                notes.append(f"skip {name!r} matches nothing that would be fused{advice}")
        return notes
