"""Lays out the page's two charts, which the templates draw. Coordinates are in SVG units."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hp_census._report import wording
from hp_census._report.figures import Figures

MOST_OVER = 3  # A layout that needs more than this many devices' memory would squeeze the others together.
_PHASE_WIDTHS = {"forward": 3, "backward": 4, "optimizer": 1.5}  # For a timeline that has no clock.


class Axis(NamedTuple):
    """Places the values from `low` to `high` between the coordinates `start` and `end`."""

    low: float
    high: float
    start: int
    end: int
    ticks: Sequence[float] = ()

    def __call__(self, value: float) -> float:
        return round(self.start + (self.end - self.start) * (value - self.low) / (self.high - self.low), 1)


class Curve(NamedTuple):
    points: list[tuple[float, float]]
    peak: tuple[float, float]
    is_crowded: bool  # Whether an earlier curve's label stands where this one's would.


class Chart(NamedTuple):
    x: Axis
    y: Axis
    capacity: int | None  # None if it lies too far beyond the peaks to be shown.


def is_timed(report: Figures) -> bool:
    return all(each.cost for each in wording.columns(report).values())


def phases(each: Figures, report: Figures) -> dict[str, tuple[float, list[int]]]:
    """Each phase's length in one of the report's columns, and the bytes alive in equal parts of it."""
    if each.cost is None or not is_timed(report):
        return {phase: (_PHASE_WIDTHS[phase], levels) for phase, levels in each.timeline.items()}
    return {phase: (part["seconds"], part["bytes"]) for phase, part in each.cost["timeline"].items()}


def timeline(report: Figures) -> tuple[Chart, list[Curve]]:
    """The bytes alive through the step. The columns share one clock, so the faster curve ends sooner."""
    columns = wording.columns(report).values()
    top = max(each.peak_bytes for each in columns)
    capacity = _capacity_near(report, top)
    top = max(top, capacity or 0, 6)
    longest = max(sum(length for length, _ in phases(each, report).values()) for each in columns)
    x = Axis(0, longest or 1, 80, 870)
    y = Axis(0, top, 290, 26, range(0, top + 1, 1 << math.ceil(math.log2(top / 6))))
    curves: list[Curve] = []
    for each in columns:
        points, start = [], 0.0
        for length, levels in phases(each, report).values():
            drawn = levels if len(levels) > 1 else levels * 20  # A lone level, as a timed update has, spans its phase.
            points += [(x(start + length * (index + 0.5) / len(drawn)), y(level)) for index, level in enumerate(drawn)]
            start += length
        peak = min(points, key=lambda point: point[1])
        is_crowded = any(abs(peak[0] - other.peak[0]) < 140 and abs(peak[1] - other.peak[1]) < 18 for other in curves)
        curves.append(Curve(points, peak, is_crowded))
    return Chart(x, y, capacity), curves


def frontier(entries: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The layouts that no other beats in both memory and time, by rising memory."""
    found: list[Mapping[str, Any]] = []
    for entry in sorted(entries, key=lambda each: (each["peak_bytes"], each["step_seconds"])):
        if not found or entry["step_seconds"] < found[-1]["step_seconds"]:
            found.append(entry)
    return found


def layouts(report: Figures) -> tuple[Chart, list[tuple[int | None, Mapping[str, Any]]]]:
    """Memory against speed. Returns the layouts to draw, each with its place in the search's list, the best last."""
    tried = report.tried or []
    entries = [entry for entry in tried if entry["peak_bytes"] <= MOST_OVER * (report.capacity_bytes or 0)] or tried
    peaks, speeds = [entry["peak_bytes"] for entry in entries], [entry["tokens_per_second"] for entry in entries]
    if capacity := _capacity_near(report, max(peaks)):
        peaks.append(capacity)
    unit = 1 << (10 * int(math.log(max(peaks), 1024)))
    across, up = (
        [unit * tick for tick in _ticks(min(peaks) / unit, max(peaks) / unit)],
        _ticks(min(speeds), max(speeds)),
    )
    chart = Chart(Axis(across[0], across[-1], 80, 860, across), Axis(up[0], up[-1], 320, 40, up), capacity)
    places = {tuple(entry["flags"]): place for place, entry in enumerate(report.search or (), 1)}
    dots = [(places.get(tuple(entry["flags"])), entry) for entry in entries]
    return chart, sorted(dots, key=lambda dot: -(dot[0] or math.inf))


def _capacity_near(report: Figures, peak: int) -> int | None:
    return report.capacity_bytes if report.capacity_bytes and report.capacity_bytes <= 2 * peak else None


def _ticks(low: float, high: float) -> list[float]:
    """Some round numbers, from at most `low` to at least `high`."""
    span = max(high - low, high / 10)
    unit = 10 ** math.floor(math.log10(span / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    return [step * index for index in range(max(math.ceil(low / step - 1.1), 0), math.floor(high / step + 1.1) + 1)]
