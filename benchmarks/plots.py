"""Draws ratios as bar charts and line charts in standalone SVG files, for the docs."""

from collections.abc import Mapping, Sequence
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
        _save(plot, path)


def save_lines(path: Path, title: str, x_label: str, lines: Mapping[str, tuple[list[float], list[float]]]) -> None:
    """Each line is a name, with its points' x values and their ratios."""
    with plot_style():
        plot = Plot(title, "", height=360)
        for name, (xs, ratios) in lines.items():
            plot.axes.plot(xs, ratios, marker="o", linewidth=2, color=plot.color(name), label=name)
        plot.axes.set_ylim(bottom=0)
        plot.axes.legend(frameon=False)
        label_axis(plot.axes.xaxis, x_label, "{:g}".format)
        label_axis(plot.axes.yaxis, title, "{:.0%}".format)
        _save(plot, path)


def _save(plot: Plot, path: Path) -> None:
    # An image cannot inherit the colours of the page that shows it, so it has a white background of its own.
    metadata = {"Title": plot.title, "Creator": None, "Date": None}
    plot.figure.savefig(path, format="svg", facecolor="white", metadata=metadata)
