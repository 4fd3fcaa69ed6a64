"""Prints a report in a terminal, laid out for 80 columns."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from hp_census._report import planning, wording
from hp_census._report.advice import advice
from hp_census._report.figures import Figures
from hp_census._report.wording import Breakdown, printable

_WIDTH = 80
_BAR = 10
_TENSORS = 6
_COLOURS = {"fits": "green", "tight": "yellow", "unknown": "yellow", "does_not_fit": "red"}


def print_report(report: Figures, console: Console) -> None:
    width = min(console.width, _WIDTH)
    columns = wording.columns(report)
    parts: list[Text | Table | Padding] = [_text(report.model, "bold"), _text(wording.job_line(report), "dim")]
    if report.search is not None:  # The rest of the report describes the first of these layouts.
        parts[1:1] = [Text(), *_search(report, width), Text()]
    parts += [_text(line, "yellow") for line in [wording.precision_line(report)] if line] + [Text()]
    labelled = [(f"{name:<7}" if len(columns) > 1 else "", each) for name, each in columns.items()]
    if report.fit is not None:
        for label, each in labelled:
            parts.append(Text.assemble(label, (wording.fit_answer(each), "bold")))
            if each.fit and "flags" in each.fit:
                parts += map(_text, planning.how_to_lines(each.fit, " " * (len(label) or 2), width))
        parts.append(Text())
    for label, each in labelled:
        answer, figures = wording.verdict(each)
        parts.append(Text.assemble(label, (answer, f"bold {_COLOURS[each.verdict]}"), f": {figures}"))
        details = (wording.peak_location(each), "dim"), (wording.caveat(each), "yellow"), (planning.time_line(each), "")
        for line, style in details:
            parts += [Padding(_text(line, style), (0, 0, 0, len(label) or 2), expand=False)] if line else []
    if report.remedy is not None:
        parts += [Text(), _text(planning.remedy_line(report, report.remedy), "bold")]
        parts += _how_to(report, report.remedy, "  ", width)
    if stages := wording.stage_rows(report):
        parts += [Text(), _table(stages)]
    peak, *saved = wording.breakdowns(report)
    for breakdown in (peak, *planning.time_breakdowns(report), *saved):
        parts += [Text(), _breakdown(breakdown, list(columns), width, console.options.ascii_only)]
    if report.largest_tensors:
        parts += [Text(), _text("Largest activations where the passes peak", "bold"), _tensors(report)]
    for title, lines in wording.remarks(report, advice(report)).items():
        items = Table.grid(Column(width=3), Column(overflow="fold"))
        for line in lines:
            items.add_row("  -", Padding(_text(line), (0, 0, 0, 1)))
        parts += [Text(), _text(title, "bold"), items]
    for title, lines in planning.written_lines(report):
        parts += [Text(), _text(title, "bold"), *(Padding(_text(line), (0, 0, 0, 2)) for line in lines)]
    for part in parts:
        # Each line is printed by itself, so that the spaces which pad a table can be stripped.
        for segments in console.render_lines(part, console.options.update(width=width), pad=False):
            text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            text.rstrip()
            console.print(text, soft_wrap=True)
    if report.written is not None:  # It stays on one line, so that it can be pasted.
        console.print(_text(f"  {report.written['command']}"), soft_wrap=True)


def _search(report: Figures, width: int) -> list[Text | Table]:
    title = _text(planning.search_title(report), "bold")
    if not report.search:
        return [title]
    changes = (_how_to(report, entry, f"{number}  ", width) for number, entry in enumerate(report.search, 1))
    return [title, _table(planning.search_rows(report)), Text(), *(line for lines in changes for line in lines)]


def _how_to(report: Figures, entry: Mapping[str, Any], label: str, width: int) -> list[Text]:
    lines, trainers = planning.how_to_lines(entry, label, width), planning.trainers_line(report, entry)
    return [*map(_text, lines), *([_text(" " * len(label) + trainers, "dim")] if trainers else [])]


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def _table(rows: list[tuple[str, ...]]) -> Table:
    """The first row holds the headings."""
    headings = (Column(heading, justify="right", overflow="fold") for heading in rows[0])
    table = Table(*headings, box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="bold")
    for row in rows[1:]:
        table.add_row(*map(_text, row))
    return table


def _breakdown(breakdown: Breakdown, names: list[str], width: int, ascii_only: bool) -> Table:
    table = Table(box=None, width=width, padding=(0, 0, 0, 1), pad_edge=False, header_style="bold", expand=True)
    table.add_column(breakdown.title, ratio=1, overflow="fold")
    for name in names:
        table.add_column(name, justify="right", width=10)
    table.add_column("ratio" if len(names) > 1 else "share", justify="right", width=6)
    has_bars = width > 70 and len(names) < 3
    table.add_column(width=_BAR + 1 if has_bars else 1)
    longest = max((max(row.values) for row in breakdown.rows), default=1)
    for row in (*breakdown.rows, breakdown.total):
        first, last = row.values[-2:][0], row.values[-1]  # The ratio is to the strongest baseline.
        if len(names) > 1:
            relative = f"{last / first:.2f}" if first and last < 100 * first else ""
        else:
            relative = f"{last / (breakdown.total.values[0] or 1):.0%}"
        bar = Text(" ")
        if row is not breakdown.total and has_bars:
            filled, before = round(_BAR * last / longest), round(_BAR * first / longest)
            bar.append(("#" if ascii_only else "■") * filled, "cyan")
            bar.append(("." if ascii_only else "·") * (before - filled), "dim")
        sizes = [breakdown.show(value) if value else "-" for value in row.values]
        table.add_row(_text(f"  {row.label}"), *sizes, relative, bar, style="bold" if row is breakdown.total else "")
    return table


def _tensors(report: Figures) -> Padding:
    table = Table.grid(Column(justify="right", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for nbytes, shape, module, operator in wording.tensor_rows(report)[:_TENSORS]:
        table.add_row(nbytes, _text(module).append(_text(f"  {shape} {operator}", "dim")))
    return Padding(table, (0, 0, 0, 2))
