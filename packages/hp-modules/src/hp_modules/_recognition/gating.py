"""The gate between the projections of an MLP or an expert: `act(gate) * up`, and its variants."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import hp_eager
from hp_modules._core.errors import LeftAlone
from hp_modules._recognition.probe import Watch
from hp_modules._recognition.structure import children_of


class Gating(NamedTuple):
    """The options of `swiglu`."""

    activation: str = "silu"
    limit: float | None = None
    alpha: float | None = None
    adds_one: bool = False  # to `up`
    interleaved: bool = False

    def options(self) -> dict[str, Any]:
        """The keywords that differ from the operator's defaults."""
        options: dict[str, Any] = {} if self.activation == "silu" else {"activation": self.activation}
        options["limit"] = self.limit
        if self.alpha is not None:
            options["alpha"] = self.alpha
        if self.adds_one:
            options["up_offset"] = 1.0
        return options | {"interleaved": True} if self.interleaved else options

    def reference(self, gate_up: Tensor) -> Tensor:
        return hp_eager.swiglu(gate_up, **self.options())


def limit_seen(watch: Watch) -> float | None:
    """The one bound at which the watched code clamps, either way, or None if it does not clamp."""
    limits = {abs(bound) for bound in watch.bounds}
    if len(limits) > 1 or 0 in limits:
        raise LeftAlone(f"it clamps at {sorted(watch.bounds)}, and a fused gate has only one positive limit")
    return next(iter(limits), None)


def magnitudes(limit: float | None) -> Tensor:
    """`[6]`: sizes for the rows of a trial, on both sides of the limit and far beyond any usual activation."""
    return torch.tensor([0.1, 1.0, 3.0, 1e4, (limit or 20) / 2, (limit or 20) * 3], dtype=torch.float32)


def gatings(watch: Watch, *, with_variants: bool) -> Iterator[Gating]:
    """Every gating that the watched code might be. Only experts have the variants of gpt-oss."""
    limit = limit_seen(watch)
    yield from (Gating(activation, limit) for activation in ("silu", "gelu_tanh", "gelu"))
    if with_variants:
        alphas = [number for number in sorted(watch.numbers) if number > 0 and number % 1]
        for alpha, adds_one, interleaved in product([None, *alphas], (False, True), (False, True)):
            yield Gating("silu", limit, alpha, adds_one, interleaved)


def skipped_children(module: nn.Module, called: tuple[str, ...] = ()) -> tuple[tuple[str, type], ...]:
    """The name and class of each child whose work a fused forward does itself, such as the activation."""
    children = {name: child for name, child in children_of(module).items() if name not in called}
    for name, child in children.items():
        if child._modules or next(child.parameters(), None) is not None:
            raise LeftAlone(f"its {name} has weights or children of its own")
    return tuple((name, type(child)) for name, child in children.items())
