"""One row of the table of trainers' functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from hp_ops.backends import backend_for

# Runs the trainer's code on a `TinyModel`, and returns tensors in any nesting.
Case = Callable[[ModuleType, Any], Any]


@dataclass(frozen=True)
class Call:
    """One call of a trainer's function."""

    stock: Callable[[], Any]  # makes the call as the trainer wrote it
    caller: str  # the name of the function that it comes from
    backends: str

    def backend(self, operator: str) -> str:
        return backend_for(operator, self.backends)


@dataclass(frozen=True, eq=False)
class Entry:
    """Functions of one module that are replaced together.

    `replacements` has ours for each name, which may be `Class.method`, or `module:name` for another module's. Ours
    takes a `Call`, and then by name those of the trainer's arguments that it can honour. A call that gives any other
    argument a value but its default goes to the trainer's code.
    """

    title: str
    module: str
    replacements: Mapping[str, Callable[..., Any]]
    case: Case
    reference: Case | None = None  # what the case must give, where the trainer's own code cannot run it on a host
