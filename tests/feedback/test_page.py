"""The plots of the HTML page, from made-up tables. test_commands.py renders real reports."""

import re
from xml.etree import ElementTree

import matplotlib
import pytest

from benchmarks.plots import save_bars
from headrace.feedback.page import render
from headrace.feedback.page.svg import FOREGROUND
from headrace.feedback.report import Report

pytestmark = pytest.mark.filterwarnings("error")  # Matplotlib's warnings would reach the user's terminal.


def svg_elements(tables):
    page = render([Report(command="check", target="model", tables=tables)])
    sources = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    return [ElementTree.fromstring(source.replace("xlink:href", "href")) for source in sources]


def texts(svg, tag):
    return [element.text for element in svg.iter(tag)]


def comparison(metric):
    return dict(metric=metric, b_over_a=1.25, low=1.2, high=1.3, control=1.01, verdict="B is better")


@pytest.mark.parametrize("name", ["</text></svg><script>", "$x^{$", r"\input{a} & b", "_private", "层", FOREGROUND])
def test_a_name_stays_text_in_labels_and_tooltips(name):
    with matplotlib.rc_context({"text.usetex": True}):  # A user's matplotlibrc may have this.
        (svg,) = svg_elements({"layer_errors": [dict(layer=name, kl=1.0, share=1.0)]})
    assert name in texts(svg, "text")
    assert texts(svg, "title") == [f"{name}: 100.0% of the error"]


def test_control_characters_and_long_names_do_not_break_a_plot():
    (svg,) = svg_elements({"comparisons": [comparison("a\x00b\x1bc"), comparison("long" * 1000)]})
    assert "abc" in texts(svg, "text")
    assert any(text.startswith("longlong") and text.endswith("…") for text in texts(svg, "text"))


@pytest.mark.parametrize("num_rows", [1, 30])
def test_every_shape_has_its_tooltip_and_nothing_refers_outside_the_page(num_rows):
    (svg,) = svg_elements({"comparisons": [comparison(f"metric {index}") for index in range(num_rows)]})
    assert texts(svg, "title") == ["1.25"] * num_rows + ["1.01"] * num_rows
    assert all(element.get("href", "#").startswith("#") for element in svg.iter())


def test_text_and_lines_take_the_pages_light_or_dark_color():
    rows = [dict(op="exact", error=0.0, tolerance=1.0), dict(op="infinite", error=None, tolerance=1.0)]
    (svg,) = svg_elements({"op_errors": rows})
    assert texts(svg, "title") == ["0", "1,000,000"]
    assert all("fill: currentColor" in element.get("style") for element in svg.iter("text"))
    styles = " ".join(element.get("style", "") for element in svg.iter())
    assert not re.search(f"{FOREGROUND}|#000000|#ffffff", styles)


def test_the_docs_bar_chart_is_a_standalone_file(tmp_path):
    save_bars(tmp_path / "speed.svg", "Speed-up", [("prefill", 5.5, "mini"), ("decode", 0.9, "mini")])
    svg = ElementTree.parse(tmp_path / "speed.svg").getroot()
    assert {"Speed-up", "prefill", "5.50x", "decode", "0.90x"} <= set(texts(svg, "{http://www.w3.org/2000/svg}text"))
