"""Renders a report as one self-contained HTML file, without scripts or external resources."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from feedloom.replay import tables
from feedloom.replay.results import Report

_ENVIRONMENT = Environment(
    loader=PackageLoader("feedloom.replay"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def as_html(report: Report) -> str:
    """Return `report` as an HTML document. All names and notes are escaped."""
    return _ENVIRONMENT.get_template("report.html").render(report=report, tables=tables)
