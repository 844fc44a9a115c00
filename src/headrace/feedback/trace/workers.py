"""Combines the captures of a service's prefill and decode workers into one report."""

from collections.abc import Mapping

from headrace.feedback.report import Report, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import attribute_time
from headrace.feedback.trace.capture import Capture
from headrace.feedback.trace.findings import analyze
from headrace.feedback.trace.pipeline import analyze_pipeline


def analyze_workers(captures: Mapping[str, Capture], target: Target) -> Report:
    """Reports on the captures of all workers, by name. A server of one process has one capture, with the empty name.

    The findings are every worker's: alarms first, and otherwise the busiest worker's first. Apart from the `workers`
    table, the tables are those of the busiest worker.
    """
    if "" in captures:
        return _analyze_worker(captures[""], target)
    busy_shares = {name: _busy_share(capture) for name, capture in captures.items()}
    names = sorted(captures, key=lambda name: -busy_shares[name])
    reports = [_analyze_worker(captures[name], target) for name in names]
    findings = []
    for name, worker_report in zip(names, reports, strict=True):
        for finding in worker_report.findings:
            finding.place = finding.place.model_copy(update={"worker": name})
            findings.append(finding)

    report = reports[0]
    report.findings = findings
    report.sort_findings()
    report.setup["worker"] = names[0]
    rows = [_worker_row(name, captures[name], busy_shares[name]) for name in names]
    report.tables = {"workers": rows} | report.tables
    return report


def _analyze_worker(capture: Capture, target: Target) -> Report:
    if capture.stages or capture.lost_stages:
        return analyze_pipeline(capture, target)
    return analyze(capture, target)


def _busy_share(capture: Capture) -> float:
    """Returns the fraction of the capture's time that the worker spent in steps."""
    attribution = attribute_time(capture)
    return sum(step.end - step.start for step, _ in attribution.steps) / 1e9 / attribution.seconds


def _worker_row(name: str, capture: Capture, busy_share: float) -> Row:
    return dict(
        worker=name,
        busy_share=busy_share,
        passes=max(len(each.passes) for each in (capture, *capture.stages)),
        between_steps_seconds=capture.time_in("hand-off") / 1e9,
        sending_seconds=capture.time_in("send") / 1e9,
    )
