"""Formats a report's numbers and headings, for both the terminal and the HTML page.

A column's name ends in its unit, and that ending decides how its cells are formatted.
"""

from collections.abc import Callable

from headrace.core.sizes import format_size
from headrace.feedback.report import Cell

# The heading of each table, by the table's name.
TITLES = {
    "stages": "Stages",
    "op_errors": "Each op against its reference",
    "splits": "Each way of splitting a sequence against one whole prefill",
    "quality": "Quality against float32",
    "layer_errors": "Each layer's share of the quantisation error",
    "pipeline": "Each pipeline stage's time. The other tables are the busiest stage's",
    "driver_attribution": "Where the pipeline driver's time went",
    "attribution": "Where the time went",
    "rank_ops": "Each rank's ops",
    "ranks": "Each rank's time",
    "workers": "Each worker's time",
    "peaks": "This machine's peaks",
    "op_totals": "Time by op",
    "stage_op_totals": "Each pipeline stage's time by op",
    "ops": "Ops against the roofline, at each place in a layer",
    "load": "Under load",
    "comparisons": "B against A",
    "budgets": "Budgets",
    "op_times": "Ops alone",
    "attempts": "Attempts",
    "memories": "What lives where",
    "choices": "The choices, best first, with estimated speeds in tokens a second",
    "commands": "Commands, in this order",
    "plan": "The service, simulated",
    "single_request": "One request alone, predicted",
    "placement": "Where a rank's weights live",
    "pools": "Its worker groups, and each rank's memory",
    "candidates": "Layouts, by estimate",
    "loads": "The simulated workers under load",
}
WHOLE_TABLES = ("op_totals", "memories", "commands")  # These are shown in full, however many rows they have.


def seconds(value: float) -> str:
    """Formats a duration in microseconds, milliseconds or seconds, whichever suits its size."""
    if abs(value) < 1e-3:
        return f"{number(value * 1e6)} µs"
    if abs(value) < 1:
        return f"{number(value * 1e3)} ms"
    return f"{number(value)} s"


def number(value: float) -> str:
    """Formats a number with three significant digits, or as a whole number from 100 on."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-4:
        return f"{value:.1e}"
    return f"{value:.3g}"


# Each unit, as the last words of a column's name, with what the heading says in their place and how a cell is written.
# The first that matches counts.
_UNITS: dict[str, tuple[str, Callable[[float], str]]] = {
    "bytes_per_second": ("bandwidth", lambda value: f"{format_size(round(value))}/s"),
    "operations_per_second": ("compute", lambda value: f"{number(value / 1e9)} Gop/s"),
    "tops": ("compute", lambda value: f"{number(value)} TOPS"),
    "tflops": ("compute", lambda value: f"{number(value)} TFLOPS"),
    "microseconds": ("latency", lambda value: seconds(value / 1e6)),
    "seconds": ("", seconds),
    "share": ("", lambda value: f"{value:.1%}"),
    "efficiency": ("efficiency", lambda value: f"{value:.0%}"),
    "bytes": ("", lambda value: format_size(round(value))),
}
# These are named after flags. Version 1 of the report has them without their units.
_WITH_UNIT = {"slo_ttft": "slo_ttft_seconds", "slo_tpot": "slo_tpot_seconds", "request_rate": "requests_per_second"}


def _split_unit(column: str) -> tuple[str, str | None]:
    """Returns what a column measures, and its unit if that is one of `_UNITS`. A unit is whole words of the name."""
    column = _WITH_UNIT.get(column, column)
    for unit in _UNITS:
        if f"_{column}".endswith(f"_{unit}"):
            return column.removesuffix(unit).rstrip("_"), unit
    return column, None


def heading(column: str) -> str:
    """Returns a column's heading, which leaves out a unit that its cells show themselves."""
    name, unit = _split_unit(column)
    if unit:
        name = f"{name} {_UNITS[unit][0]}".strip() or ("time" if unit == "seconds" else unit)
    return name.replace("_per_second", "/s").replace("_", " ")


def cell(column: str, value: Cell) -> str:
    """Formats a value in the unit that its column's name ends in."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    _, unit = _split_unit(column)
    if unit:
        return _UNITS[unit][1](value)
    return f"{value:,}" if isinstance(value, int) else number(value)


def direction(column: str) -> int:
    """Returns 1 for a column in which higher is better, such as a rate, and -1 for one in which lower is better."""
    return 1 if column.endswith("_per_second") else -1
