"""Compressors and indexers, which no factory claims, are fused with their layers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hp_modules._core.dependencies import collecting
from hp_modules._core.factory import Context

_Replace = Callable[[Any, Context], nn.Module]


def replace_part(replace: _Replace, part: nn.Module, context: Context) -> nn.Module:
    """The part gets a guard of its own, and when that fails `replace` runs again in place of the factory."""
    assert context is not None
    kept = {name: context[name] for name in ("factory", "backend", "backends", "request")}
    with collecting():
        return replace(part, {**context, "run_again": functools.partial(_replace_again, replace, kept)})


def _replace_again(
    replace: _Replace, kept: Mapping[str, Any], /, *, module: nn.Module, context: Mapping[str, Any], **request: Any
) -> nn.Module:
    return replace_part(replace, module, {**kept, **context})
