"""Stage 6: sums a trace up as a `Report`, and shows that as JSON, as tables or as an HTML page."""

import dataclasses
import io
from typing import Any

from hp_census._report.figures import Figures
from hp_census._report.page import render_page

SCHEMA = 1


class Report(Figures):
    """The memory of one rank. The attributes are the JSON keys, which docs/census-reference.md describes."""

    stock: "Report | None"
    vendor: "Report | None"

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        fields = dataclasses.asdict(dataclasses.replace(self, stock=None, vendor=None))
        baselines = {name: each and each.to_dict() for name, each in (("stock", self.stock), ("vendor", self.vendor))}
        return {"schema": SCHEMA, **fields, **baselines}

    def to_html(self) -> str:
        """The page that `--html` writes."""
        return render_page(self)

    def __str__(self) -> str:
        from rich.console import Console

        from hp_census._report.terminal import print_report

        text = io.StringIO()
        print_report(self, Console(file=text, width=80, force_terminal=False, force_jupyter=False))
        return text.getvalue().rstrip()

    def __repr__(self) -> str:
        return f"Report({self.model!r}, peak_bytes={self.peak_bytes}, saved_bytes={self.saved_bytes}, fits={self.fits})"
