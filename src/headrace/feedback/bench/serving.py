"""The end-to-end benchmark: one server under load, or an A/B comparison with a second server of A as the control."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

from headrace.feedback import units
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B, Comparison, interleave
from headrace.feedback.bench.load import RoundMetrics, send_workload, summarize_timings
from headrace.feedback.bench.scenario import MAX_ROUNDS, METRIC_COLUMNS, Metric, MetricBudget, Scenario
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.servers import ServerClient, connect_to
from headrace.feedback.target import Target
from headrace.feedback.units import direction

log = logging.getLogger(__name__)

DEFAULT_ROUNDS = 3
DEFAULT_COMPARISON_ROUNDS = 6
PAUSE_SECONDS = 0.2  # A pause before each round lets the previous server's threads stop spinning.
COMPARED_METRICS: tuple[Metric, ...] = ("throughput", "ttft", "tpot")

RoundsByVariant = dict[str, list[RoundMetrics]]


def bench_serving(target: Target, scenario: Scenario, command_line: str) -> Report:
    """`command_line` is the user's own command, which findings repeat when they suggest more rounds."""
    workload = scenario.workload
    target_a = target.with_settings(scenario.a)
    variants = {A: target_a}
    if scenario.b is not None:
        variants |= {CONTROL: target_a, B: target_a.with_settings(scenario.b)}
    conversations = workload.conversations()
    num_rounds = scenario.rounds or _default_rounds(scenario)

    def run_round(name: str, server: ServerClient) -> RoundMetrics:
        time.sleep(PAUSE_SECONDS)
        metrics = summarize_timings(send_workload(server, workload, conversations), workload)
        log.info("%s: %s tokens a second", name, units.cell("", metrics["tokens_per_second"]))
        return metrics

    warm_up = workload.warm_up()
    with contextlib.ExitStack() as stack:
        runners: dict[str, Callable[[], RoundMetrics]] = {}
        for name, variant in variants.items():
            server = stack.enter_context(connect_to(variant))
            send_workload(server, warm_up, warm_up.conversations())
            runners[name] = partial(run_round, name, server)
        rounds = interleave(runners, num_rounds)

    report = Report(command="bench", target=str(target_a))
    report.setup = {name: str(variant) for name, variant in variants.items() if name != CONTROL}
    report.setup |= dict(rounds=num_rounds, requests=conversations.num_requests, concurrency=workload.max_concurrency)
    report.setup |= workload.model_dump(mode="json", exclude_none=True, exclude={"requests", "concurrency"})
    report.tables["load"] = []
    report.tables["rounds"] = []
    for name, results in rounds.items():
        medians = {column: _median(results, column) for column in results[0]}
        report.tables["load"].append({"variant": name, **medians})
        for number, metrics in enumerate(results, 1):
            report.tables["rounds"].append({"variant": name, "round": number, **metrics})

    more_rounds = f"{command_line} --rounds {min(4 * num_rounds, MAX_ROUNDS)}"
    if scenario.budgets:
        report.tables["budgets"] = [check_budget(budget, rounds, report, more_rounds) for budget in scenario.budgets]
    if B in variants:
        # Only a Headrace server on this machine can be traced, and a URL may be any server.
        next_command = more_rounds if variants[B].is_url else variants[B].with_workload(workload).command("trace")
        _add_comparisons(rounds, report, more_rounds, next_command)
    report.sort_findings()
    return report


def _default_rounds(scenario: Scenario) -> int:
    if scenario.b is not None:
        return DEFAULT_COMPARISON_ROUNDS
    return 1 if scenario.workload.trace else DEFAULT_ROUNDS


def _median(results: list[RoundMetrics], column: str) -> float | None:
    values = [metrics[column] for metrics in results]
    measured = [value for value in values if value is not None]
    return statistics.median(measured) if measured else None


def _compare_metric(rounds: RoundsByVariant, metric: Metric) -> Comparison | None:
    """Return None if the metric is zero or missing in some round, because it then has no ratio."""
    column = METRIC_COLUMNS[metric]
    values = {name: [metrics[column] or 0.0 for metrics in results] for name, results in rounds.items()}
    if any(0.0 in variant_values for variant_values in values.values()):
        return None
    return Comparison.of(values, higher_is_better=direction(column) > 0)


def _add_comparisons(rounds: RoundsByVariant, report: Report, more_rounds: str, after_difference: str) -> None:
    report.tables["comparisons"] = []
    findings = []
    for metric in COMPARED_METRICS:
        comparison = _compare_metric(rounds, metric)
        if comparison is None:
            continue
        report.tables["comparisons"].append(comparison.row(metric))
        title = f"{metric}: {comparison.verdict}"
        if comparison.verdict == "no difference":
            limits = "A difference that lies within the interval would not have shown."
            next_command = more_rounds
        else:
            title += f", at {comparison.ratio.mean:.2f} times A's"
            limits = "It holds for this workload on this machine, and says nothing of quality."
            next_command = after_difference
        evidence = (
            f"B over A is {comparison.ratio}, as a {CONFIDENCE:.0%} interval over {len(rounds[A])} interleaved "
            f"rounds. A second A over the first is {comparison.control}."
        )
        findings.append(
            Finding(
                severity="note", kind=comparison.kind, title=title, evidence=evidence, limits=limits, next=next_command
            )
        )
    report.findings += sorted(findings, key=lambda finding: finding.kind == "no difference")


def check_budget(budget: MetricBudget, rounds: RoundsByVariant, report: Report, more_rounds: str) -> Row:
    """Return the budget's table row, and add an alarm to the report unless it is met. "Undecided" is an alarm too."""
    if budget.within:
        row = _check_relative_budget(budget.metric, budget.within, rounds)
    else:
        row = _check_absolute_budget(budget, rounds)
    if row["outcome"] != "met":
        report.findings.append(
            Finding(
                severity="alarm",
                kind="budget",
                title=f"The budget on {budget.metric} is {row['outcome']}: {row['budget']}",
                evidence=f"Over {len(rounds[A])} rounds it is {row['measured']}.",
                limits="It does not show where the time goes.",
                next=more_rounds,
            )
        )
    return row


def _check_relative_budget(metric: Metric, within: str, rounds: RoundsByVariant) -> Row:
    """The budget is met or broken only if the whole confidence interval is on one side of the limit."""
    limit = float(within.rstrip("% ")) / 100
    comparison = _compare_metric(rounds, metric)
    if comparison:
        low, high = comparison.regression_bounds
        measured = f"worse by {low:.1%} to {high:.1%}"
    else:
        low, high = -math.inf, math.inf
        measured = "zero or missing in some round"
    if high <= limit:
        outcome = "met"
    elif low > limit:
        outcome = "broken"
    else:
        outcome = "undecided"
    return dict(metric=metric, budget=f"B within {within} of A", measured=measured, outcome=outcome)


def _check_absolute_budget(budget: MetricBudget, rounds: RoundsByVariant) -> Row:
    """The budget applies to the median over the rounds: B's if there is a B, and otherwise A's."""
    variant = B if B in rounds else A
    column = METRIC_COLUMNS[budget.metric]
    value = _median(rounds[variant], column)
    limit = budget.at_most or budget.at_least or 0.0
    is_upper_bound = budget.at_most is not None
    if value is None:
        outcome = "undecided"
    elif is_upper_bound:
        outcome = "met" if value <= limit else "broken"
    else:
        outcome = "met" if value >= limit else "broken"
    rule = f"{variant} at {'most' if is_upper_bound else 'least'} {units.cell(column, limit)}"
    return dict(metric=budget.metric, budget=rule, measured=units.cell(column, value) or "missing", outcome=outcome)
