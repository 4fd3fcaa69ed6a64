"""The sentences and table rows about time and about other layouts, for the terminal and the page."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hp_census._inputs.layout import AXIS_NAMES
from hp_census._report.figures import Figures
from hp_census._report.wording import Breakdown, Row, columns, counted, size

_PARTS = {
    "matmul": "Matrix products",
    "attention": "Attention",
    "memory_bound": "Memory-bound kernels",
    "launch_bound": "Small kernels and host waits",
    "recompute": "Recomputation",
    "optimizer": "Optimizer",
    "data_parallel": "FSDP and replicas, exposed",
    "tensor_parallel": "TP's collectives",
    "expert_parallel": "EP's collectives",
    "context_parallel": "CP's collectives",
    "pipeline": "Pipeline bubble",
    "offload": "Offload, exposed",
}
_DEGREES = ("fsdp", *AXIS_NAMES)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.{2 if seconds < 100 else 0}f} s"
    return f"{1000 * seconds:.{0 if seconds >= 0.01 else 2}f} ms"


def time_line(report: Figures) -> str | None:
    if (cost := report.cost) is None:
        return None
    tokens = cost["tokens_per_second"] and f"{cost['tokens_per_second']:,.0f} tokens/s a device"
    scaled = cost["scale"] != 1 and f"scaled by {cost['scale']:.3g}"
    step = "Modelled step, without generation" if report.settings.get("rollout") else "Modelled step"
    parts = (f"{step}: {duration(cost['step_seconds'])}", tokens, f"MFU {cost['mfu']:.0%}", scaled)
    return ", ".join(part for part in parts if part)


def time_breakdowns(report: Figures) -> list[Breakdown]:
    costs = [each.cost for each in columns(report).values() if each.cost is not None]
    if len(costs) < len(columns(report)):
        return []
    rows = [Row(label, tuple(cost["seconds"][part] for cost in costs)) for part, label in _PARTS.items()]
    total = Row("Step", tuple(cost["step_seconds"] for cost in costs))
    return [Breakdown("Where the time goes (modelled)", [row for row in rows if any(row.values)], total, duration)]


def search_title(report: Figures) -> str:
    ranks = counted(report.settings["world_size"], "device")
    if not report.search and report.verdict == "unknown":
        return f"Unknown: as priced, no layout that was tried fits on {ranks}. This one needs about the least."
    if not report.search:
        return f"No layout that was tried fits on {ranks}. This one needs about the least."
    priced = ", as far as the job is priced" if report.unpriced else ""
    return f"The fastest layouts that fit on {ranks}{priced} (modelled)"


def search_rows(report: Figures) -> list[tuple[str, ...]]:
    """A table of the layouts that the search lists, with its headings first."""
    if not report.search:
        return []
    rows: list[tuple[str, ...]] = [
        ("", *map(str.upper, _DEGREES), "batch", "recomputed", "step", "MFU", "peak", "headroom")
    ]
    for number, entry in enumerate(report.search, 1):
        layout = entry["layout"]
        count, mode = layout["recomputed_layers"], layout["recompute"]
        recomputed = "-" if not count else counted(count, "layer") if mode == "full" else mode
        recomputed = "by budget" if count and layout.get("activation_budget") else recomputed
        degrees = [str(layout[name]) for name in (*_DEGREES, "batch_size")]
        if layout.get("zero"):  # Older releases' JSON lacks it.
            degrees[0] = f"ZeRO-{layout['zero']}"
        figures = duration(entry["step_seconds"]), f"{entry['mfu']:.0%}", size(entry["peak_bytes"])
        rows.append((str(number), *degrees, recomputed, *figures, size(entry["headroom_bytes"])))
    return rows


def changes(entry: Mapping[str, Any]) -> list[str]:
    """The flags that give a layout, each with its value, or the keys to change in a trainer's file."""
    flags = entry["flags"]
    if entry["keys"] is None:
        return re.split(" (?=--)", " ".join(flags)) if flags else ["the job as it is"]
    given = dict(itertools.pairwise([*flags, ""]))
    lines = [f"launch {given['--world-size']} ranks"] if "--world-size" in given else []
    if "sharding" in entry:
        lines.append(f"run it under {entry['sharding']} (--write makes the files)")
    lines += [f"{key}: {json.dumps(value)}" for key, value in entry["keys"].items()]
    if "--activation-budget" in given:
        lines.append(f"launch with hp-fuse --activation-budget {given['--activation-budget']}")
    elif "--plan" in given:
        lines.append("launch with hp-fuse")
    return lines or ["the file as it is"]


def trainers_line(report: Figures, entry: Mapping[str, Any]) -> str | None:
    """Which trainers can run a layout, if the job names none."""
    if report.settings["trainer"] is not None or entry.get("trainers") is None:
        return None
    return f"trainers that run it: {', '.join(entry['trainers']) or 'none'}"


def written_lines(report: Figures) -> list[tuple[str, list[str]]]:
    """Under --write: each heading, with the lines below it."""
    if (written := report.written) is None:
        return []
    head = f"Written for {written['trainer']} (peak {size(written['peak_bytes'])})"
    blanks = [f"{key}: {what}" for key, what in written["fill_in"].items()]
    nodes = written["nodes"]
    where = f" on each of {nodes} nodes, with NODE_RANK and MASTER_ADDR set" if nodes > 1 else ""
    return [(head, written["files"]), *([("Fill in first", blanks)] if blanks else []), (f"Launch it{where}", [])]


def how_to(entry: Mapping[str, Any]) -> str:
    return (" " if entry["keys"] is None else "; ").join(changes(entry))


def how_to_lines(entry: Mapping[str, Any], label: str, width: int) -> list[str]:
    """For a terminal: a line for each key, or the flags with a shell's line breaks, so that they can be pasted."""
    first, *others = changes(entry)
    lines, indent = [label + first], " " * len(label)
    if entry["keys"] is not None:
        return lines + [indent + change for change in others]
    for change in others:
        if len(f"{lines[-1]} {change} \\") <= width:
            lines[-1] += f" {change}"
        else:
            lines[-1:] = [f"{lines[-1]} \\", indent + change]
    return [part for line in lines for part in _broken_at_commas(line, width)]


def _broken_at_commas(line: str, width: int) -> Iterator[str]:
    """A long list goes on at the margin, because the shell would split it at an indent."""
    while len(line) > width and (end := line.rfind(",", 0, width - 1) + 1):
        yield f"{line[:end]}\\"
        line = line[end:]
    yield line


def remedy_line(report: Figures, remedy: Mapping[str, Any]) -> str:
    """The sentence that introduces the remedy's `changes`."""
    ranks = remedy["layout"]["world_size"]
    if report.search is not None:
        head = f"The fewest devices that were found to fit are {ranks:,}"
    else:
        head = "The cheapest change that was found to fit"
        head += f" needs {ranks:,} devices" if ranks != report.settings["world_size"] else ""
    head += ", as far as the job is priced" if report.unpriced else ""
    figures = f"peak {size(remedy['peak_bytes'])}, modelled step {duration(remedy['step_seconds'])}"
    return f"{head} ({figures}):"
