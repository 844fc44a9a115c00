"""Turns one worker's capture into a report, whose findings are ordered by the time that fixing each could save."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from headrace.feedback import units
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import (
    CAUSES,
    DISPATCH,
    EXPERT_READS,
    GIL,
    SCHEDULING,
    UNACCOUNTED,
    TimeAttribution,
    attribute_time,
    phase_of,
)
from headrace.feedback.trace.capture import ENGINE, NO_PASS, NO_SITE, Capture, Interval
from headrace.feedback.trace.gil_stalls import gil_holders
from headrace.feedback.trace.op_findings import op_findings, op_tables
from headrace.feedback.trace.ranks import rank_findings, rank_table

# The next two thresholds are fractions of the time in which the engine had work.
MIN_FINDING_SHARE = 0.01  # A finding that could save less than this is left out.
STALL_ALARM_SHARE = 0.15  # Waiting for the GIL or for the disk for longer than this is an alarm.
LONG_HOLD_SECONDS = 0.01  # This is twice the time after which CPython takes the GIL from a thread that runs Python.

WeightedFinding = tuple[float, Finding]  # A finding, after the seconds that fixing it could save.


def analyze(capture: Capture, target: Target) -> Report:
    attribution = attribute_time(capture)
    report = describe_time(capture, attribution, target)
    if attribution.steps:
        add_findings(report, weighted_findings(attribution, capture, target))
    return report


def describe_time(capture: Capture, attribution: TimeAttribution, target: Target) -> Report:
    """Returns a report with its tables, and so far without findings."""
    machine = capture.machine
    report = Report(command="trace", target=str(target))
    report.setup = dict(
        backend=capture.backend,
        seconds=attribution.seconds,
        steps=len(attribution.steps),
        accounted_share=1 - attribution.causes[UNACCOUNTED] / 1e9 / attribution.seconds,
        core_share=capture.core_share,
        memory_bytes_per_second=machine.memory_bytes_per_second,
        cache_bytes_per_second=machine.cache_bytes_per_second,
    )
    for number_format, peak in machine.operations_per_second.items():
        report.setup[f"{number_format}_operations_per_second"] = peak
    if not attribution.steps:
        report.skipped["the analysis"] = "the server ran no step meanwhile; trace it while it is under load"
        return report

    report.tables = {
        "attribution": list(attribution_rows(attribution)),
        **op_tables(attribution, machine),
        "steps": [_step_row(step, causes, capture.start) for step, causes in attribution.steps],
        "typical_passes": list(_typical_pass_rows(capture)),
    }
    if capture.followers:
        report.tables["ranks"] = rank_table(capture)
    return report


def weighted_findings(attribution: TimeAttribution, capture: Capture, target: Target) -> list[WeightedFinding]:
    """Returns the findings that are worth reporting. The capture must have a step."""
    weighted = list(_python_findings(attribution, capture, target))
    weighted += _gil_findings(attribution, capture, target)
    weighted.append(_disk_finding(attribution, target))
    weighted.append(_expert_reads_finding(attribution, capture, target))
    if capture.followers:
        weighted += rank_findings(attribution, capture, target)
    min_seconds = MIN_FINDING_SHARE * attribution.busy_seconds
    weighted = [(seconds, finding) for seconds, finding in weighted if seconds >= min_seconds]
    # An op is listed if the roofline leaves room for a gain, and is ranked by the gain that can be expected.
    for totals, finding in op_findings(attribution, capture, target):
        if totals.winnable_seconds >= min_seconds:
            weighted.append((totals.gain_seconds, finding))
    return weighted


def add_findings(report: Report, weighted: list[WeightedFinding]) -> None:
    report.findings += [finding for _, finding in sorted(weighted, key=lambda pair: -pair[0])]
    report.sort_findings()


def _title(what: str, seconds: float, attribution: TimeAttribution) -> str:
    return f"{what}: up to {units.seconds(seconds)} to win, {seconds / attribution.busy_seconds:.0%} of the busy time"


def _python_findings(attribution: TimeAttribution, capture: Capture, target: Target) -> Iterator[WeightedFinding]:
    """Describes the time that the engine's thread spends in Python, with the three largest parts of each kind."""
    for cause, interval_names, source in (
        (DISPATCH, ("run", "draft", "call"), "headrace/worker/runner.py"),
        (SCHEDULING, ("step", "schedule", "add", "abort", "tidy", "hand-off"), "headrace/engine/engine.py"),
    ):
        seconds = attribution.causes[cause] / 1e9
        self_times = Counter({key: time for key, time in attribution.self_times.items() if key[0] in interval_names})
        parts = []
        for (name, site), time in self_times.most_common(3):
            label = name if site == NO_SITE else f"calling {capture.sites[site].place.op}"
            parts.append(f"{label} {units.seconds(time / 1e9)}")
        step_time = units.seconds(seconds / len(attribution.steps))
        finding = Finding(
            severity="note",
            kind=cause,
            title=_title(f"Python for {cause}", seconds, attribution),
            place=Place(thread=ENGINE, source=source),
            evidence=f"No kernel runs in it. It is {step_time} a step: {', '.join(parts)}.",
            limits="It includes tracing's own cost, and any time for which another thread took the GIL.",
            next=target.command("trace"),
        )
        yield seconds, finding


def _gil_findings(attribution: TimeAttribution, capture: Capture, target: Target) -> Iterator[WeightedFinding]:
    """Describes each thread that kept other threads waiting for the GIL."""
    engine_wait = units.seconds(attribution.causes[GIL] / 1e9)
    for holder in gil_holders(capture):
        # The engine's thread must run some Python in every step, so only its long holds are a fault.
        is_avoidable = holder.place.thread != ENGINE or holder.seconds > LONG_HOLD_SECONDS * holder.num_stalls
        is_alarm = is_avoidable and holder.seconds > STALL_ALARM_SHARE * attribution.seconds
        who = f"{holder.place.op} on the engine's thread" if holder.place.op else f"The {holder.place.thread} thread"
        starved = f" Threads that ran less meanwhile: {', '.join(holder.starved)}." if holder.starved else ""
        finding = Finding(
            severity="alarm" if is_alarm else "note",
            kind="gil",
            title=f"{who} holds the GIL: other threads could not run for {units.seconds(holder.seconds)}",
            place=holder.place,
            evidence=f"A thread that was ready waited {holder.num_stalls:,} times, for up to "
            f"{units.seconds(holder.longest_seconds)}.{starved} The engine itself waited for {engine_wait} in all.",
            limits="The holder is inferred from where each thread stood and the CPU that it used. "
            "A holder that the system had descheduled looks the same.",
            next=target.command("trace"),
        )
        yield holder.seconds, finding


def _disk_finding(attribution: TimeAttribution, target: Target) -> WeightedFinding:
    """Describes the time for which the engine's thread worked for the disk cache while requests were decoding."""
    seconds = sum(time for (name, _), time in attribution.self_times.items() if name.endswith("beside streams")) / 1e9
    finding = Finding(
        severity="alarm" if seconds > STALL_ALARM_SHARE * attribution.busy_seconds else "note",
        kind="disk",
        title=_title("Decoding requests wait for the disk cache", seconds, attribution),
        place=Place(thread=ENGINE, source="headrace/cache/files.py"),
        evidence="The engine's thread read or wrote stored prefixes while requests were decoding, and no op ran.",
        limits="It does not count the prefills that those stored prefixes saved.",
        next=target.command("trace"),
    )
    return seconds, finding


def _expert_reads_finding(attribution: TimeAttribution, capture: Capture, target: Target) -> WeightedFinding:
    """Describes the time for which steps had nothing to compute until an expert arrived from disk."""
    seconds = attribution.causes[EXPERT_READS] / 1e9
    waits = Counter[str]()
    for run in capture.ops:
        if run.disk_wait:
            waits[phase_of(None if run.pass_index == NO_PASS else capture.passes[run.pass_index])] += run.disk_wait
    by_phase = ", ".join(f"{units.seconds(time / 1e9)} in {phase}" for phase, time in waits.most_common())
    finding = Finding(
        severity="note",
        kind="experts",
        title=_title("Steps wait for experts from disk", seconds, attribution),
        place=Place(op="experts", source="headrace/offload/cache.py"),
        evidence=f"No kernel ran for {by_phase}. More --memory or a faster disk would shorten that.",
        limits="It includes the expert cache's own Python. Reads that overlapped with other ops are not counted.",
        next=target.command("trace"),
    )
    return seconds, finding


def attribution_rows(attribution: TimeAttribution) -> Iterator[Row]:
    for cause in CAUSES:
        seconds = attribution.causes[cause] / 1e9
        if seconds or cause == UNACCOUNTED:
            yield dict(cause=cause, seconds=seconds, share=seconds / attribution.seconds)


def _step_row(step: Interval, causes: Counter[str], capture_start: int) -> Row:
    row: Row = dict(start_seconds=(step.start - capture_start) / 1e9, seconds=(step.end - step.start) / 1e9)
    return row | {f"{cause}_seconds": time / 1e9 for cause, time in causes.items() if time}


def _typical_pass_rows(capture: Capture) -> Iterator[Row]:
    """Yields a row for each op call of the pass of median length in each phase."""
    passes_by_phase: dict[str, list[int]] = defaultdict(list)
    for index, model_pass in enumerate(capture.passes):
        passes_by_phase[phase_of(model_pass)].append(index)
    phase_of_median: dict[int, str] = {}
    for phase, indices in passes_by_phase.items():
        indices.sort(key=lambda index: capture.passes[index].end - capture.passes[index].start)
        phase_of_median[indices[len(indices) // 2]] = phase

    for run in capture.ops:
        if run.pass_index in phase_of_median:
            place = capture.sites[run.site].place
            yield dict(
                phase=phase_of_median[run.pass_index],
                op=place.op,
                layer=place.layer,
                start_seconds=(run.start - capture.passes[run.pass_index].start) / 1e9,
                seconds=(run.end - run.start) / 1e9,
                busy_share=sum(run.busy) / len(run.busy) / max(1, run.end - run.start),
            )
