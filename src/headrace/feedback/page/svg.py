"""Embeds Matplotlib figures in the page as inline SVG, with tooltips and with the page's light or dark text colour."""

import contextlib
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

# The first seven are Okabe and Ito's palette, which people with the common kinds of colour blindness can tell apart.
BLUE = "#0072b2"
GREEN = "#009e73"
RED = "#d55e00"
BROWN = "#8c564b"
LIGHT_GRAY = "#b0b0b0"
PALETTE = (
    BLUE,
    "#e69f00",
    GREEN,
    "#cc79a7",
    "#56b4e9",
    RED,
    "#c9b900",
    "#7b4fa3",
    BROWN,
    "#17757a",
    "#8fa31e",
    "#666666",
    LIGHT_GRAY,
)
FOREGROUND = "#1c2128"  # Text and lines are drawn in this colour, which `Plot.to_svg` replaces with the page's own.

WIDTH = 960  # Sizes are in points, and the page shows about one pixel for each.
POINTS_PER_INCH = 72
MAX_LABEL_CHARACTERS = 76

_STYLE = {
    "svg.fonttype": "none",  # Text stays text, and is not converted to outlines.
    "svg.hashsalt": "headrace",  # The default salt is random, which would give different ids on every run.
    "text.parse_math": False,  # A name that contains "$" must not be parsed as a formula.
    "font.size": 12,
    "text.color": FOREGROUND,
    "lines.color": FOREGROUND,
    "lines.linewidth": 1.2,
    "axes.prop_cycle": f"cycler(color=['{FOREGROUND}'])",
    "axes.labelcolor": FOREGROUND,
    "axes.axisbelow": True,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.spines.bottom": False,
    "grid.color": FOREGROUND,
    "grid.alpha": 0.15,
    "xtick.color": FOREGROUND,
    "ytick.color": FOREGROUND,
    "xtick.bottom": False,
    "ytick.left": False,
}
_SVG = "{http://www.w3.org/2000/svg}"
_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"
_NOT_ALLOWED_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@contextlib.contextmanager
def plot_style() -> Iterator[None]:
    """Plots must be both drawn and saved inside this context. It also overrides the user's own matplotlibrc."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # Matplotlib's font only measures the text. The browser draws it, and has fonts for other scripts.
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


def label_axis(axis: Axis, label: str, format_tick: Callable[[float], str]) -> None:
    """Give an axis its label, tick labels and grid lines. Set its scale first, because that resets the ticks."""
    axis.set_label_text(label)
    axis.set_major_formatter(FuncFormatter(lambda value, position: format_tick(value)))
    axis.minorticks_off()
    axis.grid(True)


def shorten(label: str) -> str:
    """Cut a label that would leave no room for the plot itself."""
    return label if len(label) <= MAX_LABEL_CHARACTERS else label[: MAX_LABEL_CHARACTERS - 1] + "…"


@dataclass(frozen=True)
class Box:
    x: tuple[float, float]
    y: tuple[float, float]
    series: str  # The name in the legend, which gives the colour.
    tooltip: str


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    series: str
    tooltip: str
    radius: float = 5


class Plot:
    """A Matplotlib figure, with the title, caption and legend that the page shows around it as HTML."""

    def __init__(self, title: str, caption: str, height: int = 300) -> None:
        self.title = title
        self.caption = caption
        self.figure = Figure(figsize=(WIDTH / POINTS_PER_INCH, height / POINTS_PER_INCH), layout="constrained")
        self.axes = self.figure.add_subplot()
        self.legend: dict[str, str] = {}  # The colour of each series.
        self._tooltips: list[str] = []

    @staticmethod
    def with_rows(title: str, caption: str, row_labels: Sequence[str]) -> "Plot":
        """Return a plot with one labelled row for each item. Row i is at y = i, and row 0 is at the top."""
        plot = Plot(title, caption, height=60 + 20 * len(row_labels))
        plot.axes.set_yticks(range(len(row_labels)), [shorten(label) for label in row_labels])
        plot.axes.set_ylim(len(row_labels) - 0.5, -0.5)
        return plot

    def color(self, series: str) -> str:
        """Return a series' colour. A new series takes the palette's next one, and any beyond its end share the last."""
        return self.legend.setdefault(series, PALETTE[min(len(self.legend), len(PALETTE) - 1)])

    def add_boxes(self, boxes: Sequence[Box]) -> None:
        """One collection is much faster than `Axes.bar` for the thousands of boxes that a timeline has."""
        corners = [
            [(box.x[0], box.y[0]), (box.x[1], box.y[0]), (box.x[1], box.y[1]), (box.x[0], box.y[1])] for box in boxes
        ]
        collection = PolyCollection(corners, facecolors=[self.color(box.series) for box in boxes], linewidths=0)
        collection.set_urls([self._register_tooltip(box.tooltip) for box in boxes])
        collection.set_gid("boxes")
        self.axes.add_collection(collection, autolim=False)

    def add_dots(self, dots: Sequence[Dot]) -> None:
        collection = self.axes.scatter(
            x=[dot.x for dot in dots],
            y=[dot.y for dot in dots],
            s=[(2 * dot.radius) ** 2 for dot in dots],
            c=[self.color(dot.series) for dot in dots],
            alpha=0.7,
            linewidths=0,
            clip_on=False,  # A dot on the edge of the axes is drawn whole.
            zorder=2.5,  # Dots go above lines and below text.
        )
        collection.set_urls([self._register_tooltip(dot.tooltip) for dot in dots])

    def _register_tooltip(self, text: str) -> str:
        """Matplotlib has no tooltips, but can make a shape a link. `to_svg` turns each link into its tooltip."""
        self._tooltips.append(text)
        return str(len(self._tooltips) - 1)

    def to_svg(self) -> Markup:
        """Return an `<svg>` element for an HTML page. It is rewritten as XML, so all text in it stays escaped."""
        output = io.StringIO()
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        self.figure.savefig(output, format="svg", transparent=True, metadata=no_metadata)
        root = ElementTree.fromstring(_NOT_ALLOWED_IN_XML.sub("", output.getvalue()))
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": self.title}

        for element in list(root.iter()):
            # An HTML parser knows no namespaces. It recognises SVG's tags, and `xlink:href`, by their plain names.
            element.tag = element.tag.removeprefix(_SVG)
            link = element.attrib.pop(_XLINK_HREF, None)
            if element.tag == "a" and link is not None:
                element.tag = "g"
                element.attrib.clear()
                ElementTree.SubElement(element, "title").text = self._tooltips[int(link)]
            elif link is not None:
                element.set("xlink:href", link)
            if element.tag == "g" and "id" in element.attrib:
                # Every figure gives its groups the same ids, and ids must be unique in a page.
                element.set("class", element.attrib.pop("id"))
            if "style" in element.attrib:
                element.set("style", element.attrib["style"].replace(FOREGROUND, "currentColor"))
        return Markup(ElementTree.tostring(root, encoding="unicode"))
