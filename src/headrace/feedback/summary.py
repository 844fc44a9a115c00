"""Prints a report in the terminal: its summary, its first few findings, and the tables that fit on a screen."""

from itertools import groupby

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from headrace.feedback import units
from headrace.feedback.report import Finding, Report, Row

MAX_FINDINGS = 4
MAX_ROWS = 16
# The tables that are printed, each with the columns to print, or None for all of them. The other tables appear only in
# the JSON and on the HTML page.
TERMINAL_COLUMNS: dict[str, tuple[str, ...] | None] = {
    "memories": None,
    "choices": (
        "machines",
        "weights",
        "placement",
        "context_tokens",
        "prefill_per_second",
        "one_stream_per_second",
        "streams",
        "all_streams_per_second",
        "request_seconds",
    ),
    "plan": None,
    "pools": ("role", "workers", "ranks", "devices", "weight_bytes", "state_bytes", "peak_bytes", "busy_share"),
    "candidates": None,
    "loads": None,
    "stages": None,
    "quality": None,
    "workers": None,
    "pipeline": (
        "stage",
        "host",
        "layers",
        "busy_share",
        "idle_share",
        "prefill_seconds",
        "decode_seconds",
        "largest_ops",
    ),
    "attribution": None,
    "ranks": None,
    "peaks": None,
    "op_totals": (
        "op",
        "format",
        "phase",
        "share",
        "operations_per_second",
        "bytes_per_second",
        "limit",
        "roofline_share",
        "gain_seconds",
    ),
    "load": ("variant", "ttft_seconds", "ttft_p99_seconds", "tpot_seconds", "tokens_per_second", "goodput_per_second"),
    "comparisons": None,
    "budgets": None,
    "attempts": ("attempt", "hypothesis", "accepted", "stage", "gain"),
    "op_times": ("op", "layer", "types", "step", "a_seconds", "roofline_share", "b_seconds", "verdict"),
}


def show(report: Report, console: Console) -> None:
    color = "red" if report.alarms else "green"
    console.print(Text(f"{report.command} {report.target}: {report.outcome}", f"bold {color}"), soft_wrap=True)
    for line in report.summary:
        console.print(Text(line))
    for number, finding in enumerate(report.findings[:MAX_FINDINGS], 1):
        _show_finding(number, finding, console)
    if len(report.findings) > MAX_FINDINGS:
        console.print(Text(f"\nand {len(report.findings) - MAX_FINDINGS} more in --json and --html", "dim"))
    for name, columns in TERMINAL_COLUMNS.items():
        rows = report.tables.get(name)
        if rows:
            shown = [column for column in columns or rows[0] if column in rows[0]]
            console.print(
                "", _table(units.TITLES[name], rows if name in units.WHOLE_TABLES else rows[:MAX_ROWS], shown)
            )
    if len(report.tables.get("commands", ())) > 1:  # A single command has been printed as the next one.
        _show_commands(report.tables["commands"], console)
    for label, texts in (("Skipped", report.skipped), ("Wrote", report.files)):
        for name, text in texts.items():
            console.print(Text(f"{label} {name}: {text}"), soft_wrap=True)


def _show_finding(number: int, finding: Finding, console: Console) -> None:
    console.print(Text(f"\n{number}. {finding.title}", "bold red" if finding.severity == "alarm" else "bold"))
    lines = Table.grid(padding=(0, 1))
    lines.add_column(style="dim", no_wrap=True)
    lines.add_column(overflow="fold")
    for label, text in (("Where", str(finding.place)), ("Evidence", finding.evidence), ("Limits", finding.limits)):
        if text:
            lines.add_row(f"   {label}", Text(text))
    console.print(lines)
    # The command is printed without line breaks, so that it can be copied.
    console.print(Text.assemble(("   Next     ", "dim"), finding.next), soft_wrap=True)


def _show_commands(rows: list[Row], console: Console) -> None:
    """They are printed as a script, without borders or line breaks, so that they can be copied."""
    console.print(Text(f"\n{units.TITLES['commands']}", "bold"))
    for machine, lines in groupby(rows, key=lambda row: row["machine"]):
        console.print(Text(f"# On {machine}", "dim"))
        for row in lines:
            console.print(Text(str(row["command"])), soft_wrap=True)
        console.print()


def _table(title: str, rows: list[Row], columns: list[str]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        justify: JustifyMethod = "left" if isinstance(rows[0][column], str) else "right"
        table.add_column(units.heading(column), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(units.cell(column, row[column])) for column in columns))
    return table
