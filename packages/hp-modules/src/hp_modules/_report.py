"""What `fuse` and `apply_plan` did."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass
class Report:
    """Modules go by their qualified names; the model itself is ""."""

    replaced: dict[str, str] = field(default_factory=dict)  # module -> factory
    unchanged: dict[str, str] = field(default_factory=dict)  # module -> the factory that had replaced it already
    skipped: dict[str, str] = field(default_factory=dict)  # module -> why it was left alone
    notes: list[str] = field(default_factory=list)
    # This is filled as the model runs its first step, so it has no part in comparing two reports.
    backends: dict[str, list[str]] = field(default_factory=dict, compare=False)  # operator -> those that ran
    partly: dict[str, str] = field(default_factory=dict)  # module -> why its main work runs stock, and what is fused

    def __str__(self) -> str:
        lines = [] if self.replaced else ["Replaced nothing."]
        sections = {
            "Replaced": self.replaced,
            "Already replaced": self.unchanged,
            "Only partly fused": self.partly,
            "Left alone": self.skipped,
        }
        for title, section in sections.items():
            groups = defaultdict(list)
            for name, label in section.items():
                groups[label].append(name)
            if groups:
                lines.append(f"{title} ({len(section)}):")
                lines += [f"  {label}: {_summary(names)}" for label, names in groups.items()]
        lines += [f"Note: {note}" for note in self.notes if note not in self.partly.values()]
        return printable(lines + backend_lines(self.backends))


def strike(report: Report, name: str) -> bool:
    """Take a module off the lists of those that run stock, wholly or partly. Returns whether it was on one."""
    was_skipped, reason = report.skipped.pop(name, None) is not None, report.partly.pop(name, None)
    if reason in report.notes and reason not in report.partly.values():
        report.notes = [note for note in report.notes if note != reason]
    return was_skipped or reason is not None


def list_as_skipped(report: Report, name: str, reason: str) -> None:
    _unlist(report, name)
    report.skipped[name] = reason


def list_as_partly(report: Report, name: str, reason: str) -> None:
    """The reason is a note too, since notes are what summaries of a report show."""
    _unlist(report, name)
    report.partly[name] = reason
    if reason not in report.notes:
        report.notes.append(reason)


def _unlist(report: Report, name: str) -> None:
    strike(report, name)
    report.replaced.pop(name, None)
    report.unchanged.pop(name, None)


def backend_lines(backends: Mapping[str, list[str]]) -> list[str]:
    operators = defaultdict(list)
    for operator, names in backends.items():
        operators[" and ".join(names)].append(operator)
    return ["Back ends:", *(f"  {name}: {', '.join(each)}" for name, each in operators.items())] if backends else []


def printable(lines: Iterable[str]) -> str:
    """The lines as one text. Names come from models and plan files, and must not steer the terminal."""
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _summary(names: Iterable[str]) -> str:
    """The names, with those that differ only in a layer's number counted together."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name or "the model itself")
    return ", ".join(same[0] if len(same) == 1 else f"{pattern} x{len(same)}" for pattern, same in groups.items())
