"""The plots of `headrace trace`: the timeline of steps, one typical forward pass, and the roofline."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from headrace.core.sizes import ceil_div
from headrace.feedback import units
from headrace.feedback.page.svg import LIGHT_GRAY, PALETTE, Box, Dot, Plot, label_axis
from headrace.feedback.report import Report
from headrace.feedback.trace.attribution import CAUSES

MAX_TIMELINE_COLUMNS = 480  # With more steps than this, neighbouring steps are merged into one column.
NUM_LABELED_OPS = 3


def trace_plots(report: Report) -> Iterator[Plot]:
    tables: dict[str, list[dict[str, Any]]] = report.tables
    if tables.get("steps"):
        yield _timeline_plot(tables["steps"])
    passes = tables.get("typical_passes", [])
    for phase in dict.fromkeys(row["phase"] for row in passes):
        yield _forward_pass_plot(phase, passes)
    ops = [row for row in tables.get("ops", []) if row["operations_per_second"] and row["bytes_per_second"]]
    if ops:
        yield _roofline_plot(ops, report.setup)


def _set_time_and_percent_axes(plot: Plot, end_seconds: float, y_label: str) -> None:
    plot.axes.set_xlim(0, end_seconds)
    plot.axes.set_ylim(0, 1)
    label_axis(plot.axes.xaxis, "time", units.seconds)
    label_axis(plot.axes.yaxis, y_label, "{:.0%}".format)


def _end_seconds(row: dict[str, Any]) -> float:
    return float(row["start_seconds"] + row["seconds"])


def _timeline_plot(steps: list[dict[str, Any]]) -> Plot:
    caption = "Each column is a step, as wide as it was long, and shows what its time went to."
    plot = Plot("Timeline", caption, height=240)
    steps_per_column = ceil_div(len(steps), MAX_TIMELINE_COLUMNS)
    boxes = []
    for first in range(0, len(steps), steps_per_column):
        column = steps[first : first + steps_per_column]
        x_range = (column[0]["start_seconds"], _end_seconds(column[-1]))
        total_seconds = sum(step["seconds"] for step in column)
        bottom = 0.0
        for cause, color in zip(CAUSES, PALETTE, strict=True):
            seconds = sum(step.get(f"{cause}_seconds", 0) for step in column)
            if not seconds:
                continue
            plot.legend[cause] = color  # A cause has the same colour in every report.
            top = bottom + seconds / total_seconds
            tooltip = f"{cause}: {units.seconds(seconds)} of {units.seconds(total_seconds)}"
            boxes.append(Box(x_range, (bottom, top), cause, tooltip))
            bottom = top
    plot.add_boxes(boxes)
    _set_time_and_percent_axes(plot, _end_seconds(steps[-1]), "of the step")
    return plot


def _forward_pass_plot(phase: str, passes: list[dict[str, Any]]) -> Plot:
    caption = "Each box is an op, and its height is the share of the time that threads were busy. A gap is Python."
    plot = Plot(f"A typical {phase} pass", caption, height=180)
    # Colours go to the ops that take the most time over all phases, so that the plots of a report share them.
    seconds_by_op: Counter[str] = Counter()
    for row in passes:
        seconds_by_op[row["op"]] += row["seconds"]
    for op, _ in seconds_by_op.most_common(len(PALETTE) - 1):
        plot.color(op)
    plot.legend["other"] = LIGHT_GRAY

    rows = [row for row in passes if row["phase"] == phase]
    boxes = []
    for row in rows:
        series = row["op"] if row["op"] in plot.legend else "other"
        tooltip = f"{row['op']} {row['layer'] or ''}: {units.seconds(row['seconds'])}"
        boxes.append(Box((row["start_seconds"], _end_seconds(row)), (0, row["busy_share"]), series, tooltip))
    plot.add_boxes(boxes)
    _set_time_and_percent_axes(plot, max(_end_seconds(row) for row in rows), "threads busy")
    return plot


def _roofline_plot(ops: list[dict[str, Any]], setup: dict[str, Any]) -> Plot:
    """`ops` are in order of the time that could be saved on them. Rates are plotted in Gop/s and GB/s."""
    bandwidth = setup["memory_bytes_per_second"] / 1e9
    formats_by_peak = defaultdict(list)
    for name, value in setup.items():
        if name.endswith("_operations_per_second"):
            formats_by_peak[value / 1e9].append(name.removesuffix("_operations_per_second"))
    peaks = sorted(formats_by_peak, reverse=True)

    labeled_ops = [f"{number} {row['op']} {row['layer']}" for number, row in enumerate(ops[:NUM_LABELED_OPS], 1)]
    caption = (
        f"The slope is memory at {units.number(bandwidth)} GB/s. A dot's area is its op's time. "
        "An op that touches only activations reads from the cache, and may lie above the slope. "
        f"Most to gain: {'; '.join(labeled_ops)}"
    )
    plot = Plot("Roofline", caption, height=440)
    axes = plot.axes
    max_seconds = max(row["seconds"] for row in ops)
    dots = [
        Dot(
            x=row["operations_per_second"] / row["bytes_per_second"],
            y=row["operations_per_second"] / 1e9,
            series=row["phase"],
            tooltip=f"{row['op']} {row['layer']}: {units.seconds(row['seconds'])}, "
            f"{row['roofline_share']:.0%} of the roofline",
            radius=2 + 14 * (row["seconds"] / max_seconds) ** 0.5,
        )
        for row in ops
    ]
    plot.add_dots(dots)
    for number, dot in enumerate(dots[:NUM_LABELED_OPS], 1):
        axes.text(dot.x, dot.y, str(number), ha="center", va="center")

    x_min = min(0.2, *(dot.x for dot in dots)) / 1.5
    x_max = max(100, *(dot.x for dot in dots)) * 3
    axes.set(xscale="log", yscale="log")
    axes.set_xlim(x_min, x_max)
    axes.set_ylim(min(1, *(dot.y for dot in dots)) / 1.5, max(*peaks, *(dot.y for dot in dots)) * 2)
    label_axis(axes.xaxis, "operations a byte", units.number)
    label_axis(axes.yaxis, "Gop/s", units.number)

    # The roof is the memory slope, and one level line for each number format's peak rate.
    axes.plot([x_min, peaks[0] / bandwidth], [x_min * bandwidth, peaks[0]])
    for index, peak in enumerate(peaks):
        axes.plot([peak / bandwidth, x_max], [peak, peak])
        is_close_to_line_above = index > 0 and peaks[index - 1] < 1.4 * peak
        offset = (0, -14) if is_close_to_line_above else (0, 5)
        label = f"{' and '.join(formats_by_peak[peak])} {units.number(peak)}"
        axes.annotate(label, (x_max, peak), xytext=offset, textcoords="offset points", ha="right")
    return plot
