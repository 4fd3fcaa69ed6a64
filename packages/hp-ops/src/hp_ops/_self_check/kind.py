"""A kind of call: its small case, and the modes that it runs under."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from hp_ops._self_check.call import Description

# The first is no multiple of any tile, and crosses a chunk of 64. The others are for a kernel that refuses it.
TOKENS = (68, 128, 1024)

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    """Two kinds are equal if their `text` is."""

    text: str
    operator: str = field(compare=False)
    folder: str = field(compare=False)
    call: Description = field(compare=False)  # The first call of this kind that was seen.
    autocast: torch.dtype | None = field(compare=False)

    def small_case(self, tokens: int) -> Arguments:
        return _small_case(self.folder, self.operator, tokens, self.call)

    def private_case(self, arguments: Arguments) -> tuple[Callable[..., Any], Arguments] | None:
        """A function of the folder that launches other forms of our kernels after this call, and its arguments."""
        build = getattr(importlib.import_module(f"{self.folder}.small_case"), "private_case", None)
        return None if build is None else build(**arguments)


def _small_case(folder: str, operator: str, tokens: int, call: Description) -> Arguments:
    build = getattr(importlib.import_module(f"{folder}.small_case"), operator)
    return {**dict(call), **build(tokens, **dict(call))}


def _class_of(value: object) -> str:
    """Kernels may leave out a factor of 1 or a term of 0. Any other number may drift, so only its size counts."""
    if isinstance(value, float) and math.isfinite(value) and value not in (0, 1):
        return f"about {math.copysign(2 ** (round(4 * math.log2(abs(value))) / 4), value):.2g}"
    return repr(value)


@functools.lru_cache(1024)
def kind_of(folder: str, operator: str, call: Description, autocast: torch.dtype | None, deterministic: str) -> Kind:
    case = _small_case(folder, operator, TOKENS[0], call)
    arguments = ", ".join(f"{name}={_class_of(value)}" for name, value in case.items())
    text = f"{operator}({arguments}), autocast {autocast}, deterministic {deterministic}"
    return Kind(text, operator, folder, call, autocast)
