"""The plots of a plan."""

from collections.abc import Iterator
from typing import Any

from headrace.feedback import units
from headrace.feedback.page.figure import Axis, Figure
from headrace.feedback.report import Report

Rows = list[dict[str, Any]]


def plots_of(report: Report) -> Iterator[Figure]:
    tables: dict[str, Rows] = report.tables
    setup: dict[str, Any] = report.setup
    for measure, title in (("ttft", "Time to the first token"), ("tpot", "Time a token")):
        if loads := [row for row in tables.get("loads", []) if row[f"{measure}_seconds"]]:
            yield _latency(title, measure, loads, setup[f"slo_{measure}_seconds"])
    if pools := [row for row in tables.get("pools", []) if row["weight_bytes"]]:
        parts = ("runtime", "weight", "scratch", "state")
        bars = {
            row["role"]: {part: row[f"{part}_bytes"] / 1e9 for part in parts if row[f"{part}_bytes"]} for row in pools
        }
        yield _bars("Memory of a rank", "The state pool takes what the rest leaves.", "GB", bars)
    if rows := tables.get("candidates"):
        bars = {
            f"prefill {row['prefill']}; decode {row['decode']}; {row['cache']}": {
                "chosen" if row is rows[0] else "others": row["device_tokens_per_second"]
            }
            for row in rows
        }
        yield _bars("Layouts", "Estimates for steady, average requests.", "tokens a second for each device", bars)


def _latency(title: str, measure: str, loads: Rows, target: float) -> Figure:
    curves = {
        name: [(row["requests_per_second"], row[f"{measure}{ending}_seconds"]) for row in loads]
        for name, ending in (("median", ""), ("99th percentile", "_p99"))
    }
    across = Axis(
        "requests a second, to the simulated workers", 0, 1.1 * loads[-1]["requests_per_second"], units.number
    )
    up = Axis("", 0, 1.1 * max(target, *(y for _, y in curves["99th percentile"])), units.seconds)
    figure = Figure(title, "Each dot is a simulation. The level line is the target.", across, up)
    figure.line((0, target), (across.high, target))
    for name, points in curves.items():
        figure.line(*points, kind="grid")
        for point in points:
            figure.dot(*point, 5, name, units.seconds(point[1]))
    return figure


def _bars(title: str, caption: str, unit: str, bars: dict[str, dict[str, float]]) -> Figure:
    across = Axis(unit, 0, 1.05 * max(sum(parts.values()) for parts in bars.values()) or 1, units.number)
    figure = Figure.by_row(title, caption, across, list(bars))
    for index, parts in enumerate(bars.values()):
        middle, left = len(bars) - index - 0.5, 0.0
        for part, size in parts.items():
            figure.box((left, left := left + size), (middle - 0.35, middle + 0.35), part, units.number(size))
    return figure
