"""Rows as Markdown tables and as a plot."""

from collections.abc import Callable, Sequence
from pathlib import Path

from tools.bench.measures import Figures
from tools.bench.models import MODELS
from tools.bench.runner import Row

_MIB = 2**20


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _time(figures: Figures) -> str:
    text = number(figures["milliseconds"])
    if "bytes_per_second" not in figures:
        return text
    return f"{text} ({1000 * figures['floor_bytes'] / figures['milliseconds'] / figures['bytes_per_second']:.0%})"


def _memory(figures: Figures) -> str:
    saved = number(figures["saved_bytes"] / _MIB) if "saved_bytes" in figures else "-"
    return f"{saved} / {number(figures['peak_bytes'] / _MIB)}"


def _over_floor(figures: Figures) -> float:
    return figures["moved_bytes"] / figures["floor_bytes"]


# For each part: its tables' title, a cell's text, and the plot's label and value.
_PARTS: dict[str, tuple[str, Callable[[Figures], str], str, Callable[[Figures], float]]] = {
    "time": ("Milliseconds, forward and backward", _time, "time", lambda figures: figures["milliseconds"]),
    "memory": ("MiB saved for backward / MiB at the peak", _memory, "peak", lambda figures: figures["peak_bytes"]),
    "traffic": ("Bytes moved, over the floor", lambda figures: f"{_over_floor(figures):.3f}", "traffic", _over_floor),
}


def _table(rows: Sequence[Row], cell: Callable[[Figures], str]) -> list[str]:
    contenders = list(dict.fromkeys(row.contender for row in rows))
    problems = list(dict.fromkeys(row.problem for row in rows if row.problem is not None))
    cells = {
        (row.subject, row.contender): f"[{problems.index(row.problem) + 1}]" if row.problem else cell(row.figures)
        for row in rows
    }
    lines = [f"| | {' | '.join(contenders)} |", "|---|" + "--:|" * len(contenders)]
    for subject in dict.fromkeys(row.subject for row in rows):
        lines.append(f"| `{subject}` | {' | '.join(cells.get((subject, name), '') for name in contenders)} |")
    return [*lines, "", *(f"[{number}] {problem}\n" for number, problem in enumerate(problems, 1))]


def tables(rows: Sequence[Row]) -> str:
    lines = []
    for part, (title, cell, _, _) in _PARTS.items():
        for is_model in (False, True):
            chosen = [row for row in rows if row.part == part and (row.subject in MODELS) == is_model]
            if chosen:
                lines += [f"### {title}: {'training steps' if is_model else 'operators'}", "", *_table(chosen, cell)]
    return "\n".join(lines)


def plot(rows: Sequence[Row], path: Path) -> None:
    """A panel for each part, with every figure divided by the lowest of its subject."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.problem is None]
    parts, subjects, contenders = (
        list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("part", "subject", "contender")
    )
    figure = Figure(figsize=(4 + 3 * len(parts), 1.5 + 0.25 * len(subjects)), layout="constrained")
    handles = {}
    for part, axes in zip(parts, figure.subplots(1, len(parts), sharey=True, squeeze=False)[0], strict=True):
        _, _, label, value = _PARTS[part]
        values = {(row.subject, row.contender): value(row.figures) for row in rows if row.part == part}
        for (subject, contender), amount in values.items():
            lowest = min(other for (name, _), other in values.items() if name == subject and other > 0)
            index = contenders.index(contender)
            style = {"marker": "os^vD<>ph*PX"[index], "edgecolors": colormaps["tab10"](index % 10), "c": "none"}
            handles[contender] = axes.scatter(amount / lowest, subjects.index(subject), **style)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel=f"{label} over the lowest", ylim=(len(subjects) - 0.5, -0.5))
        axes.set_yticks(range(len(subjects)), subjects)
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=6)
    figure.savefig(path, dpi=90)
