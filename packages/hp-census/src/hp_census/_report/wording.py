"""The sentences and table rows that the terminal and the HTML page both show."""

import collections
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hp_census._inputs.layout import AXIS_NAMES
from hp_census._report.figures import Figures, module_pattern

_MOST_ROWS = 10
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", "sgd": "SGD", "none": "no optimizer"}
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_VERDICTS = {"fits": "Fits", "tight": "Tight", "does_not_fit": "Does not fit", "unknown": "Unknown"}
_RECOMPUTE = {"full": "full recompute", "selective": "selective recompute", "alternate": "alternate recompute"}
_PHASES = {"forward": "forward pass", "backward": "backward pass", "optimizer": "optimizer step"}


def printable(text: str) -> str:
    """Escape control characters. Names come from users' files, and must not be able to control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def size(nbytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.{2 if power >= 30 else 1}f} {unit}"
    return f"{nbytes:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


class Row(NamedTuple):
    label: str
    values: tuple[float, ...]  # One value for each of the report's `columns`.


class Breakdown(NamedTuple):
    """A table that splits a total into parts."""

    title: str
    rows: list[Row]
    total: Row
    show: Callable[[float], str] = size


def columns(report: Figures) -> dict[str, Figures]:
    """The reports to show side by side, by heading. Under --compare, the baselines come first."""
    name = {"none": "stock", "fused": "fused", "vendor": "vendor"}.get(report.settings["plan"], "plan")
    baselines = {"stock": report.stock, "vendor": report.vendor}
    return {heading: each for heading, each in baselines.items() if each is not None} | {name: report}


def job_line(report: Figures) -> str:
    settings, count = report.settings, report.parameters
    scale, suffix = next((s for s in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")) if count >= s[0]), (1, ""))
    precision, layers = settings["precision"], settings["recompute_layers"]
    budget = settings.get("activation_budget")  # Older releases' JSON lacks it.
    of_layers = "" if layers is None else f" of {counted(len(layers), 'layer')}"
    parts = [
        f"{count / scale:.{1 if suffix else 0}f}{suffix} parameters",
        settings["seq_len"] and f"{settings['batch_size']:,} x {settings['seq_len']:,} tokens",
        settings["micro_batches"] > 1 and f"{settings['micro_batches']:,} micro-batches",
        settings["dtype"] + {"pure": "", "mixed": " on fp32 weights", "master": " with an fp32 main copy"}[precision],
        _OPTIMIZERS[settings["optimizer"]],
        settings["recompute"] != "none" and _RECOMPUTE[settings["recompute"]] + of_layers,
        budget and f"activation budget {budget if budget == 'auto' else size(budget)}",
        settings["lora"] and f"LoRA rank {settings['lora']}",
        settings.get("quantize", "none") != "none" and f"{settings['quantize']} base",
        _objective(settings),
        settings.get("mtp_layers") and counted(settings["mtp_layers"], "MTP layer"),
        settings["images"] and f"{counted(settings['images'], 'image')} each",
        settings["freeze"] and f"{' and '.join(settings['freeze'])} frozen",
        settings["zero"] and f"ZeRO-{settings['zero']}",
        settings["loss_chunk"] and "chunked loss",
        settings["offload"] and f"{' and '.join(settings['offload'])} offloaded",
        *(settings[axis] > 1 and f"{axis.upper()} {settings[axis]}" for axis in ("fsdp", *AXIS_NAMES)),
        settings.get("device_map", 1) > 1 and f"device map over {settings['device_map']}",
        settings["world_size"] > settings["fsdp"] * settings["tp"] and f"{settings['world_size']:,} ranks",
        settings["plan"] not in ("none", "fused") and f"plan {settings['plan']}",
        f"on {settings['device']}",
    ]
    return ", ".join(part for part in parts if part)


def _objective(settings: Mapping[str, Any]) -> str | None:
    """Older releases' JSON has only `dpo`."""
    name = "dpo" if settings["dpo"] else settings.get("objective", "sft")
    title = {"dpo": "DPO on pairs", "distillation": name}.get(name, name.upper())
    if head := settings.get("head"):
        return f"{title} with {head}'s head"
    return title if settings["dpo"] else None


def precision_line(report: Figures) -> str | None:
    """A warning for the report's head, where the precision is one that few jobs of this kind have."""
    settings = report.settings
    widens_base = settings["lora"] and settings["precision"] == "mixed" and settings["fp32_frozen"]
    if widens_base and settings["trainer"] is None:
        return "Frozen weights are in fp32. For a base in half precision, add --no-fp32-frozen."
    if settings["precision"] != "pure" or settings["dtype"] not in ("bfloat16", "float16"):
        return None
    if settings["lora"] or not report.optimizer_bytes:
        return None
    dtype = _SHORT_DTYPES[settings["dtype"]]
    return f"Optimizer state is in {dtype}. For the usual mixed precision, add --precision mixed (or master)."


def verdict(report: Figures) -> tuple[str, str]:
    """Whether the job fits, as a headline, and the figures that support it."""
    peak = f"peak {size(report.peak_bytes)}"
    if report.capacity_bytes is None or report.headroom_bytes is None:
        return "Capacity unknown", peak
    rest = f"{size(abs(report.headroom_bytes))} {'to spare' if report.fits else 'over'}"
    return _VERDICTS[report.verdict], f"{peak} of {size(report.capacity_bytes)}, {rest}"


def caveat(report: Figures) -> str | None:
    """Why a job whose tensors fit is not said to fit."""
    if report.verdict == "tight":
        least, most = map(size, report.reserve_bytes)
        routing = f", and uneven routing may add {size(report.imbalance_bytes)}" if report.imbalance_bytes else ""
        return f"The tensors fit, but the allocator may reserve {least} to {most} beyond them{routing}."
    if report.verdict == "unknown" and report.unpriced:
        if report.fits:
            return "What is priced would fit, but the job has settings that are not priced: see below."
        return "What is priced is too large, but settings that are not priced may save memory: see below."
    return None


def stage_rows(report: Figures) -> list[tuple[str, ...]]:
    """A table of the pipeline's stages, with its headings first. It is empty if there is no pipeline."""
    if len(report.stages) == 1:
        return []
    rows: list[tuple[str, ...]] = [("Stage", "layers", "state", "saved x alive", "peak", "")]
    for stage in report.stages:
        state = stage["parameter_bytes"] + stage["gradient_bytes"] + stage["optimizer_bytes"]
        saved = f"{size(stage['saved_bytes'])} x {stage['micro_batches_alive']:.3g}"
        answer = stage["verdict"].replace("_", " ")
        rows.append((str(stage["stage"]), runs(stage["layers"]), size(state), saved, size(stage["peak_bytes"]), answer))
    return rows


def runs(numbers: list[int]) -> str:
    """Consecutive numbers as ranges: `0-3, 8`."""
    groups = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda n: n[1] - n[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in groups)


def fit_answer(report: Figures) -> str:
    fit = report.fit or {}
    question, unit, nothing_fits = {
        "seq-len": ("Longest sequence", " tokens", "No sequence length fits"),
        "batch-size": ("Largest batch", "", "No batch size fits"),
        "devices": ("Fewest devices", "", "No number of devices fits"),
    }[fit["what"]]
    if fit["value"] is None:
        return f"Unknown: {nothing_fits.lower()} as priced" if report.verdict == "unknown" else nothing_fits
    condition = f"that fit{'' if fit['what'] == 'devices' else 's'}"
    if not fit["leaves_reserve"]:
        condition = "with its tensors within --memory"
    if report.unpriced:
        condition += ", as far as the job is priced"
    return f"{question} {condition}: {fit['value']:,}{unit}{' or more' if fit['at_limit'] else ''}"


def peak_location(report: Figures) -> str:
    peak = report.peak
    where = f" of {peak['module']}" if peak["module"] else ""
    fullest = max(report.stages, key=lambda stage: stage["peak_bytes"])["stage"]
    stage = f"on stage {fullest}, " if len(report.stages) > 1 else ""
    return f"{stage}in the {_PHASES[peak['phase']]}" + (f", at {peak['operator']}{where}" if peak["operator"] else "")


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


def remarks(report: Figures, advice: list[str]) -> dict[str, list[str]]:
    """The lines of the report's closing sections, by title."""
    notes = [f"{note[0].upper()}{note[1:]}." if note.split()[0].isalpha() else f"{note}." for note in report.notes]
    if kept := report.kept:
        what = f"{counted(kept['whole_layers'], 'whole layer')}, and the attention of {kept['attention_layers']} more"
        notes.insert(0, f"The activation budget keeps {size(kept['bytes'])} of a micro-batch: {what}.")
    if report.host_bytes:
        notes.insert(0, f"Offloading takes {size(report.host_bytes)} of the host's memory for this rank.")
    if report.accumulating_peak_bytes > 1.01 * report.peak_bytes:
        notes.insert(
            0, f"With gradient accumulation the peak is {size(report.accumulating_peak_bytes)} (--global-batch)."
        )
    if report.settings["device"] != "cpu":
        notes.append("The figures are modelled on the host: nothing ran on the device.")
    elif report.cost and not report.settings["speed"]:
        notes.append("Times are modelled for a nominal CPU, not for this one (--speed).")
    sections = {
        "Not priced": report.unpriced,
        "What to change": advice,
        "Back ends": backend_lines(report),
        "Not fused": [f"{module_name(name)}: {reason}" for name, reason in report.left_alone.items()][:_MOST_ROWS],
        "Notes": [*notes, f"Not counted: {', '.join(report.not_counted)}."],
    }
    return {title: lines for title, lines in sections.items() if lines}
