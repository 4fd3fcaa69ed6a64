"""Renders a report as one HTML page that needs no script and no other file."""

import html
import importlib.resources
import math
from collections.abc import Mapping
from typing import Any

from hp_census._report import planning, wording
from hp_census._report.advice import advice
from hp_census._report.figures import Figures
from hp_census._report.frontier import render_frontier
from hp_census._report.wording import Breakdown, size

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 870, 26, 290  # The edges of the timeline's plot area, in SVG units.
_PHASE_WIDTHS = {"forward": 3, "backward": 4, "optimizer": 1.5}  # For a timeline that has no clock.
_ON_THE_CLOCK = "The horizontal axis is modelled time. Of several micro-batches, each pass shows the one that peaks."
_BY_ALLOCATIONS = "Within a phase, the horizontal axis counts allocations, not time."


def render_page(report: Figures) -> str:
    columns = wording.columns(report)
    peak, *saved = wording.breakdowns(report)
    style = importlib.resources.files("hp_census._report").joinpath("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>Census of {_escape(report.model)}</title><link rel="icon" href="data:,">',
        f"<style>{style}</style></head><body><main>",
        f'<h1>{_escape(report.model)}</h1><p class="faint">{_escape(wording.job_line(report))}</p>',
        _warning(wording.precision_line(report)),
        f'<div class="cards">{"".join(_card(name, each, report) for name, each in columns.items())}</div>',
        _remedy(report),
        _search(report),
        _table("Pipeline stages", wording.stage_rows(report)),
        f'<h2>Memory through one step</h2><div class="scroll">{_timeline(report)}</div>',
        f'<p class="faint">{_ON_THE_CLOCK if _is_timed(report) else _BY_ALLOCATIONS}</p>',
        *(_breakdown(breakdown, report) for breakdown in (peak, *planning.time_breakdowns(report), *saved)),
        _tensors(report),
    ]
    for title, lines in wording.remarks(report, advice(report)).items():
        parts.append(f"<h2>{title}</h2><ul>{''.join(f'<li>{_escape(line)}</li>' for line in lines)}</ul>")
    return "\n".join([*parts, "</main></body></html>\n"])


def _escape(text: str) -> str:
    return html.escape(wording.printable(text))


def _warning(text: str | None) -> str:
    return f'<p class="warning">{_escape(text)}</p>' if text else ""


def _table(title: str, rows: list[tuple[str, ...]]) -> str:
    """The first row holds the headings. Without rows there is no table."""
    if not rows:
        return ""
    head = "".join(f'<th scope="col">{_escape(heading)}</th>' for heading in rows[0])
    body = "".join(f"<tr>{''.join(f'<td>{_escape(cell)}</td>' for cell in row)}</tr>" for row in rows[1:])
    return (
        f'<h2>{title}</h2><div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def _changes(entry: Mapping[str, Any]) -> str:
    """Each flag is a box of its own, so that no line breaks at one of its hyphens."""
    between = " " if entry["keys"] is None else "<br>"
    return f"<code>{between.join(f'<span>{_escape(change)}</span>' for change in planning.changes(entry))}</code>"


def _remedy(report: Figures) -> str:
    if report.remedy is None:
        return ""
    return f'<p class="remedy">{_escape(planning.remedy_line(report, report.remedy))}<br>{_changes(report.remedy)}</p>'


def _search(report: Figures) -> str:
    if report.search is None:
        return ""
    title = planning.search_title(report)
    table = _table(title, planning.search_rows(report)) or f"<h2>{title}</h2>"
    return (
        f"{table}<ol>{''.join(f'<li>{_changes(entry)}</li>' for entry in report.search)}</ol>{render_frontier(report)}"
    )


def _is_timed(report: Figures) -> bool:
    return all(each.cost for each in wording.columns(report).values())


def _phases(each: Figures, report: Figures) -> dict[str, tuple[float, list[int]]]:
    """Each phase's length, and the bytes alive in equal parts of it."""
    if each.cost is None or not _is_timed(report):
        return {phase: (_PHASE_WIDTHS[phase], levels) for phase, levels in each.timeline.items()}
    return {phase: (part["seconds"], part["bytes"]) for phase, part in each.cost["timeline"].items()}


def _series(each: Figures, report: Figures) -> str:
    """The CSS class that colours a column: "beside" is the stock model under --compare."""
    return "main" if each is report else "beside"


def _card(name: str, each: Figures, report: Figures) -> str:
    answer, figures = wording.verdict(each)
    fit = f"<p><b>{wording.fit_answer(each)}</b></p>" if each.fit else ""
    time = planning.time_line(each) or ""
    if each.fit and "flags" in each.fit:
        fit += f"<p>{_changes(each.fit)}</p>"
    return (
        f'<section class="card {_series(each, report)}"><h2>{name}</h2>'
        f'<p class="answer {each.verdict}">{answer}</p>{fit}<p>{figures}</p>{_warning(wording.caveat(each))}'
        f'<p class="faint">{_escape(wording.peak_location(each))}</p><p>{time}</p></section>'
    )


def _timeline(report: Figures) -> str:
    """An SVG chart of the bytes alive through the step, with one curve for each column."""
    columns = wording.columns(report)
    top = max(each.peak_bytes for each in columns.values())
    capacity = report.capacity_bytes if report.capacity_bytes and report.capacity_bytes <= 2 * top else None
    top = max(top, capacity or 0, 4)
    step = 1 << math.ceil(math.log2(top / 6)) if top > 6 else 1

    def y(nbytes: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * nbytes / top, 1)

    parts = []
    for level in range(0, top + 1, step):
        parts.append(f'<line class="grid" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(level)}" y2="{y(level)}"/>')
        label = size(level).replace(".00 ", " ").replace(".0 ", " ")
        parts.append(f'<text x="{_LEFT - 8}" y="{y(level) + 4}" text-anchor="end">{label}</text>')
    # The columns share one clock, so the faster curve ends sooner. The phases that are named are the main column's.
    longest = max(sum(length for length, _ in _phases(each, report).values()) for each in columns.values())
    scale, left = (_RIGHT - _LEFT) / (longest or 1), float(_LEFT)
    for phase, (length, _) in _phases(report, report).items():
        left += scale * length
        parts.append(f'<line class="grid" x1="{left:.1f}" x2="{left:.1f}" y1="{_TOP}" y2="{_BOTTOM + 40}"/>')
        place = f'x="{min(left - scale * length / 2, _RIGHT - 22):.1f}" text-anchor="middle"'
        parts.append(f'<text {place} y="{_BOTTOM + 20}">{phase}</text>')
        if _is_timed(report):
            parts.append(f'<text {place} y="{_BOTTOM + 37}">{planning.duration(length)}</text>')
    if capacity:
        parts.append(f'<line class="capacity" x1="{_LEFT}" x2="{_RIGHT}" y1="{y(capacity)}" y2="{y(capacity)}"/>')
        parts.append(f'<text class="limit" x="{_LEFT + 6}" y="{y(capacity) - 6}">capacity {size(capacity)}</text>')
    labelled: list[tuple[float, float]] = []
    for name, each in columns.items():
        points, left = [], _LEFT
        for length, levels in _phases(each, report).values():
            drawn = levels if len(levels) > 1 else levels * 20  # A lone level, as a timed update has, spans its phase.
            width = scale * length / len(drawn)
            points += [(round(left + width * (index + 0.5), 1), y(level)) for index, level in enumerate(drawn)]
            left += scale * length
        line = " ".join(f"{x},{height}" for x, height in points)
        x, height = min(points, key=lambda point: point[1])
        crowded = any(abs(x - other[0]) < 140 and abs(height - other[1]) < 18 for other in labelled)
        labelled.append((x, height))
        parts.append(
            f'<g class="{_series(each, report)}">'
            f'<polygon class="area" points="{points[0][0]},{_BOTTOM} {line} {points[-1][0]},{_BOTTOM}"/>'
            f'<polyline class="curve" points="{line}"/><circle cx="{x}" cy="{height}" r="3.5"/>'
            f'<text class="peak" x="{min(max(x, _LEFT + 60), _RIGHT - 60)}" y="{height + (22 if crowded else -9):.1f}" '
            f'text-anchor="middle">{name} {size(each.peak_bytes)}</text></g>'
        )
    label = "Bytes alive through the forward pass, the backward pass and the optimizer step"
    return f'<svg viewBox="0 0 880 {_BOTTOM + 44}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _breakdown(breakdown: Breakdown, report: Figures) -> str:
    series = {name: _series(each, report) for name, each in wording.columns(report).items()}
    longest = max((max(row.values) for row in breakdown.rows), default=1)
    unit = "bytes" if breakdown.show is size else "seconds"

    def cells(row: wording.Row) -> str:
        numbers = (
            f'<td class="number" title="{n:,} {unit}">{breakdown.show(n) if n else "-"}</td>' for n in row.values
        )
        return f'<th scope="row" class="name">{_escape(row.label)}</th>{"".join(numbers)}'

    def bars(row: wording.Row) -> str:
        pairs = zip(series.values(), row.values, strict=True)
        return "".join(
            f'<div class="{kind}" style="width:{100 * value / longest:.1f}%"></div>' for kind, value in pairs
        )

    head = "".join(f'<th scope="col" class="number {kind}">{name}</th>' for name, kind in series.items())
    body = "".join(f'<tr>{cells(row)}<td class="bars">{bars(row)}</td></tr>' for row in breakdown.rows)
    return (
        f'<h2>{breakdown.title}</h2><table><thead><tr><td></td>{head}<td class="bars"></td></tr></thead>'
        f"<tbody>{body}</tbody><tfoot><tr>{cells(breakdown.total)}</tr></tfoot></table>"
    )


def _tensors(report: Figures) -> str:
    rows = "".join(
        f'<tr><td class="name">{_escape(module)}</td><td>{_escape(operator)}</td><td>{shape}</td>'
        f'<td class="number">{nbytes}</td></tr>'
        for nbytes, shape, module, operator in wording.tensor_rows(report)
    )
    head = '<th>module</th><th>operator</th><th>tensor</th><th class="number">size</th>'
    return (
        '<h2>Largest activations where the passes peak</h2><div class="scroll">'
        f'<table class="tensors"><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'
    )
