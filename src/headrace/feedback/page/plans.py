"""The plots of `headrace plan`: latency against load, each rank's memory, and the layouts that were considered."""

from collections.abc import Iterator
from typing import Any

from headrace.feedback import units
from headrace.feedback.page.svg import Box, Dot, Plot, label_axis
from headrace.feedback.report import Report

LATENCY_TITLES = {"ttft": "Time to the first token", "tpot": "Time a token"}
MEMORY_PARTS = ("runtime", "weight", "scratch", "state")


def plan_plots(report: Report) -> Iterator[Plot]:
    tables: dict[str, list[dict[str, Any]]] = report.tables
    setup: dict[str, Any] = report.setup
    for metric, title in LATENCY_TITLES.items():
        trials = [row for row in tables.get("loads", []) if row[f"{metric}_seconds"]]
        if trials:
            yield _latency_plot(title, metric, trials, slo_seconds=setup[f"slo_{metric}_seconds"])

    memory_bars = {}
    for row in tables.get("pools", []):
        if row["weight_bytes"]:  # The row of the encode workers has no memory figures.
            gigabytes = {part: row[f"{part}_bytes"] / 1e9 for part in MEMORY_PARTS if row[f"{part}_bytes"]}
            memory_bars[row["role"]] = gigabytes
    if memory_bars:
        yield _stacked_bars("Memory of a rank", "The block pool takes the memory that is left.", "GB", memory_bars)

    if tables.get("memories"):
        yield _machine_memory_plot(tables["memories"])
    if tables.get("choices"):
        speed_bars = {
            f"{row['machines']}; {row['weights']}; {row['placement']}": {
                "others" if index else "chosen": row["one_stream_per_second"]
            }
            for index, row in enumerate(tables["choices"])
        }
        yield _stacked_bars("One stream's speed", "These are estimates.", "tokens a second", speed_bars)

    layout_bars = {}
    for index, row in enumerate(tables.get("candidates", [])):
        label = f"prefill {row['prefill']}; decode {row['decode']}; {row['cache']}"
        if row.get("weights") == "w4a8":
            label += "; w4a8"
        series = "chosen" if index == 0 else "others"
        layout_bars[label] = {series: row["device_tokens_per_second"]}
    if layout_bars:
        caption = "These are estimates for a steady flow of average requests."
        yield _stacked_bars("Layouts", caption, "tokens a second for each device", layout_bars)


def _machine_memory_plot(rows: list[dict[str, Any]]) -> Plot:
    bars = {}
    for row in rows:
        columns = [f"{part}_bytes" for part in ("weight", "expert_cache", "scratch", "state")]
        bars[f"{row['machine']}, {row['device']}"] = {
            units.heading(name): row[name] / 1e9 for name in columns if row[name]
        }
    return _stacked_bars("Each machine's memory", "The state is the KV cache and the recurrent states.", "GB", bars)


def _latency_plot(title: str, metric: str, trials: list[dict[str, Any]], slo_seconds: float) -> Plot:
    plot = Plot(title, "Each dot is a simulation. The level line is the target.")
    rates = [row["requests_per_second"] for row in trials]
    curves = {
        "median": [row[f"{metric}_seconds"] for row in trials],
        "99th percentile": [row[f"{metric}_p99_seconds"] for row in trials],
    }
    for series, latencies in curves.items():
        plot.axes.plot(rates, latencies, color=plot.color(series), alpha=0.4)
        points = zip(rates, latencies, strict=True)
        plot.add_dots([Dot(rate, seconds, series, tooltip=units.seconds(seconds)) for rate, seconds in points])
    plot.axes.axhline(slo_seconds)
    plot.axes.set_xlim(0, 1.1 * max(rates))
    plot.axes.set_ylim(0, 1.1 * max(slo_seconds, *curves["99th percentile"]))
    label_axis(plot.axes.xaxis, "requests a second, to the simulated workers", units.number)
    label_axis(plot.axes.yaxis, "", units.seconds)
    return plot


def _stacked_bars(title: str, caption: str, x_label: str, bars: dict[str, dict[str, float]]) -> Plot:
    """`bars` maps each row's label to the lengths of its segments, by series."""
    plot = Plot.with_rows(title, caption, list(bars))
    boxes = []
    for index, segments in enumerate(bars.values()):
        left = 0.0
        for series, length in segments.items():
            boxes.append(Box((left, left + length), (index - 0.35, index + 0.35), series, units.number(length)))
            left += length
    plot.add_boxes(boxes)
    plot.axes.set_xlim(0, 1.05 * max(box.x[1] for box in boxes) or 1)
    label_axis(plot.axes.xaxis, x_label, units.number)
    return plot
