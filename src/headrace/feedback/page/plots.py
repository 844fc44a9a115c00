"""Chooses the plots for a report from the tables that it has, and draws those of `check` and `bench`."""

from collections.abc import Iterator
from typing import Any

from headrace.feedback import units
from headrace.feedback.page.plans import plan_plots
from headrace.feedback.page.svg import BLUE, BROWN, GREEN, RED, Box, Dot, Plot, label_axis, shorten
from headrace.feedback.page.traces import trace_plots
from headrace.feedback.page.trajectory import trajectory_plot
from headrace.feedback.report import Report

# An op's error divided by its tolerance is clamped to this range, so that zero and infinity fit a logarithmic axis.
MIN_ERROR_RATIO = 1e-3
MAX_ERROR_RATIO = 1e6


def plots_for(report: Report) -> Iterator[Plot]:
    tables: dict[str, list[dict[str, Any]]] = report.tables
    if report.command == "plan":
        yield from plan_plots(report)
    if tables.get("attempts"):
        trajectory = trajectory_plot(tables["attempts"])
        if trajectory:
            yield trajectory
    yield from trace_plots(report)
    if tables.get("layer_errors"):
        yield _layer_error_plot(tables["layer_errors"])
    if tables.get("op_errors"):
        yield _op_error_plot(tables["op_errors"])
    comparisons = [row for row in tables.get("comparisons") or tables.get("op_times", []) if "b_over_a" in row]
    if comparisons:
        yield _comparison_plot(comparisons)


def _layer_error_plot(rows: list[dict[str, Any]]) -> Plot:
    plot = Plot("Error by layer", "Each part of the model is quantised alone.")
    boxes = []
    tick_labels = []
    for index, row in enumerate(rows):
        name = row["layer"].removeprefix("layers.")
        series = "layers" if name.isdigit() else name
        tooltip = f"{row['layer']}: {units.cell('share', row['share'])} of the error"
        boxes.append(Box((index - 0.4, index + 0.4), (0, row["kl"] or 0), series, tooltip))
        # Among many bars only a number fits under each. The legend names the others.
        tick_labels.append(shorten(name) if name.isdigit() or len(rows) < 20 else "")
    plot.add_boxes(boxes)
    plot.axes.set_xticks(range(len(rows)), tick_labels)
    plot.axes.set_xlabel("layer")
    plot.axes.set_xlim(-0.5, len(rows) - 0.5)
    plot.axes.set_ylim(0, 1.05 * max(row["kl"] or 0 for row in rows) or 1)
    label_axis(plot.axes.yaxis, "mean KL from float32", units.number)
    return plot


def _op_error_plot(rows: list[dict[str, Any]]) -> Plot:
    plot = Plot.with_rows("Ops against their references", "Exact ops lie on the left edge.", [r["op"] for r in rows])
    plot.legend = {"within": GREEN, "wrong": RED}
    dots = []
    for index, row in enumerate(rows):
        # JSON has no infinity, so an infinite error is stored as null.
        ratio = MAX_ERROR_RATIO if row["error"] is None else min(MAX_ERROR_RATIO, row["error"] / row["tolerance"])
        series = "wrong" if ratio > 1 else "within"
        dots.append(Dot(max(ratio, MIN_ERROR_RATIO), index, series, tooltip=units.number(ratio)))
    plot.add_dots(dots)
    plot.axes.axvline(1)
    plot.axes.set_xscale("log")
    plot.axes.set_xlim(MIN_ERROR_RATIO, 2 * max(10, *(dot.x for dot in dots)))
    label_axis(plot.axes.xaxis, "worst error over its tolerance", units.number)
    return plot


def _comparison_plot(rows: list[dict[str, Any]]) -> Plot:
    labels = [row.get("metric") or f"{row['op']} {row['layer']}, {row['step']}" for row in rows]
    plot = Plot.with_rows("B against A", "Each bar is a 99% interval.", labels)
    plot.legend = {"B is better": GREEN, "B is worse": RED, "no difference": BROWN, "A over A": BLUE}
    intervals = []
    controls = []
    for index, row in enumerate(rows):
        tooltip = units.number(row["b_over_a"])
        intervals.append(Box((row["low"], row["high"]), (index - 0.25, index + 0.25), row["verdict"], tooltip))
        controls.append(Dot(row["control"], index, "A over A", units.number(row["control"]), radius=3))
    plot.add_boxes(intervals)
    plot.add_dots(controls)
    plot.axes.axvline(1)

    low = min(0.9, *(min(row["low"], row["control"]) for row in rows))
    high = max(1.1, *(max(row["high"], row["control"]) for row in rows))
    margin = (high - low) / 20
    plot.axes.set_xlim(low - margin, high + margin)
    label_axis(plot.axes.xaxis, "B over A", units.number)
    return plot
