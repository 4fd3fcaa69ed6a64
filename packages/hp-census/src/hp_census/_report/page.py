"""Renders a report as one HTML page that needs no script and no other file."""

from hp_census._report import charts, planning, wording
from hp_census._report.advice import advice
from hp_census._report.figures import Figures


def render_page(report: Figures) -> str:
    import jinja2  # Only a census that writes a page pays for this import.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hp_census._report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Escaping leaves control characters, which a name from a user's file may hold. A macro's result is markup.
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, planning=planning, wording=wording, advice=advice, report=report)
    return environment.get_template("page.html").render() + "\n"
