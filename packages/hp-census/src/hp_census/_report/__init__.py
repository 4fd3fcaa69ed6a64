"""The result of a census."""

import dataclasses
import io
import re
from dataclasses import dataclass
from typing import Any

SCHEMA = 1


def family(module: str) -> str:
    """A module's name with `*` for each number."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


@dataclass(frozen=True, repr=False)
class Report:
    """The memory of one rank. The fields are the keys of the JSON form, which docs/census-json.md describes."""

    model: str
    settings: dict[str, Any]
    parameters: int
    saved_bytes: int
    peak_bytes: int
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    capacity_bytes: int | None
    headroom_bytes: int | None
    fits: bool | None
    peak: dict[str, Any]
    phase_peak_bytes: dict[str, int]
    accumulating_peak_bytes: int
    saved_by_kind: dict[str, int]
    saved_by_module: dict[str, int]
    largest_tensors: list[dict[str, Any]]
    backends: dict[str, list[str]]
    replaced: dict[str, int]
    left_alone: dict[str, str]
    not_counted: list[str]
    notes: list[str]
    timeline: dict[str, list[int]]
    stock: "Report | None" = None
    fit: dict[str, Any] | None = None

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        fields = dataclasses.asdict(dataclasses.replace(self, stock=None))
        return {"schema": SCHEMA, **fields, "stock": self.stock and self.stock.to_dict()}

    def to_html(self) -> str:
        """The page that `--html` writes."""
        from hp_census._report.page import render_page

        return render_page(self)

    def __str__(self) -> str:
        from rich.console import Console

        from hp_census._report.terminal import print_report

        text = io.StringIO()
        print_report(self, Console(file=text, width=80, force_terminal=False, force_jupyter=False))
        return text.getvalue().rstrip()

    def __repr__(self) -> str:
        return f"Report({self.model!r}, peak_bytes={self.peak_bytes}, saved_bytes={self.saved_bytes}, fits={self.fits})"
