"""A case that can be drawn for any number of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hp_ops._conformance.cases import Case, Draw


@dataclass(frozen=True)
class Layer:
    """A suite's `realistic` case. The benchmarks take fewer tokens in the interpreter, and more on an accelerator."""

    at: Callable[[int], Case]
    tokens: int = 1024

    def __call__(self, draw: Draw) -> dict[str, Any]:
        return self.at(self.tokens)(draw)
