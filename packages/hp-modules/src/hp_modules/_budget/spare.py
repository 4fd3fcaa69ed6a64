"""`auto`: how much memory a batch leaves unused when every layer is computed again.

A few batches keep nothing, and their peak is measured. From those, the peak of any other batch has an upper bound. The
optimizer's state and accumulated gradients count as they appear, in the memory that is in use when a batch begins.
The update's own scratch does not matter, because all that was kept has been freed by then.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from hp_modules._budget.memory import Memory, safe_peak

# A measurement is close enough if the batch has at least this share of its size, and at most this multiple.
_LEAST_SHARE, _MOST_GROWTH = 0.6, 1.1


class Batch(NamedTuple):
    size: int  # the elements of the layers' input
    length: int
    trained: int  # how many weights get a gradient
    accumulates: bool  # whether they have one already

    @staticmethod
    def of(decoder: nn.Module, hidden: Tensor) -> "Batch":
        trained = [weight for weight in decoder.parameters() if weight.requires_grad]
        length = hidden.shape[1] if hidden.dim() > 2 else hidden.shape[0]
        accumulates = any(weight.grad is not None for weight in trained)
        return Batch(max(hidden.numel(), 1), max(length, 1), len(trained), accumulates)


class _Measurement(NamedTuple):
    batch: Batch
    start: int  # the bytes in use before the first layer
    peak: int  # the most that were in use from then to the end of backward

    def applies_to(self, batch: Batch) -> bool:
        """A batch that found its gradients allocated says too little about one that must allocate them."""
        return batch.trained == self.batch.trained and (batch.accumulates or not self.batch.accumulates)

    def growth(self, batch: Batch) -> float:
        """Memory grows at most with the tokens, or with the tokens times the length, as a matrix of scores does."""
        more = batch.size / self.batch.size
        return max(1.0, more, more * batch.length / self.batch.length)

    def bound(self, batch: Batch, start: int) -> int:
        return max(start, self.start) + int((self.peak - self.start) * self.growth(batch))

    def is_close(self, batch: Batch) -> bool:
        is_alike = batch.accumulates == self.batch.accumulates
        return is_alike and batch.size >= _LEAST_SHARE * self.batch.size and self.growth(batch) <= _MOST_GROWTH


@dataclass(eq=False)
class Allowance:
    """What may be kept while one forward waits for its backward."""

    bytes: int
    is_rough: bool = False  # A measurement of such a batch might allow more.
    finish: Callable[[], None] | None = None  # It completes a measurement at the end of backward.


class Spare:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._measurements: list[_Measurement] = []
        self._measuring: weakref.WeakSet[Allowance] = weakref.WeakSet()
        self.wants_measurement = False  # A rough allowance has turned out too small.

    def allowance(self, batch: Batch, waiting: list[Allowance], kept: int, drop_all: Callable[[], object]) -> Allowance:
        """`waiting` are earlier forwards that await a backward. `kept` is what they keep, and `drop_all` frees that."""
        for abandoned in self._measuring.difference(waiting):
            abandoned.finish = None
        start = self._memory.in_use() - kept
        known = [each for each in self._measurements if each.applies_to(batch)]
        spare = safe_peak(self._memory) - min(each.bound(batch, start) for each in known) if known else 0
        if any(each.is_close(batch) for each in known):
            return Allowance(max(spare, 0))
        is_measuring = any(each.finish is not None for each in self._measuring)
        if spare > 0 and not self.wants_measurement and not is_measuring:
            return Allowance(spare, is_rough=True)
        drop_all()
        if not is_measuring:  # An earlier forward's measurement needs the peak so far.
            self._memory.reset_peak()
        self.wants_measurement = False
        allowance = Allowance(0, finish=functools.partial(self._record, batch, self._memory.in_use()))
        self._measuring.add(allowance)
        return allowance

    def _record(self, batch: Batch, start: int) -> None:
        self._measurements.append(_Measurement(batch, start, max(self._memory.peak(), start)))
