"""The sentences and table rows that the terminal and the HTML page both show."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hp_census._report.figures import Figures, module_pattern

_MOST_ROWS = 10
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", "sgd": "SGD", "none": "no optimizer"}
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_PHASES = {"forward": "forward pass", "backward": "backward pass", "optimizer": "optimizer step"}


class Row(NamedTuple):
    label: str
    values: tuple[int, ...]  # One value for each of the report's `columns`.


class Breakdown(NamedTuple):
    """A table that splits a total into parts."""

    title: str
    rows: list[Row]
    total: Row


def printable(text: str) -> str:
    """Escape control characters. Names come from users' files, and must not be able to control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def size(nbytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.{2 if power >= 30 else 1}f} {unit}"
    return f"{nbytes:.0f} B"


def columns(report: Figures) -> dict[str, Figures]:
    """The reports to show side by side, by heading. Under --compare, the stock model's comes first."""
    name = {"none": "stock", "fused": "fused"}.get(report.settings["plan"], "plan")
    return {name: report} if report.stock is None else {"stock": report.stock, name: report}


def job_line(report: Figures) -> str:
    settings, count = report.settings, report.parameters
    scale, suffix = next((s for s in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")) if count >= s[0]), (1, ""))
    parts = [
        f"{count / scale:.{1 if suffix else 0}f}{suffix} parameters",
        settings["seq_len"] and f"{settings['batch_size']:,} x {settings['seq_len']:,} tokens",
        settings["dtype"],
        _OPTIMIZERS[settings["optimizer"]],
        settings["recompute"] != "none" and f"{settings['recompute']} recompute",
        settings["lora"] and f"LoRA rank {settings['lora']}",
        settings["fsdp"] > 1 and f"FSDP {settings['fsdp']}",
        settings["tp"] > 1 and f"TP {settings['tp']}",
        settings["plan"] not in ("none", "fused") and f"plan {settings['plan']}",
        f"on {settings['device']}",
    ]
    return ", ".join(part for part in parts if part)


def verdict(report: Figures) -> tuple[str, str]:
    """Whether the job fits, as a headline, and the figures that support it."""
    peak = f"peak {size(report.peak_bytes)}"
    if report.capacity_bytes is None or report.headroom_bytes is None:
        return "Capacity unknown", peak
    rest = f"{size(abs(report.headroom_bytes))} {'to spare' if report.fits else 'over'}"
    return "Fits" if report.fits else "Does not fit", f"{peak} of {size(report.capacity_bytes)}, {rest}"


def fit_answer(fit: Mapping[str, Any]) -> str:
    question, unit, hopeless = {
        "seq-len": ("Longest sequence", " tokens", "No sequence length fits"),
        "batch-size": ("Largest batch", "", "No batch size fits"),
        "devices": ("Fewest devices", "", "No number of devices fits"),
    }[fit["what"]]
    if fit["value"] is None:
        return hopeless
    return f"{question} that fit{'' if fit['what'] == 'devices' else 's'}: {fit['value']:,}{unit}" + (
        " or more" if fit["at_limit"] else ""
    )


def peak_location(report: Figures) -> str:
    peak = report.peak
    where = f" of {peak['module']}" if peak["module"] else ""
    return f"in the {_PHASES[peak['phase']]}" + (f", at {peak['operator']}{where}" if peak["operator"] else "")


def breakdowns(report: Figures) -> list[Breakdown]:
    reports = list(columns(report).values())

    def table(title: str, total: str, parts: Callable[[Figures], Mapping[str, int]], *, rank: bool) -> Breakdown:
        found = [parts(each) for each in reports]
        labels = dict.fromkeys(label for part in found for label in part)
        rows = [Row(label, tuple(part.get(label, 0) for part in found)) for label in labels]
        rows = [row for row in rows if any(row.values)]
        if rank:
            rows.sort(key=lambda row: -max(row.values))
        if len(rows) > _MOST_ROWS + 1:
            rest = rows[_MOST_ROWS:]
            rows[_MOST_ROWS:] = [
                Row(f"{len(rest)} more", tuple(map(sum, zip(*(row.values for row in rest), strict=True))))
            ]
        return Breakdown(title, rows, Row(total, tuple(sum(part.values()) for part in found)))

    return [
        table("Where the peak goes", "Peak", _by_category, rank=False),
        table("Saved for backward, by kind", "Saved", lambda each: each.saved_by_kind, rank=True),
        table("Saved for backward, by module", "Saved", _by_module_pattern, rank=True),
    ]


def _by_category(report: Figures) -> dict[str, int]:
    return {category.replace("_", " ").capitalize(): nbytes for category, nbytes in report.peak["bytes"].items()}


def _by_module_pattern(report: Figures) -> dict[str, int]:
    sums: collections.Counter[str] = collections.Counter()
    for name, nbytes in report.saved_by_module.items():
        sums[module_name(module_pattern(name))] += nbytes
    return sums


def module_name(name: str) -> str:
    return name.removeprefix("model.") or "(top level)"


def tensor_rows(report: Figures) -> list[tuple[str, str, str, str]]:
    """The size, shape, module and operator of each of the largest tensors, as text."""
    return [
        (
            (f"{tensor['count']} x " if tensor["count"] > 1 else "") + size(tensor["bytes"]),
            f"{_SHORT_DTYPES.get(tensor['dtype'], tensor['dtype'])}[{','.join(map(str, tensor['shape']))}]",
            module_name(tensor["module"]),
            f"{'saved' if tensor['saved'] else 'made'} by {tensor['operator']}",
        )
        for tensor in report.largest_tensors
    ]


def backend_lines(report: Figures) -> list[str]:
    by_backend = collections.defaultdict(list)
    for operator, backends in report.backends.items():
        by_backend[" and ".join(backends)].append(operator)
    return [f"{backend}: {', '.join(operators)}" for backend, operators in by_backend.items()]


def advice(report: Figures) -> list[str]:
    """Suggestions for lowering the peak of a job that does not fit."""
    if report.fits is not False or report.capacity_bytes is None:
        return []
    settings, parts, lines = report.settings, report.peak["bytes"], []
    state = report.parameter_bytes + report.gradient_bytes + report.optimizer_bytes
    if state > report.capacity_bytes / 2:
        lines.append(
            f"Weights, gradients and optimizer state take {size(state)}: --fsdp N shards them, --fit devices finds N."
            + ("" if settings["lora"] else " --lora RANK trains adapters alone.")
        )
    if report.peak["phase"] == "optimizer":
        passes = max(report.phase_peak_bytes["forward"], report.phase_peak_bytes["backward"])
        lines.append(
            f"The optimizer's temporaries set the peak. Its fused form has none; the passes reach {size(passes)}."
        )
    elif parts["saved_activations"] + parts["temporaries"] > report.peak_bytes / 5:
        if settings["recompute"] != "full":
            lines.append(f"--recompute full drops most of the {size(report.saved_bytes)} saved for backward.")
        if settings["plan"] == "none":
            lines.append("--plan fused --compare shows what the fused operators would save.")
        if settings["seq_len"] and report.fit is None:
            lines.append("--fit seq-len and --fit batch-size find how many tokens do fit.")
    return lines


def remarks(report: Figures) -> dict[str, list[str]]:
    """The lines of the report's closing sections, by title."""
    notes = [f"{note[0].upper()}{note[1:]}." if note.split()[0].isalpha() else f"{note}." for note in report.notes]
    if report.fits and report.headroom_bytes is not None and report.headroom_bytes < report.peak_bytes / 10:
        notes.insert(0, "The headroom is under 10%, and what is not counted may use it up.")
    if report.accumulating_peak_bytes > 1.01 * report.peak_bytes:
        notes.insert(0, f"With gradient accumulation the peak is {size(report.accumulating_peak_bytes)}.")
    if report.settings["device"] != "cpu":
        notes.append("The figures are modelled on the host: nothing ran on the device.")
    sections = {
        "What to change": advice(report),
        "Back ends": backend_lines(report),
        "Not fused": [f"{module_name(name)}: {reason}" for name, reason in report.left_alone.items()][:_MOST_ROWS],
        "Notes": [*notes, f"Not counted: {', '.join(report.not_counted)}."],
    }
    return {title: lines for title, lines in sections.items() if lines}
