"""Compressors and indexers, which no factory claims, are fused with their layers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hp_modules._core.dependencies import collecting
from hp_modules._core.factory import Context
from hp_modules._core.forwards import runs_fused_forward
from hp_modules._core.fusion import is_in_effect
from hp_modules._core.guards import belongs_to_fsdp, hooks_of
from hp_modules._core.zero3 import is_zero3_hook

_Replace = Callable[[Any, Context], nn.Module]


def replace_part(replace: _Replace, part: nn.Module, context: Context) -> nn.Module:
    """The part gets a guard of its own, and when that fails `replace` runs again in place of the factory."""
    assert context is not None
    kept = {name: context[name] for name in ("factory", "backend", "backends", "request")}
    with collecting():
        return replace(part, {**context, "run_again": functools.partial(_replace_again, replace, kept)})


def is_ours_alone(part: nn.Module) -> bool:
    """Whether a call of the part runs our forward, and no hook but those that gather its weights."""
    is_ours = runs_fused_forward(part) and is_in_effect(part)
    return is_ours and all(is_zero3_hook(hook) or belongs_to_fsdp(hook) for hook in hooks_of(part))


def _replace_again(
    replace: _Replace, kept: Mapping[str, Any], /, *, module: nn.Module, context: Mapping[str, Any], **request: Any
) -> nn.Module:
    return replace_part(replace, module, {**kept, **context})
