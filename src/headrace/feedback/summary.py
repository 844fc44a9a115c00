"""A report in the terminal: the first few findings, and the tables that fit on a screen."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace.feedback import units
from headrace.feedback.report import Finding, Report, Row

MOST_FINDINGS = 4
MOST_ROWS = 16
# The columns worth a terminal's width; None is all of them. The JSON and the page have the other tables.
BRIEF: dict[str, tuple[str, ...] | None] = {
    "plan": None,
    "pools": ("role", "workers", "ranks", "devices", "weight_bytes", "state_bytes", "peak_bytes", "busy_share"),
    "candidates": None,
    "loads": None,
    "stages": None,
    "quality": None,
    "workers": None,
    "attribution": None,
    "ranks": None,
    "ops": ("op", "layer", "phase", "seconds", "roofline_share", "limit", "winnable_seconds"),
    "load": ("variant", "ttft_seconds", "ttft_p99_seconds", "tpot_seconds", "tokens_per_second", "goodput_per_second"),
    "comparisons": None,
    "budgets": None,
    "attempts": ("attempt", "hypothesis", "accepted", "stage", "gain"),
    "op_times": ("op", "layer", "step", "a_seconds", "roofline_share", "b_seconds", "verdict"),
}


def show(report: Report, console: Console) -> None:
    alarms = len(report.alarms)
    outcome = f"{alarms} alarm{'s' * (alarms > 1)}" if alarms else "no alarm"
    console.print(Text(f"{report.command} {report.target}: {outcome}", "bold red" if alarms else "bold green"))
    for number, finding in enumerate(report.findings[:MOST_FINDINGS], 1):
        _show_finding(number, finding, console)
    if len(report.findings) > MOST_FINDINGS:
        console.print(Text(f"\nand {len(report.findings) - MOST_FINDINGS} more in --json and --html", "dim"))
    for name, columns in BRIEF.items():
        if rows := report.tables.get(name):
            console.print("", _table(units.TITLES[name], rows, [c for c in columns or rows[0] if c in rows[0]]))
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
    console.print(Text.assemble(("   Next     ", "dim"), finding.next), soft_wrap=True)  # unbroken, to be copied


def _table(title: str, rows: list[Row], columns: list[str]) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        justify = "left" if isinstance(rows[0][column], str) else "right"
        table.add_column(units.heading(column), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in rows[:MOST_ROWS]:
        table.add_row(*(Text(units.cell(column, row[column])) for column in columns))
    return table
