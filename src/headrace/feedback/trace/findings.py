"""From a capture to what could be won, the most first."""

from collections import Counter
from collections.abc import Iterator

from headrace.feedback import units
from headrace.feedback.places import in_any_layer
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.feedback.target import Target
from headrace.feedback.trace import attribution as causes
from headrace.feedback.trace import ranks
from headrace.feedback.trace.attribution import Accounts, OpAccount, attribute_time, phase_of
from headrace.feedback.trace.capture import ENGINE, Capture, Interval
from headrace.feedback.trace.stalls import holders

# Shares of the time in which the engine had work.
WORTH_A_NOTE = 0.01
HELD_UP_ALARM = 0.15
OP_ALARM = 0.1
FAR_FROM_THE_ROOF = 0.02  # of the roofline's speed
LONG_CALL_SECONDS = 50e-6  # a shorter call is mostly the cost of starting its threads, which no roofline counts
LONG_HOLD_SECONDS = 0.01  # twice the time after which CPython takes the GIL from a thread that runs Python

Ranked = tuple[float, Finding]


def analyze(capture: Capture, target: Target) -> Report:
    accounts, machine = attribute_time(capture), capture.machine
    report = Report(command="trace", target=str(target))
    report.setup = dict(backend=capture.backend, seconds=accounts.seconds, steps=len(accounts.steps))
    report.setup |= dict(
        accounted_share=1 - accounts.causes[causes.UNACCOUNTED] / 1e9 / accounts.seconds,
        memory_bytes_per_second=machine.memory_bytes_per_second,
        cache_bytes_per_second=machine.cache_bytes_per_second,
    )
    report.setup |= {f"{name}_operations_per_second": peak for name, peak in machine.operations_per_second.items()}
    if not accounts.steps:
        report.skipped["the analysis"] = "the server ran no step meanwhile; trace it while it is under load"
        return report
    ranked = [*_ops(accounts, target), *_python(accounts, capture, target), *_held_up(accounts, capture, target)]
    ranked += ranks.findings(accounts, capture, target) if capture.followers else []
    report.findings = [
        finding
        for won, finding in sorted(ranked, key=lambda pair: -pair[0])
        if won >= WORTH_A_NOTE * accounts.busy_seconds
    ]
    report.sort_findings()
    report.tables = {
        "attribution": [
            dict(cause=cause, seconds=time / 1e9, share=time / 1e9 / accounts.seconds)
            for cause in causes.CAUSES
            if (time := accounts.causes[cause]) or cause == causes.UNACCOUNTED
        ],
        "ops": [_op_row(account) for account in accounts.ops],
        "steps": [_step_row(step, own, capture.start) for step, own in accounts.steps],
        "typical_passes": list(_typical_passes(capture)),
    }
    if capture.followers:
        report.tables["ranks"] = ranks.table(capture)
    return report


def _headline(what: str, won: float, accounts: Accounts) -> str:
    return f"{what}: up to {units.seconds(won)} to win, {won / accounts.busy_seconds:.0%} of the busy time"


def _ops(accounts: Accounts, target: Target) -> Iterator[Ranked]:
    for a in accounts.ops:
        place, share = a.site.place, a.least_seconds / a.seconds
        label = in_any_layer(place.layer or "")
        rate = f"{a.operations / a.seconds / 1e9:.1f} Gop/s and {a.traffic_bytes / a.seconds / 1e9:.1f} GB/s"
        evidence = (
            f"{a.calls:,} calls took {units.seconds(a.seconds)}, at {rate}. Limited by {a.limit}, they need "
            f"{units.seconds(a.least_seconds)}, so they run at {share:.0%} of the roofline. "
            f"Threads were idle for {a.idle_seconds / a.seconds:.0%} of them."
        )
        evidence += f" Each call launches {a.site.kernels} kernels." if a.site.kernels > 1 else ""
        is_far = share < FAR_FROM_THE_ROOF and a.seconds > LONG_CALL_SECONDS * a.calls
        pattern, model = (
            ":".join(filter(None, (place.op, label))),
            Target("MODEL") if target.is_url else target.single_process,
        )
        can_run_alone = a.phase in ("prefill", "decode") and place.op not in ("take_rows", "log_probabilities")
        yield (
            a.winnable_seconds,
            Finding(
                severity="alarm" if is_far and a.winnable_seconds > OP_ALARM * accounts.busy_seconds else "note",
                kind="op",
                title=_headline(f"{place.op}{f' of {label}' * bool(label)} in {a.phase}", a.winnable_seconds, accounts),
                place=place.model_copy(
                    update={"layer": label or None, "shape": f"{a.rows / a.calls:.0f} rows of {place.shape or 'any'}"}
                ),
                evidence=evidence,
                limits="The roofline supposes that arithmetic and traffic overlap wholly, and that starting threads is "
                "free. It does not say why the op falls short.",
                next=model.command("bench", "--op", pattern) if can_run_alone else target.command("trace"),
            ),
        )


def _python(accounts: Accounts, capture: Capture, target: Target) -> Iterator[Ranked]:
    for cause, names, source in (
        (causes.DISPATCH, ("run", "draft", "call"), "headrace/worker/runner.py"),
        (causes.SCHEDULING, ("step", "schedule", "add", "abort", "tidy", "hand-off"), "headrace/engine/engine.py"),
    ):
        won = accounts.causes[cause] / 1e9
        parts = Counter({key: time for key, time in accounts.own.items() if key[0] in names}).most_common(3)
        named = [f"calling {capture.sites[site].place.op}" if site >= 0 else name for (name, site), _ in parts]
        listed = ", ".join(f"{name} {units.seconds(time / 1e9)}" for name, (_, time) in zip(named, parts, strict=True))
        yield (
            won,
            Finding(
                severity="note",
                kind=cause,
                title=_headline(f"Python for {cause}", won, accounts),
                place=Place(thread=ENGINE, source=source),
                evidence=f"No kernel runs in it. It is {units.seconds(won / len(accounts.steps))} a step: {listed}.",
                limits="It includes tracing's own cost, and any time for which another thread took the GIL.",
                next=target.command("trace"),
            ),
        )


def _held_up(accounts: Accounts, capture: Capture, target: Target) -> Iterator[Ranked]:
    """Work that could have gone on beside other work, and waited for it."""
    for holder in holders(capture):
        is_long = holder.seconds > LONG_HOLD_SECONDS * holder.stalls or holder.place.thread != ENGINE
        who = f"{holder.place.op} on the engine's thread" if holder.place.op else f"The {holder.place.thread} thread"
        starved = f" Threads that ran less meanwhile: {', '.join(holder.starved)}." if holder.starved else ""
        yield (
            holder.seconds,
            Finding(
                severity="alarm" if is_long and holder.seconds > HELD_UP_ALARM * accounts.seconds else "note",
                kind="gil",
                title=f"{who} holds the GIL: other threads could not run for {units.seconds(holder.seconds)}",
                place=holder.place,
                evidence=f"A thread that was ready waited {holder.stalls:,} times, for up to "
                f"{units.seconds(holder.longest_seconds)}.{starved} "
                f"The engine itself waited for {units.seconds(accounts.causes[causes.GIL] / 1e9)} in all.",
                limits="The holder is inferred from where each thread stood and the CPU that it used. "
                "A holder that the system had descheduled looks the same.",
                next=target.command("trace"),
            ),
        )
    won = sum(time for (name, _), time in accounts.own.items() if name.endswith("beside streams")) / 1e9
    yield (
        won,
        Finding(
            severity="alarm" if won > HELD_UP_ALARM * accounts.busy_seconds else "note",
            kind="disk",
            title=_headline("Streams wait for the disk tier", won, accounts),
            place=Place(thread=ENGINE, source="headrace/cache/files.py"),
            evidence="Snapshots were read or written between steps while streams ran, and no op ran meanwhile.",
            limits="It does not count the prefills that those snapshots saved.",
            next=target.command("trace"),
        ),
    )


def _step_row(step: Interval, own: Counter[str], origin: int) -> Row:
    times = {"start_seconds": step.start - origin, "seconds": step.end - step.start}
    times |= {f"{cause}_seconds": time for cause, time in own.items() if time}
    return {column: time / 1e9 for column, time in times.items()}


def _op_row(account: OpAccount) -> Row:
    place, seconds = account.site.place, account.seconds
    return dict(
        op=place.op,
        layer=in_any_layer(place.layer or ""),
        shape=place.shape,
        phase=account.phase,
        calls=account.calls,
        seconds=seconds,
        winnable_seconds=account.winnable_seconds,
        roofline_share=account.least_seconds / seconds,
        limit=account.limit,
        idle_share=account.idle_seconds / seconds,
        format=account.site.formula.format.name.lower(),
        operations_per_second=account.operations / seconds,
        bytes_per_second=account.traffic_bytes / seconds,
    )


def _typical_passes(capture: Capture) -> Iterator[Row]:
    """The ops of each phase's median pass."""
    by_length = sorted(range(len(capture.passes)), key=lambda i: capture.passes[i].end - capture.passes[i].start)
    phases: dict[str, list[int]] = {phase_of(each): [] for each in capture.passes}
    for index in by_length:
        phases[phase_of(capture.passes[index])].append(index)
    typical = {own[len(own) // 2]: phase for phase, own in phases.items()}
    for run in capture.ops:
        if run.within in typical:
            place, start = capture.sites[run.site].place, capture.passes[run.within].start
            yield dict(
                phase=typical[run.within],
                op=place.op,
                layer=place.layer,
                start_seconds=(run.start - start) / 1e9,
                seconds=(run.end - run.start) / 1e9,
                busy_share=sum(run.busy) / len(run.busy) / max(1, run.end - run.start),
            )
