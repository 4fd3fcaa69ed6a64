"""Keeps a running total of the memory that one pass adds, and remembers where that peaks."""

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


class Ledger:
    def __init__(self) -> None:
        self.held, self.total = dict.fromkeys(Category, 0), 0
        self.peak = Peak(0, dict(self.held), None, ("", ""))
        self.moments: list[Moment] = []

    def add(self, category: Category, nbytes: int) -> None:
        self.held[category] += nbytes
        self.total += nbytes

    def observe(self, category: Category, extra: int, span: Span | None, site: tuple[str, str] = ("", "")) -> None:
        """Take note of the present total, with `extra` bytes and a span's activations on top of it."""
        on_top = extra + (span.peak if span else 0)
        if not self.moments or self.total + on_top > self.peak.total:
            self.peak = Peak(self.total + on_top, {**self.held, category: self.held[category] + on_top}, span, site)
        self.moments.append(Moment(self.total + extra, span))
