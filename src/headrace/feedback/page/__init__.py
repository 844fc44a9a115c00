"""Renders reports as one self-contained HTML page, which needs no network and runs no script."""

from collections.abc import Sequence
from importlib import resources

from jinja2 import Environment, StrictUndefined

from headrace.feedback import units
from headrace.feedback.page.plots import plots_for
from headrace.feedback.page.svg import plot_style
from headrace.feedback.report import Report


def render(reports: Sequence[Report]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string((resources.files(__name__) / "page.html").read_text(encoding="utf-8"))
    with plot_style():
        return template.render(reports=reports, plots_for=plots_for, units=units)
