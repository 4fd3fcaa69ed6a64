"""How a factory declares that its layer mixes tokens, and does so rightly when they are split among ranks."""

from typing import Any

import torch
from torch import nn


class Splittable:
    """A base of such a layer's settings. The layer finds the `Split` under the keyword `SPLIT`, or in a `SplitMask`."""

    def why_not_split(self, layer: nn.Module) -> str | None:
        """What keeps the layer from running on a stretch now. Every split call asks, and all ranks must agree."""
        return None

    def stretch_multiple(self, layer: nn.Module) -> int:
        """A number that must divide each rank's count of tokens."""
        return 1

    def stand_in(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Results of the right shapes for a call, made without mixing tokens. `layer` is a copy with fake weights."""
        return torch.empty_like(args[0] if args else kwargs["hidden_states"])


class CannotSplit(ValueError):
    """`layer` cannot run on a part of the tokens. The decoder puts the layer's name in the message."""

    def __init__(self, layer: nn.Module, reason: str, name: str = "") -> None:
        kind = type(layer).__name__
        super().__init__(f"context parallelism cannot split {f'{name} ({kind})' if name else kind}: {reason}")
        self.layer, self.reason = layer, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


def cannot_split(layer: nn.Module, reason: str) -> CannotSplit:
    """The error to raise in place of running a stock forward on a stretch."""
    return CannotSplit(layer, reason)
