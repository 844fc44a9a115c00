"""Ops alone, at the shapes that the workload gives them. It reads the model's configuration and none of its weights."""

import statistics
import time
from dataclasses import dataclass, replace
from functools import partial

from headrace.core.costs import Extent, Machine
from headrace.core.errors import LoadError
from headrace.core.sizes import format_size
from headrace.core.system import last_level_cache_bytes
from headrace.feedback import dummy_inputs, units
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B, Comparison, interleave
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.bench.shapes import StepShape, simulate_steps, typical
from headrace.feedback.dummy_inputs import Arena, DummyInputs
from headrace.feedback.machine import measure_machine, time_call
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline, OpKey
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.feedback.target import Target
from headrace.service.loading import Loader

ROUNDS = 6
MOST_CASES, MOST_CASES_OF_ALL = 6, 16  # those that should take the most of the workload's time
SAMPLE_SECONDS, MOST_CALLS = 0.002, 16  # one sample
PAUSE_SECONDS = 0.002  # for the last variant's threads to stop spinning


def outline_of(target: Target) -> ModelOutline:
    if target.is_url:
        raise LoadError("--op needs a model's name or folder, and cannot look inside a running server")
    return ModelOutline(Loader(target.name, target.options))


@dataclass(frozen=True)
class _Case:
    kind: OpKey
    step: StepShape
    calls: int  # in the whole workload
    least_seconds: float


def bench_ops(target: Target, scenario: Scenario, pattern: str) -> Report:
    """`pattern` is `all`, an op, or an op and the end of a layer's name: `linear:qkv`."""
    a = outline_of(first := target.with_settings(scenario.a))
    return compare_ops(
        first, a, None if scenario.b is None else outline_of(first.with_settings(scenario.b)), scenario, pattern
    )


def compare_ops(first: Target, a: ModelOutline, b: ModelOutline | None, scenario: Scenario, pattern: str) -> Report:
    variants = {A: a} | ({CONTROL: a, B: b} if b else {})
    op, _, label = pattern.partition(":")
    kinds = [kind for kind in a.calls if op in ("all", kind[0]) and kind[1].endswith(label)]
    if not (kinds := [kind for kind in kinds if all(kind in variant.calls for variant in variants.values())]):
        known = sorted({f"{own}:{name}" if own == op else own for own, name in a.calls})
        raise LoadError(f"this model runs no {pattern}; it has {', '.join(known)}")
    # A step reads every weight before it reads one again, so they are cold unless the whole model fits the caches.
    cold_bytes = min(a.weight_bytes, dummy_inputs.cold_arena_bytes())
    weights, state = Arena(cold_bytes), Arena(min(cold_bytes, 3 * last_level_cache_bytes()))
    machine = measure_machine(a.ops, [weights.take(cold_bytes // 4096 * 4096).to(a.ops.device)])
    steps = simulate_steps(scenario.workload, a.layout, first.options.prefix_cache)
    cases = sorted(
        (case for kind in kinds for case in _cases(a, kind, steps, machine)), key=lambda c: -c.least_seconds * c.calls
    )

    report = Report(command="bench", target=str(first))
    report.setup = {name: own.ops.describe() for name, own in variants.items() if name != CONTROL}
    report.setup |= dict(cold_bytes=cold_bytes, memory_bytes_per_second=machine.memory_bytes_per_second)
    timed = []
    for case in cases[: MOST_CASES_OF_ALL if op == "all" else MOST_CASES]:
        count = max(1, min(MOST_CALLS, int(SAMPLE_SECONDS / max(case.least_seconds, 1e-6))))
        own = {name: DummyInputs(v.calls[case.kind].call, case.step.extents, v.ops) for name, v in variants.items()}
        samplers = {name: partial(_sample, own[name], v, count, weights, state) for name, v in variants.items()}
        timed.append((case, interleave(samplers, scenario.rounds or ROUNDS)))
    timed.sort(key=lambda pair: (pair[0].least_seconds - statistics.median(pair[1][A])) * pair[0].calls)
    report.tables["op_times"] = [_row(case, a, times) for case, times in timed]
    findings = [_finding(case, a, times, first, cold_bytes) for case, times in timed]
    report.findings = sorted(findings, key=lambda finding: finding.kind == "no difference")
    return report


def _cases(variant: ModelOutline, kind: OpKey, steps: list[StepShape], machine: Machine) -> list[_Case]:
    formula = variant.calls[kind].formula
    if kind in SAMPLED_ROW_OPS:
        steps = [replace(step, extents=(Extent(0, step.draws),)) for step in steps if step.draws]
    return [
        _Case(kind, step, step.count * variant.counts[kind], max(machine.limits(formula.cost(step.rows, step.extents))))
        for step in typical(steps, by_context=bool(formula.entry_bytes))
    ]


def _sample(specimen: DummyInputs, variant: ModelOutline, count: int, weights: Arena, state: Arena) -> float:
    """The calls are made ready first and run close together, after one that wakes the threads."""
    ops, calls = variant.ops, [specimen.make_call(weights, state) for _ in range(count + (count > 1))]
    time.sleep(PAUSE_SECONDS)
    seconds = []
    for call in calls:
        if ops.device.type != "cpu":  # compiles it and sends its tables, which a step does not do for each op
            call.run(ops)
        seconds.append(time_call(ops, partial(call.run, ops)))
    return statistics.median(seconds[-count:])


def _describe(case: _Case, variant: ModelOutline) -> str:
    step, formula = case.step, variant.calls[case.kind].formula
    spans = f" in {len(step.extents)} spans" if formula.reads_state and len(step.extents) > 1 else ""
    return f"{step.rows} row{'s' * (step.rows > 1)}{spans}" + (f" at {step.context:,}" if formula.entry_bytes else "")


def _row(case: _Case, variant: ModelOutline, times: dict[str, list[float]]) -> Row:
    seconds = statistics.median(times[A])
    row: Row = dict(op=case.kind[0], layer=case.kind[1], shape=variant.calls[case.kind].call.shape)
    row |= dict(
        step=_describe(case, variant), calls=case.calls, a_seconds=seconds, roofline_share=case.least_seconds / seconds
    )
    if B in times:
        row["b_seconds"] = statistics.median(times[B])
        row |= Comparison.of(times, higher_is_better=False).columns
    return row


def _finding(
    case: _Case, variant: ModelOutline, times: dict[str, list[float]], target: Target, cold_bytes: int
) -> Finding:
    call, seconds, step = variant.calls[case.kind].call, statistics.median(times[A]), _describe(case, variant)
    kind, outcome = "op", f"{case.least_seconds / seconds:.0%} of the roofline"
    evidence = f"A call takes {units.seconds(seconds)} and needs {units.seconds(case.least_seconds)}. "
    evidence += f"The workload makes about {case.calls:,} such calls."
    if B in times:
        c = Comparison.of(times, higher_is_better=False)
        kind, outcome = c.kind, c.verdict
        evidence += f" B's time over A's is {c.ratio}, as a {CONFIDENCE:.0%} interval; A's over its own is {c.control}."
    return Finding(
        severity="note",
        kind=kind,
        title=f"{call.op}{f' of {case.kind[1]}' * bool(case.kind[1])} on {step}: {outcome}",
        place=Place(op=call.op, layer=case.kind[1] or None, shape=f"{step} of {call.shape}", source=call.source),
        evidence=evidence,
        limits=f"Values are made up, and weights and state come in turn from {format_size(cold_bytes)}. "
        "Only an end-to-end run shows a gain.",
        next=target.command("bench"),
    )
