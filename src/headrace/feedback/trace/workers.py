"""One report from the captures of a split service's workers."""

from collections.abc import Mapping

from headrace.feedback.report import Report, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import attribute_time
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.findings import analyze


def analyze_workers(captures: Mapping[str, Capture], target: Target) -> Report:
    """Alarms go first, and then the busiest worker's findings. The tables that follow time are that worker's."""
    if "" in captures:
        return analyze(captures[""], target)
    rows = sorted(
        (_row(name, capture) for name, capture in captures.items()), key=lambda row: -float(row["busy_share"] or 0)
    )
    reports = {str(row["worker"]): analyze(captures[str(row["worker"])], target) for row in rows}
    for name, own in reports.items():
        for finding in own.findings:
            finding.place = finding.place.model_copy(update={"worker": name})
    report = next(iter(reports.values()))
    report.findings = [finding for own in reports.values() for finding in own.findings]
    report.setup["worker"], report.tables = rows[0]["worker"], {"workers": rows} | report.tables
    report.sort_findings()
    return report


def _row(name: str, capture: Capture) -> Row:
    accounts = attribute_time(capture)
    in_steps = sum(step.end - step.start for step, _ in accounts.steps) / 1e9
    row: Row = dict(worker=name, busy_share=in_steps / accounts.seconds, passes=len(capture.passes))
    row["between_steps_seconds"] = capture.time_in("hand-off") / 1e9
    return row | dict(sending_seconds=capture.time_in("send") / 1e9)
