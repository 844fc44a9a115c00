"""Draws ratios as a bar chart in a standalone SVG file, for the docs."""

from collections.abc import Sequence
from pathlib import Path

from headrace.feedback.page.svg import Plot, label_axis, plot_style


def save_bars(path: Path, title: str, bars: Sequence[tuple[str, float, str]]) -> None:
    """Each bar is a label, a ratio, and the series that gives its colour. A dashed line marks a ratio of 1."""
    labels, ratios, series = zip(*bars, strict=True)
    with plot_style():
        plot = Plot.with_rows(title, "", labels)
        axes = plot.axes
        axes.barh(range(len(bars)), ratios, height=0.7, color=[plot.color(name) for name in series])
        for row, ratio in enumerate(ratios):
            axes.annotate(f"{ratio:.2f}x", (max(ratio, 1), row), xytext=(6, 0), textcoords="offset points", va="center")
        axes.axvline(1, linestyle="--")
        axes.set_xlim(0, 1.1 * max(1, *ratios))
        label_axis(axes.xaxis, title, "{:g}x".format)
        # An image cannot inherit the colours of the page that shows it, so it has a white background of its own.
        metadata = {"Title": title, "Creator": None, "Date": None}
        plot.figure.savefig(path, format="svg", facecolor="white", metadata=metadata)
