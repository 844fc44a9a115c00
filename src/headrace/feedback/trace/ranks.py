"""Which rank the others wait for, and what their exchanges cost."""

from collections import Counter
from collections.abc import Iterator

from headrace.feedback import units
from headrace.feedback.places import in_any_layer
from headrace.feedback.report import Finding, Place, Row
from headrace.feedback.target import Target
from headrace.feedback.trace.attribution import COLLECTIVES, Accounts
from headrace.feedback.trace.capture import Capture, RankCapture

STRAGGLER_ALARM = 0.2  # of the time in which the engine had work


def table(capture: Capture) -> list[Row]:
    rows: list[Row] = []
    for rank, own in enumerate([capture, *capture.followers]):
        exchanges = [run for run in own.ops if own.sites[run.site].is_collective]
        waited = sum(run.work for run in exchanges)
        times = {
            "op_seconds": _op_times(own).total(),
            "collective_seconds": sum(run.end - run.start for run in exchanges) - waited,
            "waiting_seconds": waited,
            "loan_seconds": own.time_in("lend a layer"),
            "late_loan_seconds": own.time_in("loan is late"),
        }
        rows.append(dict(rank=rank, collectives=len(exchanges)) | {name: time / 1e9 for name, time in times.items()})
    return rows


def findings(accounts: Accounts, capture: Capture, target: Target) -> Iterator[tuple[float, Finding]]:
    """Each with the seconds that could be won."""
    times = [_op_times(own) for own in (capture, *capture.followers)]
    fastest, *_, slowest = sorted(range(len(times)), key=lambda rank: times[rank].total())
    gap, excess = (times[slowest].total() - times[fastest].total()) / 1e9, times[slowest] - times[fastest]
    for (op, layer, source), time in excess.most_common(1):
        yield (
            gap,
            Finding(
                severity="alarm" if gap > STRAGGLER_ALARM * accounts.busy_seconds else "note",
                kind="straggler",
                title=f"Rank {slowest} is the straggler: its ops take {units.seconds(gap)} longer than "
                f"rank {fastest}'s, {gap / accounts.busy_seconds:.0%} of the busy time",
                place=Place(op=op, layer=layer or None, rank=slowest, source=source),
                evidence=f"Its ops took {units.seconds(times[slowest].total() / 1e9)} in all. The largest difference "
                f"is in {op}{f' of {layer}' * bool(layer)}: {units.seconds(time / 1e9)}.",
                limits="It does not tell a larger share of the work from a slower core, or from one that is shared.",
                next=target.command("trace"),
            ),
        )
    won, own = accounts.causes[COLLECTIVES] / 1e9, table(capture)[0]
    yield (
        won,
        Finding(
            severity="note",
            kind="collectives",
            title=f"Collectives take {units.seconds(won)}, {won / accounts.busy_seconds:.0%} of the busy time",
            evidence=f"The first rank took part in {own['collectives']:,} collectives.",
            limits="On the native back end this leaves out the waits for other ranks; on others it includes them.",
            next=target.command("trace"),
        ),
    )


def _op_times(own: RankCapture) -> Counter[tuple[str | None, str, str | None]]:
    kinds = [(site.place.op, in_any_layer(site.place.layer or ""), site.place.source) for site in own.sites]
    times: Counter[tuple[str | None, str, str | None]] = Counter()
    for run in own.ops:
        if not own.sites[run.site].is_collective:
            times[kinds[run.site]] += run.end - run.start
    return times
