"""Analyses a capture of a pipeline: each stage's ops and idle time, and whether the stages are balanced."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from headrace.feedback import units
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import EXPERT_READS, TimeAttribution, attribute_time, phase_of
from headrace.feedback.trace.capture import ENGINE, Capture, Interval, StageCapture
from headrace.feedback.trace.findings import (
    WeightedFinding,
    add_findings,
    attribution_rows,
    describe_time,
    weighted_findings,
)
from headrace.feedback.trace.op_findings import op_tables

# These three are fractions of the time in which the engine had requests.
MIN_IMBALANCE_SHARE = 0.1  # If the busiest and the idlest stage differ by less, the pipeline counts as balanced.
IMBALANCE_ALARM_SHARE = 0.3  # If they differ by more, and the pipeline is full, it is an alarm.
FULL_PIPELINE_SHARE = 0.8  # If the busiest stage works for this long, it is what limits the pipeline.
NUM_NAMED_OPS = 3

Period = tuple[int, int]


@dataclass(frozen=True)
class _Stage:
    capture: StageCapture
    attribution: TimeAttribution

    @property
    def pass_seconds(self) -> float:
        return sum(each.end - each.start for each in self.capture.passes) / 1e9

    @property
    def busy_share(self) -> float:
        return self.pass_seconds / self.attribution.busy_seconds if self.capture.passes else 0.0

    def phase_seconds(self, phase: str) -> float:
        return sum(each.end - each.start for each in self.capture.passes if phase_of(each) == phase) / 1e9

    def describe_largest_ops(self) -> str:
        seconds = defaultdict[str, float](float)
        for totals in self.attribution.ops:
            seconds[str(totals.site.place.op)] += totals.seconds
        seconds["reading experts"] = self.attribution.causes[EXPERT_READS] / 1e9
        largest = sorted(filter(seconds.__getitem__, seconds), key=lambda op: -seconds[op])[:NUM_NAMED_OPS]
        return ", ".join(f"{op} {seconds[op] / self.pass_seconds:.0%}" for op in largest)


def analyze_pipeline(driver: Capture, target: Target) -> Report:
    """The findings are those of the driver and of every stage. The tables of one process are the busiest stage's."""
    driver_attribution = attribute_time(driver)
    captures = [_with_steps_and_waits(capture, driver) for capture in driver.stages]
    stages = [_Stage(capture, attribute_time(capture)) for capture in captures]
    if stages:
        busiest = max(stages, key=lambda stage: stage.pass_seconds)
        report = describe_time(busiest.capture, busiest.attribution, target)
        report.setup["stage"] = busiest.capture.index
    else:
        report = Report(command="trace", target=str(target))
    for index in driver.lost_stages:
        report.skipped[f"stage {index}"] = "its process died during the trace"
    if not report.tables:
        return report

    weighted = weighted_findings(driver_attribution, driver, target) if driver_attribution.steps else []
    stage_ops: list[Row] = []
    for stage in stages:
        if not stage.capture.passes:
            continue
        index = stage.capture.index
        for seconds, finding in weighted_findings(stage.attribution, stage.capture, target):
            finding.place = finding.place.model_copy(update={"stage": index})
            weighted.append((seconds, finding))
        op_totals = op_tables(stage.attribution, stage.capture.machine)["op_totals"]
        stage_ops += [{"stage": index, **row} for row in op_totals]
    if not driver.lost_stages:
        weighted += _imbalance_finding(stages, target)
        weighted += _bubbles_finding(stages, target)
    add_findings(report, weighted)
    report.tables |= dict(
        pipeline=[_stage_row(stage) for stage in stages],
        driver_attribution=list(attribution_rows(driver_attribution)),
        stage_op_totals=stage_ops,
    )
    return report


def _with_steps_and_waits(stage: StageCapture, driver: Capture) -> StageCapture:
    """A stage has no engine. Each of its passes counts as a step, and the driver's spans say why it was idle."""
    offset = stage.clock_offset
    driver_idle = [(each.start + offset, each.end + offset) for each in driver.intervals if each.name == "no requests"]
    driver_idle += [(stage.start, driver.start + offset), (driver.end + offset, stage.end)]
    whole = (stage.start, stage.end)
    passes = [(each.start, each.end) for each in stage.passes]
    waits = _gaps(whole, passes + driver_idle)
    periods = {"step": passes, "wait for stages": waits, "no requests": _gaps(whole, passes + waits)}
    # A step comes before the interval of its pass, which is as long, so that the pass counts as nested in it.
    intervals = [Interval(name, ENGINE, start, end) for name in periods for start, end in periods[name]]
    return stage.model_copy(update={"intervals": intervals + stage.intervals})


def _gaps(whole: Period, periods: list[Period]) -> list[Period]:
    """Returns the parts of `whole` that none of these periods within it covers."""
    gaps = []
    covered_until, whole_end = whole
    for start, end in sorted([*periods, (whole_end, whole_end)]):
        if start > covered_until:
            gaps.append((covered_until, start))
        covered_until = max(covered_until, end)
    return gaps


def _stage_row(stage: _Stage) -> Row:
    capture = stage.capture
    return dict(
        stage=capture.index,
        host=capture.host,
        layers=f"{capture.first_layer}-{capture.last_layer}",
        passes=len(capture.passes),
        busy_share=stage.busy_share,
        idle_share=1 - stage.busy_share,
        prefill_seconds=stage.phase_seconds("prefill"),
        decode_seconds=stage.phase_seconds("decode"),
        draft_seconds=stage.phase_seconds("draft"),
        largest_ops=stage.describe_largest_ops(),
    )


def _imbalance_finding(stages: Sequence[_Stage], target: Target) -> Iterator[WeightedFinding]:
    idlest, *_, busiest = sorted(stages, key=lambda stage: stage.pass_seconds)
    gap_share = busiest.busy_share - idlest.busy_share
    if gap_share < MIN_IMBALANCE_SHARE:
        return
    is_full = busiest.busy_share > FULL_PIPELINE_SHARE and sum(stage.busy_share for stage in stages) > 1
    seconds = busiest.pass_seconds - fmean(stage.pass_seconds for stage in stages)
    capture = busiest.capture
    finding = Finding(
        severity="alarm" if is_full and gap_share > IMBALANCE_ALARM_SHARE else "note",
        kind="unbalanced",
        title=f"The pipeline is unbalanced: stage {capture.index} works for {busiest.busy_share:.0%} of the busy time, "
        f"and stage {idlest.capture.index} for {idlest.busy_share:.0%}",
        place=Place(stage=capture.index, source="headrace/pipeline/partition.py"),
        evidence=f"It has layers {capture.first_layer} to {capture.last_layer} on {capture.host}, and its passes took "
        f"{units.seconds(busiest.pass_seconds)}: {busiest.describe_largest_ops()}. With equal stages, each would take "
        f"{units.seconds(seconds)} less than that.",
        limits="Balance speeds up only long prompts and several streams at once. Stages have whole layers, and a "
        "machine's memory may allow no other division. It does not tell more work from a slower or a shared machine.",
        next=target.command("trace"),
    )
    yield seconds, finding


def _bubbles_finding(stages: Sequence[_Stage], target: Target) -> Iterator[WeightedFinding]:
    busiest = max(stages, key=lambda stage: stage.pass_seconds)
    if busiest.busy_share > FULL_PIPELINE_SHARE:
        return
    seconds = busiest.attribution.busy_seconds - busiest.pass_seconds
    finding = Finding(
        severity="note",
        kind="bubbles",
        title=f"The pipeline is not full: its busiest stage waits for {1 - busiest.busy_share:.0%} of the busy time",
        evidence=f"On average, {sum(stage.busy_share for stage in stages):.1f} of its {len(stages)} stages worked at "
        "once. One stream's token is in one stage at a time, so it takes several streams or a long prompt to fill it.",
        limits="The wait also includes the driver's Python and the network, which it does not tell apart.",
        next=target.command("trace", "--concurrency", 8 * len(stages), "--requests", 16 * len(stages)),
    )
    yield seconds, finding
