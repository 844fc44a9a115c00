"""Just enough of a plotting library to write SVG with two axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from markupsafe import Markup

WIDTH, RIGHT, TOP, BOTTOM = 960, 24, 12, 44
# Okabe and Ito's palette, which the common kinds of colour blindness can tell apart, and two greys.
COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#c9b900",
    "#7b4fa3",
    "#8c564b",
    "#666666",
    "#b0b0b0",
)


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    format: Callable[[float], str] | None = None  # None has no ticks
    log: bool = False

    def share(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(min(max(value, self.low), self.high)) - scale(self.low)) / (
            scale(self.high) - scale(self.low) or 1
        )

    def ticks(self) -> list[float]:
        if not self.format or self.high <= self.low:
            return []
        if self.log:
            return [10.0**power for power in range(math.ceil(math.log10(self.low)), int(math.log10(self.high)) + 1)]
        unit = 10.0 ** math.floor(math.log10((self.high - self.low) / 4))
        step = next(unit * times for times in (1, 2, 5, 10) if (self.high - self.low) / (unit * times) <= 8)
        return [step * index for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


@dataclass
class Figure:
    title: str
    caption: str
    x: Axis
    y: Axis
    height: int = 300
    left: int = 72
    legend: dict[str, str] = field(default_factory=dict)
    _marks: list[Markup] = field(default_factory=list)

    @staticmethod
    def by_row(title: str, caption: str, across: Axis, names: list[str]) -> "Figure":
        """The first name's row is at the top."""
        left = min(420, 16 + 7 * max(map(len, names)))
        figure = Figure(title, caption, across, Axis("", 0, len(names)), 60 + 20 * len(names), left)
        for index, name in enumerate(names):
            figure.text(across.low, len(names) - index - 0.5, name, "end", dx=-8)
        return figure

    def colour(self, name: str) -> str:
        return self.legend.setdefault(name, COLOURS[min(len(self.legend), len(COLOURS) - 1)])

    def box(self, x: tuple[float, float], y: tuple[float, float], series: str, tip: str) -> None:
        (left, bottom), (right, top) = self._at(x[0], y[0]), self._at(x[1], y[1])
        mark = '<rect x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" fill="{}"><title>{}</title></rect>'
        self._add(mark, left, top, max(right - left, 0.2), bottom - top, self.colour(series), tip)

    def dot(self, x: float, y: float, radius: float, series: str, tip: str) -> None:
        mark = '<circle cx="{:.1f}" cy="{:.1f}" r="{:.1f}" fill="{}"><title>{}</title></circle>'
        self._add(mark, *self._at(x, y), radius, self.colour(series), tip)

    def line(self, *points: tuple[float, float], kind: str = "line") -> None:
        self._add(
            '<polyline class="{}" points="{}"/>', kind, " ".join("{:.1f},{:.1f}".format(*self._at(*p)) for p in points)
        )

    def text(self, x: float, y: float, text: str, anchor: str = "start", dx: float = 0, dy: float = 4) -> None:
        left, top = self._at(x, y)
        self._add('<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>', left + dx, top + dy, anchor, text)

    def svg(self) -> Markup:
        marks, self._marks, x, y = self._marks, [], self.x, self.y
        for tick in x.ticks():
            self.line((tick, y.low), (tick, y.high), kind="grid")
            self.text(tick, y.low, x.format(tick) if x.format else "", "middle", dy=16)
        for tick in y.ticks():
            self.line((x.low, tick), (x.high, tick), kind="grid")
            self.text(x.low, tick, y.format(tick) if y.format else "", "end", dx=-6)
        self._add(
            '<text x="{}" y="{}" text-anchor="middle">{}</text>', (WIDTH + self.left) / 2, self.height - 6, x.label
        )
        self._add(
            '<text transform="translate(12 {}) rotate(-90)" text-anchor="middle">{}</text>',
            (self.height - BOTTOM) / 2,
            y.label,
        )
        frame, self._marks = self._marks, marks
        opening = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">').format(WIDTH, self.height, self.title)
        return Markup("").join([opening, *frame, *marks, Markup("</svg>")])

    def _at(self, x: float, y: float) -> tuple[float, float]:
        across, up = self.x.share(x) * (WIDTH - self.left - RIGHT), self.y.share(y) * (self.height - TOP - BOTTOM)
        return self.left + across, self.height - BOTTOM - up

    def _add(self, mark: str, *values: object) -> None:
        self._marks.append(Markup(mark).format(*values))
