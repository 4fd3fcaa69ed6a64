"""Draws the layouts that a search tried: memory against speed, with the frontier marked."""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hp_census._report.figures import Figures
from hp_census._report.planning import duration, how_to
from hp_census._report.wording import printable, size

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 860, 40, 320  # The edges of the plot area, in SVG units.
_MOST_OVER = 3  # A layout that needs more than this many devices' memory would squeeze the others together.
_LEGEND = (
    "Each dot is a layout that was tried. A filled one fits, with room for the allocator's reserve. "
    "The line is the frontier: no layout is both smaller and faster than one on it."
)


def frontier(entries: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The layouts that no other beats in both memory and time, by rising memory."""
    found: list[Mapping[str, Any]] = []
    for entry in sorted(entries, key=lambda each: (each["peak_bytes"], each["step_seconds"])):
        if not found or entry["step_seconds"] < found[-1]["step_seconds"]:
            found.append(entry)
    return found


def _ticks(low: float, high: float) -> list[float]:
    """Some round numbers, from at most `low` to at least `high`."""
    span = max(high - low, high / 10)
    unit = 10 ** math.floor(math.log10(span / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 6)
    return [
        step * index for index in range(math.ceil(low / step - 1.1), math.floor(high / step + 1.1) + 1) if index >= 0
    ]


def render_frontier(report: Figures) -> str:
    capacity, tried = report.capacity_bytes or 0, report.tried or []
    entries = [entry for entry in tried if entry["peak_bytes"] <= _MOST_OVER * capacity] or tried
    if not entries:
        return ""
    peaks, speeds = [entry["peak_bytes"] for entry in entries], [entry["tokens_per_second"] for entry in entries]
    shows_capacity = capacity <= 2 * max(peaks)
    peaks += [capacity] * shows_capacity
    unit = 1 << (10 * int(math.log(max(peaks), 1024)))
    across, up = (
        [unit * tick for tick in _ticks(min(peaks) / unit, max(peaks) / unit)],
        _ticks(min(speeds), max(speeds)),
    )

    def x(nbytes: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (nbytes - across[0]) / (across[-1] - across[0]), 1)

    def y(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (speed - up[0]) / (up[-1] - up[0]), 1)

    parts = [f'<text x="{_LEFT - 70}" y="{_TOP - 22}">tokens/s a device, modelled</text>']
    for speed in up:
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(speed)}" y2="{y(speed)}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(speed) + 4}" text-anchor="end">{speed:,.7g}</text>')
    for nbytes in across:
        anchor = "end" if nbytes == across[-1] else "middle"
        label = size(nbytes).replace(".00 ", " ").replace(".0 ", " ")
        parts.append(f'<text x="{x(nbytes)}" y="{_BOTTOM + 20}" text-anchor="{anchor}">{label}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 40}" text-anchor="middle">peak memory</text>')
    if shows_capacity:
        parts.append(f'<line class="capacity" x1="{x(capacity)}" x2="{x(capacity)}" y1="{_TOP}" y2="{_BOTTOM}"/>')
        parts.append(f'<text class="limit" x="{x(capacity)}" y="{_TOP - 6}" text-anchor="middle">capacity</text>')
    line = " ".join(f"{x(entry['peak_bytes'])},{y(entry['tokens_per_second'])}" for entry in frontier(entries))
    parts.append(f'<polyline class="curve frontier" points="{line}"/>')
    numbers = {tuple(entry["flags"]): number for number, entry in enumerate(report.search or (), 1)}
    # The listed layouts are drawn last, and the best of them on top.
    for entry in sorted(entries, key=lambda each: -numbers.get(tuple(each["flags"]), math.inf)):
        number, place = numbers.get(tuple(entry["flags"])), (x(entry["peak_bytes"]), y(entry["tokens_per_second"]))
        tip = f"{size(entry['peak_bytes'])}, {duration(entry['step_seconds'])}: {how_to(entry)}"
        text = f'<text class="rank" x="{place[0]}" y="{place[1] + 4}" text-anchor="middle">{number}</text>' * bool(
            number
        )
        parts.append(
            f'<g><title>{html.escape(printable(tip))}</title><circle class="{"within" if entry["fits"] else "over"}" '
            f'cx="{place[0]}" cy="{place[1]}" r="{9 if number else 4}"/>{text}</g>'
        )
    label = "Peak memory against modelled speed, for each layout that was tried"
    chart = f'<svg class="main" viewBox="0 0 880 {_BOTTOM + 48}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    hidden = len(tried) - len(entries)
    legend = _LEGEND + f" Not shown: {hidden} that need over {_MOST_OVER} times the capacity." * bool(hidden)
    return f'<h2>Memory against speed</h2><div class="scroll">{chart}</div><p class="faint">{legend}</p>'
