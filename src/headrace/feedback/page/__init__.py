"""Reports as one HTML page that needs no network and runs no script."""

from collections.abc import Sequence
from importlib import resources

from jinja2 import Environment, StrictUndefined

from headrace.feedback import units
from headrace.feedback.page.plots import plots_of
from headrace.feedback.report import Report


def render(reports: Sequence[Report]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((resources.files(__name__) / "page.html").read_text(encoding="utf-8"))
    return template.render(reports=reports, plots_of=plots_of, units=units)
