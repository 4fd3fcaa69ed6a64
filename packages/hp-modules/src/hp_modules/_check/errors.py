"""How far a step's results are from those of the reference step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 2**24  # elements compared at a time, so that the comparison needs little of the device's memory


class Reference(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]  # on the host, for each parameter that got one


class GradientError(NamedTuple):
    """Sums over the elements of a gradient g and its reference r, so the errors of several can be added."""

    size: float
    reference: float  # r * r
    squared: float  # (g - r) * (g - r)
    along: float  # (g - r) * r


@dataclass(frozen=True)
class Errors:
    loss: float  # the step's own
    gradients: dict[str, GradientError]
    picks: dict[str, float]  # the share of each indexer's picks that differ


def errors_of(
    loss: float, gradients: Mapping[str, Tensor | None], scale: float, picks: Mapping[str, float], reference: Reference
) -> Errors:
    """The gradients are those of the loss times `scale`. A missing gradient counts as zeros."""
    found = {}
    for name, gradient in gradients.items():
        expected = reference.gradients.get(name)
        if gradient is None and expected is not None:
            gradient = torch.zeros_like(expected)
        if gradient is not None:
            expected = torch.zeros(gradient.shape, device="cpu") if expected is None else expected
            found[name] = (
                _error(gradient.to_dense(), scale, expected) if gradient.numel() else GradientError(0, 0, 0, 0)
            )
    return Errors(loss, found, dict(picks))


def _error(gradient: Tensor, scale: float, expected: Tensor) -> GradientError:
    sums = torch.zeros(3, dtype=torch.float64, device="cpu")
    for actual, wanted in zip(gradient.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True):
        wanted = wanted.to(actual.device)
        difference = actual.to(wanted.dtype) / scale - wanted
        sums += torch.stack(
            [(wanted * wanted).sum(), (difference * difference).sum(), (difference * wanted).sum()]
        ).cpu()
    return GradientError(gradient.numel(), *sums.tolist())


def total(errors: list[GradientError]) -> GradientError:
    return GradientError(*(sum(each[field] for each in errors) for field in range(4)))
