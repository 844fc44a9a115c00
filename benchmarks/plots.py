"""Ratios as a bar chart that stands alone, for the docs."""

from collections.abc import Sequence
from pathlib import Path

from headrace.feedback.page.figure import Axis, Figure

# A page's own colours do not reach into an image, so it brings its paper.
STYLE = (
    "svg { background: #fff } text { font: 13px system-ui, sans-serif; fill: #1c2128 } "
    ".grid { stroke: #dde1e6 } .line { stroke: #1c2128; stroke-dasharray: 3 3 }"
)


def save_bars(path: Path, title: str, bars: Sequence[tuple[str, float, str]]) -> None:
    """Each bar has a name, a ratio, and the series that gives its colour. A dashed line marks a ratio of 1."""
    across = Axis(title, 0, 1.1 * max(1, *(ratio for _, ratio, _ in bars)), "{:g}x".format)
    figure = Figure.by_row(title, "", across, [name for name, _, _ in bars])
    for row, (name, ratio, series) in enumerate(reversed(bars)):
        figure.box((0, ratio), (row + 0.15, row + 0.85), series, name)
        figure.text(max(ratio, 1), row + 0.5, f"{ratio:.2f}x", dx=6)
    figure.line((1, 0), (1, len(bars)))
    opening, marks = str(figure.svg()).split(">", 1)
    path.write_text(f'{opening} xmlns="http://www.w3.org/2000/svg"><style>{STYLE}</style>{marks}\n')
