"""Declares an option on a dataclass's field. Its flag, its keyword and its entry in the JSON all come from there."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from hp_census._inputs import parsing


class Kind(NamedTuple):
    """How a value is written. `read` takes the name by which an error calls the value, and then the value."""

    read: Callable[[str, Any], Any]
    metavar: str | None = None
    action: Any = "store"  # As in argparse.
    choices: Collection[str] = ()


SWITCH = Kind(parsing.boolean, action=argparse.BooleanOptionalAction)


def count(most: int, metavar: str = "N", least: int = 1) -> Kind:
    return Kind(functools.partial(parsing.count, least=least, most=most), metavar)


def number(least: float, most: float, metavar: str) -> Kind:
    return Kind(functools.partial(parsing.number, least=least, most=most), metavar)


def choice(*choices: str, **aliases: str) -> Kind:
    return Kind(functools.partial(parsing.choice, choices=choices, aliases=aliases), "NAME", choices=choices)


def some_of(*choices: str) -> Kind:
    def read(name: str, value: object) -> tuple[str, ...]:
        chosen = {parsing.choice(name, item, (*choices, "none")) for item in parsing.items(value)}
        return tuple(each for each in choices if each in chosen)

    return Kind(read, "LIST", "append", choices)


class Option(NamedTuple):
    section: str  # Of --help.
    default: Any
    kind: Kind
    summary: str

    @property
    def help(self) -> str:
        """The summary, with the choices and the default. A summary says itself what a default of None stands for."""
        default = getattr(self.default, "name", self.default)
        choices = ", ".join(f"{each} (default)" if each == default else each for each in self.kind.choices)
        if choices:
            return f"{self.summary}: {choices}" if self.summary else choices
        if default is True:
            return f"{self.summary} (default: on)"
        return f"{self.summary} (default {default:g})" if type(default) in (int, float) else self.summary


def section(title: str) -> Callable[..., Any]:
    """Returns the function that declares a field as an option in this section of --help."""

    def declare(default: Any, kind: Kind, summary: str = "") -> Any:
        return dataclasses.field(default=default, metadata={"option": Option(title, default, kind, summary)})

    return declare


def options_of(owner: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(owner) if field.metadata}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
