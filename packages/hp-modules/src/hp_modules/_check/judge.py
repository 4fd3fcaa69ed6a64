"""Whether a fused step is as close to the reference as the stock step's own rounding error allows.

Each gradient faces two tests: its error, and the part of its error that lies along the gradient, may each be a few
times stock's. The second test is the sharper, because rounding errors point anywhere, whereas a wrong factor scales the
whole gradient.
"""

import math
import re
from collections import defaultdict
from typing import NamedTuple

import torch

from hp_modules._check.errors import Errors, GradientError, total


class Floors(NamedTuple):
    """Relative errors that are allowed on top of a multiple of stock's, which may be small by luck."""

    loss: float
    error: float
    scale: float


# In 16 bits, one value that is rounded across a clamp's bound changes a small batch's gradients by a few percent.
_FLOORS_16_BITS = Floors(loss=2e-3, error=4e-2, scale=2e-2)
# Transformers computes the loss in fp32 even in the float64 step, so stock's error leaves out the loss's own.
_FLOORS_32_BITS = Floors(loss=1e-4, error=2e-3, scale=2e-3)
_FACTOR = 3.0
# The error of a few elements is itself noisy, so their factor is larger. Below this many there is no test of scale.
_FEW_ELEMENTS = 12
# A gradient far below the model's average is a difference of large terms, and is judged as if it were this share of it.
_SMALLEST_SHARE = 0.02
_PICKS_FLOOR = 0.1  # An indexer's scores are often equal, and any of the equal keys may be picked.
_USELESS_ERROR = 0.5


def relative_error(errors: Errors) -> float:
    return _relative(total(list(errors.gradients.values())))


def is_finite(errors: Errors) -> bool:
    return math.isfinite(errors.loss) and all(math.isfinite(each.squared) for each in errors.gradients.values())


def _relative(error: GradientError) -> float:
    return math.sqrt(error.squared / error.reference) if error.reference else 0.0


def _kind(name: str) -> str:
    """The same parameter of each layer has one kind."""
    return re.sub(r"\d+", "*", name)


class Judge:
    def __init__(self, loss: float, stock: Errors, dtype: torch.dtype) -> None:
        """`loss` is the reference's, and `dtype` the coarsest that the steps compute in."""
        self._loss, self._first, self._whole = loss, stock, total(list(stock.gradients.values()))
        self._floors = _FLOORS_16_BITS if dtype.itemsize == 2 else _FLOORS_32_BITS
        # These are the largest errors of the stock steps so far. Those of a gradient go by its name.
        self._loss_error = self._whole_error = self._picks = 0.0
        self._errors: dict[str, float] = defaultdict(float)
        self._along: dict[str, float] = defaultdict(float)
        self.add(stock)

    def add(self, stock: Errors) -> None:
        """Take in one more stock step, whose roundings fell differently. That can only raise the limits."""
        if not is_finite(stock):
            return
        self._loss_error = max(self._loss_error, abs(stock.loss - self._loss))
        self._whole_error = max(self._whole_error, relative_error(stock))
        self._picks = max([self._picks, *stock.picks.values()])
        kinds = defaultdict(list)
        for name, error in stock.gradients.items():
            kinds[_kind(name)].append(error)
        by_kind = {kind: _relative(total(errors)) for kind, errors in kinds.items()}
        for name, error in stock.gradients.items():
            norm = math.sqrt(error.reference)
            self._errors[name] = max(self._errors[name], math.sqrt(error.squared), norm * by_kind[_kind(name)])
            self._along[name] = max(self._along[name], abs(error.along) / norm if norm else 0.0)

    def objection(self) -> str | None:
        """Why the stock step is no yardstick, if it is not."""
        if not is_finite(self._first):
            return "the stock step's own loss or gradients are not finite, so nothing can be judged by them"
        if not self._whole.reference:
            return "every gradient of the stock step is zero, so nothing can be judged by them"
        if self._whole_error > _USELESS_ERROR:
            return f"the stock step's own gradients are {self._whole_error:.0%} off, so nothing can be judged by them"
        return None

    def mismatches(self, fused: Errors) -> list[str]:
        if not is_finite(fused):
            names = [name for name, error in fused.gradients.items() if not math.isfinite(error.squared)]
            what = f"gradient of {names[-1]}" if math.isfinite(fused.loss) else "loss"
            return [f"the fused step's {what} is not finite"]
        return [*self._loss_mismatch(fused), *self._gradient_mismatches(fused), *self._pick_mismatches(fused)]

    def _loss_mismatch(self, fused: Errors) -> list[str]:
        allowed = _FACTOR * self._loss_error + self._floors.loss * max(abs(self._loss), 1.0)
        error = abs(fused.loss - self._loss)
        return [f"the loss is {error:.2g} off, where {allowed:.2g} is allowed"] if error > allowed else []

    def _gradient_mismatches(self, fused: Errors) -> list[str]:
        excesses = {name: self._excess(name, error) for name, error in fused.gradients.items() if error.size}
        wrong = [name for name, excess in excesses.items() if excess > 1]
        if not wrong:
            return []
        worst = max(wrong, key=excesses.__getitem__)
        error, stock = fused.gradients[worst], self._first.gradients.get(worst)
        how = "not zero, as stock's is"
        if stock is not None and error.reference:
            how = f"{_relative(error):.2%} off, where stock's is {_relative(stock):.2%} off"
        return [f"{len(wrong)} of {len(excesses)} gradients differ; that of {worst} is {how}"]

    def _excess(self, name: str, fused: GradientError) -> float:
        """A gradient's error over what is allowed, in the test that it does worse in."""
        size, norm = fused.size, math.sqrt(fused.reference)
        weight = max(norm, _SMALLEST_SHARE * math.sqrt(self._whole.reference / self._whole.size * size))
        factor, noise = _FACTOR * (1 + _FEW_ELEMENTS / (2 * size)), self._errors[name]
        if size < _FEW_ELEMENTS:
            noise = max(noise, weight * self._whole_error)
        excess = math.sqrt(fused.squared) / (factor * noise + self._floors.error * weight)
        if size < _FEW_ELEMENTS or not norm:
            return excess
        return max(excess, abs(fused.along) / norm / (factor * self._along[name] + self._floors.scale * weight))

    def _pick_mismatches(self, fused: Errors) -> list[str]:
        name = max(fused.picks, key=fused.picks.__getitem__, default=None)
        if name is None or fused.picks[name] <= _FACTOR * self._picks + _PICKS_FLOOR:
            return []
        return [f"{name} picks {fused.picks[name]:.0%} other keys, where stock picks {self._picks:.0%}"]
