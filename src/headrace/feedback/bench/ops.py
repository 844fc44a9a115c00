"""`bench --op`: microbenchmarks of single ops, at the shapes that a workload gives them.

It reads only the model's configuration, or a GGUF file's header. The weights and inputs are dummy values.
"""

import statistics
import time
from dataclasses import dataclass, replace
from functools import partial

from headrace.core.costs import Extent, Machine
from headrace.core.errors import LoadError
from headrace.core.sizes import format_size
from headrace.core.system import last_level_cache_bytes, usable_threads
from headrace.feedback import dummy_inputs, units
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B, Comparison, interleave
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.bench.shapes import StepShape, representative_steps, simulate_steps
from headrace.feedback.calls import DISK_OPS, ListedCall
from headrace.feedback.dummy_inputs import Arena, DummyInputs
from headrace.feedback.machine import measure_machine, time_call
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline, OpKey, without_shape
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.feedback.target import Target
from headrace.service.loading import Loader

DEFAULT_ROUNDS = 6
# Only the cases that should take the most of the workload's time are timed.
MAX_CASES = 6
MAX_CASES_FOR_ALL_OPS = 16
# One sample is the median of enough calls to fill about SAMPLE_SECONDS.
SAMPLE_SECONDS = 0.002
MAX_CALLS_PER_SAMPLE = 16
PAUSE_SECONDS = 0.002  # A pause before each sample lets the previous variant's threads stop spinning.


@dataclass(frozen=True)
class _OpCase:
    """One op of one layer, at one step shape."""

    key: OpKey
    listed: ListedCall  # Variant A's call, with its cost formula.
    step: StepShape
    num_calls: int  # How often the whole workload makes a call like this one.
    roofline_seconds: float  # The least time that one call could take on this machine.

    @property
    def layer(self) -> str:
        _, layer = without_shape(self.key)
        return layer

    @property
    def types(self) -> str:
        """The GGUF types of its matrices, which tell it from the same place in other layers."""
        return "+".join(self.listed.call.gguf_types)

    @property
    def step_description(self) -> str:
        return describe_step(self.listed, self.step)


@dataclass(frozen=True)
class _TimedCase:
    case: _OpCase
    samples: dict[str, list[float]]  # For each variant, the seconds of one call in each round.

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples[A])

    @property
    def seconds_over_roofline(self) -> float:
        """The time that the whole workload would save if this op ran at its roofline."""
        return (self.seconds - self.case.roofline_seconds) * self.case.num_calls

    @property
    def comparison(self) -> Comparison | None:
        return Comparison.of(self.samples, higher_is_better=False) if B in self.samples else None


def load_outline(target: Target) -> ModelOutline:
    if target.is_url:
        raise LoadError("--op needs a model's name or folder, and cannot look inside a running server")
    options = target.options
    if options.pipeline_parallel_size > 1 and not options.threads:
        # A pipeline's ops have the shapes of the whole model's, but each stage has only its share of the cores.
        options = options.model_copy(update=dict(threads=max(1, usable_threads() // options.world_size)))
    return ModelOutline(Loader(target.name, options))


def bench_ops(target: Target, scenario: Scenario, pattern: str) -> Report:
    """`pattern` is `all`, an op's name, or an op and the end of a layer's name, such as `linear:qkv`."""
    target_a = target.with_settings(scenario.a).with_workload(scenario.workload)
    a = load_outline(target_a)
    b = None if scenario.b is None else load_outline(target_a.with_settings(scenario.b))
    return compare_ops(target_a, a, b, scenario, pattern)


def compare_ops(target: Target, a: ModelOutline, b: ModelOutline | None, scenario: Scenario, pattern: str) -> Report:
    """Time the ops that match `pattern` in variant A, and against variant B if there is one."""
    variants = {A: a} if b is None else {A: a, CONTROL: a, B: b}
    keys = matching_ops(pattern, a, b)
    cold_bytes, weights, state = cold_arenas(a)
    machine = measure_machine(a.ops, [weights.take(cold_bytes // 4096 * 4096).to(a.ops.device)])

    steps = simulate_steps(scenario.workload, a.layout, target.options.prefix_cache)
    cases = [case for key in keys for case in _cases(a, key, steps, machine)]
    cases.sort(key=lambda case: case.roofline_seconds * case.num_calls, reverse=True)
    max_cases = MAX_CASES_FOR_ALL_OPS if pattern.partition(":")[0] == "all" else MAX_CASES
    results = []
    for case in cases[:max_cases]:
        num_calls = calls_per_sample(case.roofline_seconds)
        samplers = {}
        for name, variant in variants.items():
            listed = variant.calls.get(case.key) or variant.calls[without_shape(case.key)]
            inputs = DummyInputs(listed.call, case.step.extents, variant.ops)
            samplers[name] = partial(time_sample, inputs, variant, num_calls, weights, state)
        results.append(_TimedCase(case, interleave(samplers, scenario.rounds or DEFAULT_ROUNDS)))
    results.sort(key=lambda result: result.seconds_over_roofline, reverse=True)

    report = Report(command="bench", target=str(target))
    report.setup = {name: variant.ops.describe() for name, variant in variants.items() if name != CONTROL}
    report.setup |= dict(cold_bytes=cold_bytes, memory_bytes_per_second=machine.memory_bytes_per_second)
    report.tables["op_times"] = [_table_row(result) for result in results]
    if any(result.case.types for result in results):
        for row, result in zip(report.tables["op_times"], results, strict=True):
            row["types"] = result.case.types
    findings = [_finding(result, target, cold_bytes) for result in results]
    report.findings = sorted(findings, key=lambda finding: finding.kind == "no difference")
    return report


def matching_ops(pattern: str, a: ModelOutline, b: ModelOutline | None) -> list[OpKey]:
    """Return the (op, layer) pairs that match the pattern and that both variants run."""
    wanted_op, _, layer_suffix = pattern.partition(":")
    if wanted_op in DISK_OPS:
        raise LoadError(f"{wanted_op} reads the model's files, so dummy inputs cannot time it; `trace` does")
    places = {key: without_shape(key) for key in a.calls if key[0] not in DISK_OPS}
    keys = [key for key, (op, layer) in places.items() if wanted_op in ("all", op) and layer.endswith(layer_suffix)]
    if b is not None:
        keys = [key for key in keys if places[key] in b.calls]
    if not keys:
        known = sorted({f"{op}:{layer}" if op == wanted_op else op for op, layer in places.values()})
        raise LoadError(f"this model runs no {pattern}; it has {', '.join(known)}")
    return keys


def cold_arenas(outline: ModelOutline) -> tuple[int, Arena, Arena]:
    """Return the size of the arena for weights, that arena, and the arena for state.

    A step reads every weight before it reads any again, so weights come from memory unless the whole model fits in
    the CPU's caches. Calls take their weights in turn from a buffer that is large enough to behave the same way.
    """
    cold_bytes = min(outline.weight_bytes, dummy_inputs.cold_arena_bytes())
    return cold_bytes, Arena(cold_bytes), Arena(min(cold_bytes, 3 * last_level_cache_bytes()))


def steps_of_op(outline: ModelOutline, key: OpKey, steps: list[StepShape]) -> list[StepShape]:
    """Return the few shapes that stand for all of an op's calls in these steps."""
    if key in SAMPLED_ROW_OPS:
        # The LM head and the sampler run only on the rows that a token is sampled from.
        steps = [replace(step, extents=(Extent(0, step.num_sampled_rows),)) for step in steps if step.num_sampled_rows]
    return representative_steps(steps, group_by_context=bool(outline.calls[key].formula.entry_bytes))


def describe_step(listed: ListedCall, step: StepShape) -> str:
    text = "1 row" if step.num_rows == 1 else f"{step.num_rows} rows"
    if listed.formula.reads_state and len(step.extents) > 1:
        text += f" in {len(step.extents)} spans"
    if listed.formula.entry_bytes:
        text += f" at {step.context_length:,}"
    return text


def calls_per_sample(seconds_per_call: float) -> int:
    return max(1, min(MAX_CALLS_PER_SAMPLE, int(SAMPLE_SECONDS / max(seconds_per_call, 1e-6))))


def _cases(outline: ModelOutline, key: OpKey, steps: list[StepShape], machine: Machine) -> list[_OpCase]:
    listed = outline.calls[key]
    return [
        _OpCase(
            key=key,
            listed=listed,
            step=step,
            num_calls=step.count * outline.counts[key],
            roofline_seconds=max(machine.limits(listed.formula.cost(step.num_rows, step.extents))),
        )
        for step in steps_of_op(outline, key, steps)
    ]


def time_sample(inputs: DummyInputs, variant: ModelOutline, num_calls: int, weights: Arena, state: Arena) -> float:
    """Return the median time of `num_calls` calls, which are prepared first so that they run back to back."""
    ops = variant.ops
    num_warm_up_calls = 1 if num_calls > 1 else 0  # Waking the threads would distort a short call, but not a long one.
    calls = [inputs.make_call(weights, state) for _ in range(num_warm_up_calls + num_calls)]
    time.sleep(PAUSE_SECONDS)
    seconds = []
    for call in calls:
        if ops.device.type != "cpu":
            # An untimed run compiles the kernel and uploads the step's tables, which a real step does not do per op.
            call.run(ops)
        seconds.append(time_call(ops, partial(call.run, ops)))
    return statistics.median(seconds[num_warm_up_calls:])


def _table_row(result: _TimedCase) -> Row:
    case = result.case
    row: Row = dict(
        op=case.listed.call.op,
        layer=case.layer,
        shape=case.listed.call.shape,
        step=case.step_description,
        calls=case.num_calls,
        a_seconds=result.seconds,
        roofline_share=case.roofline_seconds / result.seconds,
    )
    if result.comparison:
        row["b_seconds"] = statistics.median(result.samples[B])
        row |= result.comparison.columns
    return row


def _finding(result: _TimedCase, target: Target, cold_bytes: int) -> Finding:
    case = result.case
    call = case.listed.call
    step = case.step_description
    kind = "op"
    outcome = f"{case.roofline_seconds / result.seconds:.0%} of the roofline"
    evidence = (
        f"A call takes {units.seconds(result.seconds)} and needs {units.seconds(case.roofline_seconds)}. "
        f"The workload makes about {case.num_calls:,} such calls."
    )
    comparison = result.comparison
    if comparison:
        kind = comparison.kind
        outcome = comparison.verdict
        evidence += (
            f" B's time over A's is {comparison.ratio}, as a {CONFIDENCE:.0%} interval; "
            f"A's over its own is {comparison.control}."
        )
    name = f"{call.op} of {case.layer}" if case.layer else call.op
    if case.types:
        name += f" in {case.types}"
    return Finding(
        severity="note",
        kind=kind,
        title=f"{name} on {step}: {outcome}",
        place=Place(op=call.op, layer=case.layer or None, shape=f"{step} of {call.shape}", source=call.source),
        evidence=evidence,
        limits=f"The inputs are dummy values, and weights and state rotate through {format_size(cold_bytes)}. "
        "Only an end-to-end run shows a gain.",
        next=target.command("bench"),
    )
