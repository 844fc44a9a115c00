"""Analyses a capture of several ranks: which rank the others wait for, and what their collectives cost."""

from collections import Counter
from collections.abc import Iterator

from headrace.feedback import units
from headrace.feedback.places import in_any_layer
from headrace.feedback.report import Finding, Place, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import COLLECTIVES, TimeAttribution
from headrace.feedback.trace.capture import Capture, RankCapture

# It is an alarm if one rank's ops take longer than another's by this fraction of the time in which the engine had work.
STRAGGLER_ALARM_SHARE = 0.2

OpPlace = tuple[str | None, str, str | None]  # An op, its place in any decoder layer, and the line that calls it.


def rank_table(capture: Capture) -> list[Row]:
    """Returns the rows of the report's `ranks` table."""
    rows: list[Row] = []
    for rank, rank_capture in enumerate([capture, *capture.followers]):
        collectives = [run for run in rank_capture.ops if rank_capture.sites[run.site].is_collective]
        waited = sum(run.work for run in collectives)
        rows.append(
            dict(
                rank=rank,
                collectives=len(collectives),
                op_seconds=_op_times(rank_capture).total() / 1e9,
                collective_seconds=(sum(run.end - run.start for run in collectives) - waited) / 1e9,
                waiting_seconds=waited / 1e9,
                loan_seconds=rank_capture.time_in("lend a layer") / 1e9,
                late_loan_seconds=rank_capture.time_in("loan is late") / 1e9,
            )
        )
    return rows


def rank_findings(attribution: TimeAttribution, capture: Capture, target: Target) -> Iterator[tuple[float, Finding]]:
    """Yields findings about the slowest rank and about collectives, each after the seconds that it could save."""
    busy_seconds = attribution.busy_seconds
    op_times = [_op_times(rank_capture) for rank_capture in (capture, *capture.followers)]
    fastest, *_, slowest = sorted(range(len(op_times)), key=lambda rank: op_times[rank].total())
    slowest_seconds = op_times[slowest].total() / 1e9
    gap_seconds = (op_times[slowest].total() - op_times[fastest].total()) / 1e9
    extra_times = op_times[slowest] - op_times[fastest]
    if extra_times:
        (op, layer, source), extra_time = extra_times.most_common(1)[0]
        name = f"{op} of {layer}" if layer else op
        straggler = Finding(
            severity="alarm" if gap_seconds > STRAGGLER_ALARM_SHARE * busy_seconds else "note",
            kind="straggler",
            title=f"Rank {slowest} is the straggler: its ops take {units.seconds(gap_seconds)} longer than "
            f"rank {fastest}'s, {gap_seconds / busy_seconds:.0%} of the busy time",
            place=Place(op=op, layer=layer or None, rank=slowest, source=source),
            evidence=f"Its ops took {units.seconds(slowest_seconds)} in all. The largest difference is in {name}: "
            f"{units.seconds(extra_time / 1e9)}.",
            limits="It does not tell a larger share of the work from a slower core, or from one that is shared.",
            next=target.command("trace"),
        )
        yield gap_seconds, straggler

    seconds = attribution.causes[COLLECTIVES] / 1e9
    num_collectives = sum(1 for run in capture.ops if capture.sites[run.site].is_collective)
    collectives = Finding(
        severity="note",
        kind="collectives",
        title=f"Collectives take {units.seconds(seconds)}, {seconds / busy_seconds:.0%} of the busy time",
        evidence=f"The driver rank took part in {num_collectives:,} collectives.",
        limits="On the native back end this leaves out the waits for other ranks; on others it includes them.",
        next=target.command("trace"),
    )
    yield seconds, collectives


def _op_times(capture: RankCapture) -> Counter[OpPlace]:
    """Returns the nanoseconds that one rank spent in each op, apart from collectives."""
    places = [(site.place.op, in_any_layer(site.place.layer or ""), site.place.source) for site in capture.sites]
    times: Counter[OpPlace] = Counter()
    for run in capture.ops:
        if not capture.sites[run.site].is_collective:
            times[places[run.site]] += run.end - run.start
    return times
