"""Figures for people. A column's name ends in its unit, so one rule serves the terminal and the page."""

from headrace.core.sizes import format_size
from headrace.feedback.report import Cell

TITLES = {
    "stages": "Stages",
    "op_errors": "Each op against its reference",
    "splits": "Each split against the whole",
    "quality": "Quality against float32",
    "layer_errors": "Each layer's share of the quantisation error",
    "attribution": "Where the time went",
    "rank_ops": "Each rank's ops",
    "ranks": "Each rank's time",
    "workers": "Each worker's time",
    "ops": "Ops against the roofline",
    "load": "Under load",
    "comparisons": "B against A",
    "budgets": "Budgets",
    "op_times": "Ops alone",
    "attempts": "Attempts",
    "plan": "The service, simulated",
    "pools": "Its pools, and each rank's memory",
    "candidates": "Layouts, by estimate",
    "loads": "The simulated workers under load",
}


def seconds(value: float) -> str:
    scale, unit = (1e6, "µs") if abs(value) < 1e-3 else (1e3, "ms") if abs(value) < 1 else (1, "s")
    return f"{number(value * scale)} {unit}"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1e}" if 0 < abs(value) < 1e-4 else f"{value:.3g}"


def heading(column: str) -> str:
    for ending in ("_seconds", "_share", "_bytes"):
        column = column.removesuffix(ending)
    return column.replace("_per_second", "/s").replace("_", " ")


def cell(column: str, value: Cell) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if column.endswith("seconds"):
        return seconds(value)
    if column.endswith("share"):
        return f"{value:.1%}"
    if column.endswith("_bytes"):
        return format_size(round(value))
    if column.endswith("_per_second") and value >= 1e8:
        return f"{number(value / 1e9)} G"
    return f"{value:,}" if isinstance(value, int) else number(value)


def direction(column: str) -> int:
    """1 where more is better, as for a rate, and -1 where less is."""
    return 1 if column.endswith("_per_second") else -1
