"""The plots that a report's tables allow."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from headrace.core.sizes import ceil_div
from headrace.feedback import units
from headrace.feedback.page import plans
from headrace.feedback.page.figure import COLOURS, Axis, Figure
from headrace.feedback.page.trajectory import trajectory
from headrace.feedback.report import Report
from headrace.feedback.trace.attribution import CAUSES

Rows = list[dict[str, Any]]
MOST_COLUMNS = 480  # of the timeline; more steps than these are merged
LABELLED_OPS = 3


def plots_of(report: Report) -> Iterator[Figure]:
    tables: dict[str, Rows] = report.tables
    if report.command == "plan":
        yield from plans.plots_of(report)
    if (rows := tables.get("attempts")) and (figure := trajectory(rows)):
        yield figure
    if rows := tables.get("steps"):
        yield _timeline(rows)
    passes = tables.get("typical_passes", [])
    for phase in dict.fromkeys(row["phase"] for row in passes):
        yield _one_pass(phase, passes)
    if rows := [row for row in tables.get("ops", []) if row["operations_per_second"] and row["bytes_per_second"]]:
        yield _roofline(rows, report.setup)
    if rows := tables.get("layer_errors"):
        yield _layer_errors(rows)
    if rows := tables.get("op_errors"):
        yield _op_errors(rows)
    if rows := [row for row in tables.get("comparisons") or tables.get("op_times", []) if "b_over_a" in row]:
        yield _intervals(rows)


def _percent(value: float) -> str:
    return f"{value:.0%}"


def _timeline(steps: Rows) -> Figure:
    end = steps[-1]["start_seconds"] + steps[-1]["seconds"]
    caption = "Each column is a step, as wide as it was long, and shows what its time went to."
    figure = Figure("Timeline", caption, Axis("time", 0, end, units.seconds), Axis("of the step", 0, 1, _percent), 240)
    merged = ceil_div(len(steps), MOST_COLUMNS)
    for own in (steps[first : first + merged] for first in range(0, len(steps), merged)):
        across, below = (own[0]["start_seconds"], own[-1]["start_seconds"] + own[-1]["seconds"]), 0.0
        whole = sum(step["seconds"] for step in own)
        for cause, colour in zip(CAUSES, COLOURS, strict=True):
            if time := sum(step.get(f"{cause}_seconds", 0) for step in own):
                figure.legend[cause] = colour
                tip = f"{cause}: {units.seconds(time)} of {units.seconds(whole)}"
                figure.box(across, (below, below := below + time / whole), cause, tip)
    return figure


def _one_pass(phase: str, passes: Rows) -> Figure:
    totals: Counter[str] = Counter()
    for row in passes:
        totals[row["op"]] += row["seconds"]
    named = dict(zip((op for op, _ in totals.most_common(len(COLOURS) - 1)), COLOURS, strict=False))
    rows = [row for row in passes if row["phase"] == phase]
    end = max(row["start_seconds"] + row["seconds"] for row in rows)
    caption = "Each box is an op. What it lacks in height is the time that threads waited; a gap is Python."
    axes = Axis("time", 0, end, units.seconds), Axis("threads busy", 0, 1, _percent)
    figure = Figure(f"A typical {phase} pass", caption, *axes, height=180, legend=named | {"other": COLOURS[-1]})
    for row in rows:
        across, tip = (row["start_seconds"], row["start_seconds"] + row["seconds"]), units.seconds(row["seconds"])
        series = row["op"] if row["op"] in named else "other"
        figure.box(across, (0, row["busy_share"]), series, f"{row['op']} {row['layer'] or ''}: {tip}")
    return figure


def _roofline(ops: Rows, setup: dict[str, Any]) -> Figure:
    bandwidth, ending = setup["memory_bytes_per_second"] / 1e9, "_operations_per_second"
    peaks = {name.removesuffix(ending): value / 1e9 for name, value in setup.items() if name.endswith(ending)}
    points = [(r["operations_per_second"] / r["bytes_per_second"], r["operations_per_second"] / 1e9) for r in ops]
    across = Axis(
        "operations a byte",
        min(0.2, *(x for x, _ in points)) / 1.5,
        max(100, *(x for x, _ in points)) * 3,
        units.number,
        True,
    )
    up = Axis(
        "Gop/s",
        min(1, *(y for _, y in points)) / 1.5,
        max(*peaks.values(), *(y for _, y in points)) * 2,
        units.number,
        True,
    )
    caption = (
        f"The slope is memory at {units.number(bandwidth)} GB/s. A dot's area is its op's time. "
        "An op that touches only activations reads from the cache, and may lie above the slope."
    )
    figure, longest = Figure("Roofline", caption, across, up, 440), max(row["seconds"] for row in ops)
    start = max(across.low, up.low / bandwidth)
    figure.line((start, start * bandwidth), (max(peaks.values()) / bandwidth, max(peaks.values())))
    for peak in set(peaks.values()):
        figure.line((peak / bandwidth, peak), (across.high, peak))
    levels = sorted(peaks.values(), reverse=True)
    for peak, above in zip(levels, [None, *levels], strict=False):
        if peak != above:
            names = " and ".join(name for name, own in peaks.items() if own == peak)
            is_crowded = above is not None and above < 1.4 * peak
            figure.text(across.high, peak, f"{names} {units.number(peak)}", "end", dy=14 if is_crowded else -5)
    for row, point in zip(ops, points, strict=True):
        tip = (
            f"{row['op']} {row['layer']}: {units.seconds(row['seconds'])}, {row['roofline_share']:.0%} of the roofline"
        )
        figure.dot(*point, 2 + 14 * (row["seconds"] / longest) ** 0.5, row["phase"], tip)
    for number, point in enumerate(points[:LABELLED_OPS], 1):
        figure.text(*point, str(number), "middle")
    figure.caption += " Most to win: " + "; ".join(
        f"{n} {r['op']} {r['layer']}" for n, r in enumerate(ops[:LABELLED_OPS], 1)
    )
    return figure


def _layer_errors(rows: Rows) -> Figure:
    up = Axis("mean KL from float32", 0, max(row["kl"] or 0 for row in rows) * 1.05 or 1, units.number)
    figure = Figure("Error by layer", "Each part is rounded alone.", Axis("layer", 0, len(rows)), up)
    for index, row in enumerate(rows):
        name = row["layer"].removeprefix("layers.")
        tip = f"{row['layer']}: {units.cell('share', row['share'])} of the error"
        figure.box((index + 0.1, index + 0.9), (0, row["kl"] or 0), "layers" if name.isdigit() else name, tip)
        if name.isdigit() or len(rows) < 20:
            figure.text(index + 0.5, 0, name, "middle", dy=16)
    return figure


def _by_row(title: str, caption: str, across: Axis, names: list[str]) -> Figure:
    figure = Figure.by_row(title, caption, across, names)
    figure.line((1, 0), (1, len(names)))
    return figure


def _op_errors(rows: Rows) -> Figure:
    # An error that is infinite has no number in JSON.
    excesses = [min(1e6, row["error"] / row["tolerance"]) if row["error"] is not None else 1e6 for row in rows]
    across = Axis("worst error over its tolerance", 1e-3, max(10, *excesses) * 2, units.number, log=True)
    figure = _by_row("Ops against their references", "Exact ops lie on the left edge.", across, [r["op"] for r in rows])
    figure.legend = {"within": COLOURS[2], "wrong": COLOURS[5]}
    for index, excess in enumerate(excesses):
        figure.dot(excess, len(rows) - index - 0.5, 5, "wrong" if excess > 1 else "within", units.number(excess))
    return figure


def _intervals(rows: Rows) -> Figure:
    names = [row.get("metric") or f"{row['op']} {row['layer']}, {row['step']}" for row in rows]
    low, high = (
        min(0.9, *(min(r["low"], r["control"]) for r in rows)),
        max(1.1, *(max(r["high"], r["control"]) for r in rows)),
    )
    across = Axis("B over A", low - (high - low) / 20, high + (high - low) / 20, units.number)
    figure = _by_row("B against A", "Each bar is a 99% interval.", across, names)
    figure.legend = {
        "B is better": COLOURS[2],
        "B is worse": COLOURS[5],
        "no difference": COLOURS[8],
        "A over A": COLOURS[0],
    }
    for index, row in enumerate(rows):
        middle = len(rows) - index - 0.5
        figure.box(
            (row["low"], row["high"]), (middle - 0.25, middle + 0.25), row["verdict"], units.number(row["b_over_a"])
        )
        figure.dot(row["control"], middle, 3, "A over A", units.number(row["control"]))
    return figure
