"""Keeps a running total of a rank's memory as a schedule is played, and remembers where each phase peaks."""

from typing import NamedTuple

from hp_census._schedule.profile import Span
from hp_census._trace.memory import Category


class Moment(NamedTuple):
    """A state of the ledger, and the ticks of the trace that ran on top of it, if any."""

    total: int
    span: Span | None


class Peak(NamedTuple):
    total: int
    held: dict[Category, int]
    span: Span | None
    site: tuple[str, str]  # The module and the operator, where no span tells them.
    moments: list[Moment]  # The whole pass in which the peak is.
    micro_batches: float  # How many have run the forward of all the rank's stages, and not yet the backward.


class Ledger:
    def __init__(self) -> None:
        self.held = dict.fromkeys(Category, 0)
        self.peaks: dict[str, Peak] = {}
        self._total = 0
        self.begin("forward", 0)

    def begin(self, phase: str, micro_batches: float) -> None:
        self._phase, self._micro_batches = phase, micro_batches
        self._moments: list[Moment] = []

    def add(self, category: Category, nbytes: int) -> None:
        self.held[category] += nbytes
        self._total += nbytes

    def run(self, span: Span, level: int) -> None:
        """Play a span, which takes the micro-batch from `level`, as the ledger counts it now, to `span.after`."""
        self._observe(Category.SAVED, -level, span, ("", ""))
        self.add(Category.SAVED, span.after - level)

    def touch(self, site: tuple[str, str], scratch: int = 0) -> None:
        """Take note of the present total, with `scratch` bytes that are freed again at once."""
        self._observe(Category.TEMPORARY, scratch, None, site)

    def _observe(self, category: Category, extra: int, span: Span | None, site: tuple[str, str]) -> None:
        self._moments.append(Moment(self._total + extra, span))
        on_top = extra + (span.peak if span else 0)
        if self._phase not in self.peaks or self._total + on_top > self.peaks[self._phase].total:
            held = {**self.held, category: self.held[category] + on_top}
            self.peaks[self._phase] = Peak(self._total + on_top, held, span, site, self._moments, self._micro_batches)
