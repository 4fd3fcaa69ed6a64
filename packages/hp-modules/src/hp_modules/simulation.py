"""An activation budget's decision, apart from a real step. This is how hp-census prices one.

In a dry run of `hp_ops.simulation.simulate`, a model's own budget does nothing. A tool pins each layer instead, learns
the layers' sizes from one trace, has `share_budget` decide, and traces the decision.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from hp_modules._budget.budget import budgets_in
from hp_modules._budget.checkpoints import outermost_checkpoint
from hp_modules._budget.layer_call import LayerCall
from hp_modules._budget.ledger import Ledger
from hp_modules._core.fusion import find_fusion

__all__ = ["LayerSize", "PinnedCheckpoint", "Share", "budget_of", "is_fused", "pin", "share_budget"]

Keeps = Literal["nothing", "attention", "layer"]


class LayerSize(NamedTuple):
    attention: int  # the bytes of attention's results
    other: int  # those of all else that the layer saves, beyond what its checkpoint holds


class Share(NamedTuple):
    keeps: Keeps
    bytes: int
    passing: int  # what earlier layers hold during this one's forward, and give up before the backward


@dataclass(eq=False)
class PinnedCheckpoint:
    """A layer's checkpoint function with a fixed decision. `size` is None until it has been called."""

    layer: nn.Module
    stock: Callable[..., Any]
    keeps: Keeps
    size: LayerSize | None = None

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.stock(function, *args, **kwargs)
        call = LayerCall(self.layer, contextlib.nullcontext)
        output = call.run(self.stock, function, *args, **kwargs)
        self.size = LayerSize(call.attention_bytes, call.other_bytes)
        if self.keeps != "layer":
            call.drop_layer()
        if self.keeps == "nothing":
            call.drop_attention()
        return output


def is_fused(model: nn.Module) -> bool:
    """Whether any module of the model is fused."""
    return any(find_fusion(module) is not None for module in model.modules())


def budget_of(model: nn.Module) -> int | str | None:
    """The model's budget: bytes, "auto" or None."""
    return next((budget.limit for budget in budgets_in(model)), None)


def pin(layer: nn.Module, keeps: Keeps) -> PinnedCheckpoint | None:
    """Make a layer run as under a budget that lets it keep this much. None if no budget could serve its checkpoint."""
    for module, name in outermost_checkpoint(layer):
        pinned = vars(module)[name] = PinnedCheckpoint(module, vars(module)[name], keeps)
        return pinned
    return None


@dataclass(eq=False)
class _Call:
    attention_bytes: int
    other_bytes: int
    keeps: Keeps = "layer"

    def drop_layer(self) -> None:
        self.other_bytes, self.keeps = 0, "attention" if self.attention_bytes else "nothing"

    def drop_attention(self) -> None:
        self.attention_bytes, self.keeps = 0, "nothing"


def share_budget(sizes: Sequence[LayerSize], budget: int) -> list[Share]:
    """What each layer of one forward keeps, under a budget of so many bytes."""
    ledger, calls, held = Ledger(), [_Call(*size) for size in sizes], []
    for call in calls:
        held.append(ledger.bytes)
        ledger.add(call)
        ledger.shrink(budget)
    shares, lasting = [], 0
    for call, before in zip(calls, held, strict=True):
        shares.append(Share(call.keeps, call.attention_bytes + call.other_bytes, before - lasting))
        lasting += shares[-1].bytes
    return shares
