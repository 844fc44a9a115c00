"""End to end: one server under load, or two against each other with a second copy of the first as a control."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable
from functools import partial

from headrace.feedback import units
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B, Comparison, interleave
from headrace.feedback.bench.load import send_workload, summarize_timings
from headrace.feedback.bench.scenario import COLUMNS, Metric, MetricBudget, Scenario
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.servers import ServerClient, connect_to
from headrace.feedback.target import Target
from headrace.feedback.units import direction

log = logging.getLogger(__name__)

ROUNDS_ALONE, ROUNDS_COMPARED = 3, 6
PAUSE_SECONDS = 0.2  # for the last server's threads to stop spinning
Rounds = dict[str, list[dict[str, float | None]]]  # by variant


def bench_serving(target: Target, scenario: Scenario, again: str) -> Report:
    """`again` is the command that asked for this."""
    workload, first = scenario.workload, target.with_settings(scenario.a)
    variants = {A: first} | ({} if scenario.b is None else {CONTROL: first, B: first.with_settings(scenario.b)})
    conversations = workload.conversations()
    count = scenario.rounds or (ROUNDS_COMPARED if B in variants else 1 if workload.trace else ROUNDS_ALONE)

    def one_round(name: str, server: ServerClient) -> dict[str, float | None]:
        time.sleep(PAUSE_SECONDS)
        figures = summarize_timings(send_workload(server, workload, conversations), workload)
        log.info("%s: %s tokens a second", name, units.cell("", figures["tokens_per_second"]))
        return figures

    with contextlib.ExitStack() as stack:
        work: dict[str, Callable[[], dict[str, float | None]]] = {}
        for name, variant in variants.items():
            server = stack.enter_context(connect_to(variant))
            send_workload(server, workload.warm_up(), workload.warm_up().conversations())
            work[name] = partial(one_round, name, server)
        rounds = interleave(work, count)

    report = Report(command="bench", target=str(first))
    report.setup = {name: str(variant) for name, variant in variants.items() if name != CONTROL}
    report.setup |= dict(
        rounds=count, requests=sum(map(len, conversations.turns)), concurrency=workload.max_concurrency
    )
    report.setup |= workload.model_dump(mode="json", exclude_none=True, exclude={"requests", "concurrency"})
    report.tables["load"] = [_row(name, {c: _median(rounds, name, c) for c in own[0]}) for name, own in rounds.items()]
    report.tables["rounds"] = [
        _row(name, {"round": number, **figures})
        for name, own in rounds.items()
        for number, figures in enumerate(own, 1)
    ]
    more = f"{again} --rounds {4 * count}"
    if scenario.budgets:
        report.tables["budgets"] = [_judge(budget, rounds, report, more) for budget in scenario.budgets]
    if B in variants:
        _compare(rounds, report, more, variants[B].command("trace"))
    report.sort_findings()
    return report


def _row(variant: str, figures: dict[str, float | None]) -> Row:
    return {"variant": variant, **figures}


def _median(rounds: Rounds, variant: str, column: str) -> float | None:
    values = [value for figures in rounds[variant] if (value := figures[column]) is not None]
    return statistics.median(values) if values else None


def _comparison(rounds: Rounds, metric: Metric) -> Comparison | None:
    """None where a round has no figure to take a ratio of."""
    values = {name: [figures[COLUMNS[metric]] or 0.0 for figures in own] for name, own in rounds.items()}
    is_rate = direction(COLUMNS[metric]) > 0
    return Comparison.of(values, higher_is_better=is_rate) if all(map(all, values.values())) else None


def _compare(rounds: Rounds, report: Report, more_rounds: str, trace: str) -> None:
    metrics: tuple[Metric, ...] = ("throughput", "ttft", "tpot")
    compared = {metric: comparison for metric in metrics if (comparison := _comparison(rounds, metric))}
    report.tables["comparisons"] = [c.row(metric) for metric, c in compared.items()]
    for metric, c in sorted(compared.items(), key=lambda item: item[1].verdict == "no difference"):
        is_same = c.verdict == "no difference"
        report.findings.append(
            Finding(
                severity="note",
                kind=c.kind,
                title=f"{metric}: {c.verdict}" + ("" if is_same else f", at {c.ratio.mean:.2f} times A's"),
                evidence=f"B over A is {c.ratio}, as a {CONFIDENCE:.0%} interval over {len(rounds[A])} interleaved "
                f"rounds. A second A over the first is {c.control}.",
                limits="A difference that lies within the interval would not have shown."
                if is_same
                else "It holds for this workload on this machine, and says nothing of quality.",
                next=more_rounds if is_same else trace,
            )
        )


def _judge(budget: MetricBudget, rounds: Rounds, report: Report, more_rounds: str) -> Row:
    """A budget that the rounds leave open is not met: only a measurement can pass it."""
    variant, column = B if B in rounds else A, COLUMNS[budget.metric]
    if budget.within:
        rule, limit = f"B within {budget.within} of A", float(budget.within.rstrip("% ")) / 100
        least, most = comparison.loss if (comparison := _comparison(rounds, budget.metric)) else (-1.0, float("inf"))
        outcome = "met" if most <= limit else "broken" if least > limit else "undecided"
        measured = f"worse by {least:.1%} to {most:.1%}" if comparison else "zero or missing in some round"
    else:
        value, is_ceiling = _median(rounds, variant, column), budget.at_most is not None
        limit = budget.at_most or budget.at_least or 0.0
        rule = f"{variant} at {'most' if is_ceiling else 'least'} {units.cell(column, limit)}"
        outcome = (
            "undecided" if value is None else "met" if (value <= limit if is_ceiling else value >= limit) else "broken"
        )
        measured = units.cell(column, value) or "missing"
    if outcome != "met":
        report.findings.append(
            Finding(
                severity="alarm",
                kind="budget",
                title=f"The budget on {budget.metric} is {outcome}: {rule}",
                evidence=f"Over {len(rounds[A])} rounds it is {measured}.",
                limits="It does not show where the time goes.",
                next=more_rounds,
            )
        )
    return dict(metric=budget.metric, budget=rule, measured=measured, outcome=outcome)
