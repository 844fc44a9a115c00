"""The stages that a candidate must pass, with the cheapest first. docs/agent.md lists them.

In the benchmark, variant A is the best state so far, B is the candidate, and CONTROL is a second server of A.
"""

import contextlib
import filecmp
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from headrace.agent.change import RejectedError, RunState
from headrace.agent.judge import duel
from headrace.agent.judge.coverage import SourceLines, verify_coverage
from headrace.agent.judge.interleaved import MAX_ROUNDS, InterleavedBenchmark, rounds_to_confirm
from headrace.agent.judge.review import review_notes
from headrace.agent.judge.roofline import min_workload_seconds
from headrace.agent.record import AttemptEntry
from headrace.agent.sandbox.builds import LIBRARY_PATH, Build
from headrace.feedback import units
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B
from headrace.feedback.bench.load import resend_alone, send_workload
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.report import Finding, Report

if TYPE_CHECKING:
    from headrace.agent.judge.judge import Judge

MIN_GAIN = 1.02  # A smaller gain, in the screening rounds or on an op alone, is not worth more rounds.
OBVIOUS_GAIN = 1.3  # Screening stops early at a gain or a loss of this factor.
SCREENING_ROUNDS = 3
MAX_ERROR_GROWTH = 1.5  # The errors of two correct kernels that round differently are within this factor.
NEGLIGIBLE_ERROR = 1e-4  # In nats. New code may always add this much to the median error of a log-probability.
# The other stages of `check` load the model again, and the reference model already covers what they would find.
FINAL_CHECK_STAGES = "ops,splits"

Stages = dict[str, Callable[[], None]]


@dataclass
class EvaluationResult:
    """The fields of a `VerdictEntry` that the stages fill in."""

    reason: str = ""
    state: RunState | None = None
    patch: str = ""
    review: list[str] = field(default_factory=list)
    op_gain: float | None = None
    gain: float | None = None
    interval: tuple[float, float] | None = None
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)


class CandidateEvaluation:
    """The evaluation of one attempt. Each stage either raises RejectedError or adds what it measured to `result`."""

    # The first two stages set these.
    _changed_lines: SourceLines
    _baseline: Build
    _candidate: Build

    def __init__(self, judge: "Judge", attempt: AttemptEntry, stack: contextlib.ExitStack) -> None:
        self._judge = judge
        self._attempt = attempt
        self._objective = judge.objective
        self._builder = judge.builder
        self._benchmark = InterleavedBenchmark(stack, judge.builder.sandbox, judge.objective, judge.vocab_size)
        self._outputs_are_identical = True
        self.result = EvaluationResult()

    def speed_stages(self) -> Stages:
        """Return the stages that apply to a change that should be faster, by the names that verdicts record."""
        attempt = self._attempt
        change = attempt.change
        edits_only_native_code = bool(change.edits) and all(edit.path.startswith("native/") for edit in change.edits)

        stages: Stages = {"rules": self._apply_change, "build": self._build}
        if attempt.is_new_code:
            flags = ["--op", attempt.op] if attempt.op else ["--only", "ops"]
            stages["check"] = partial(self._run_check, *flags)
        if attempt.op and edits_only_native_code and not change.settings:
            stages["op"] = self._benchmark_op
        if attempt.is_new_code:
            stages["ran"] = self._verify_coverage
        stages["start"] = self._start_servers
        stages["first rounds"] = self._run_screening_rounds
        if attempt.is_new_code:
            stages["outputs"] = self._verify_outputs
        stages["first look"] = self._require_screening_gain
        stages["race"] = self._confirm_gain
        stages["timed outputs"] = self._verify_outputs
        if attempt.is_new_code:
            stages["whole check"] = partial(self._run_check, "--only", FINAL_CHECK_STAGES)
        stages["limits"] = self._enforce_limits
        return stages

    def repair_stages(self, faults: list[Finding]) -> Stages:
        """Return the stages that apply to a change that should fix the alarms in `faults`."""
        stages: Stages = {"rules": self._apply_change, "build": self._build, "check": self._run_check}
        if self._attempt.change.edits:
            stages["ran"] = self._verify_coverage
        if any(fault.kind in ("model", "weight") for fault in faults):
            self.result.review.append(
                "unproven: the reference model has this fault too, so only the candidate's own check shows the fix"
            )
        else:
            stages["outputs"] = self._verify_repair_outputs
        stages["limits"] = self._finish_repair
        return stages

    def _apply_change(self) -> None:
        attempt = self._attempt
        state, self._changed_lines = self._judge.apply_change(attempt.parent, attempt.change, attempt.hypothesis)
        self.result.state = state
        repository = self._builder.repository
        if repository and attempt.parent.commit and state.commit:
            self.result.patch = repository.diff(attempt.parent.commit, state.commit)

    def _build(self) -> None:
        """Build both states, and reject a change that leaves the library, the Python code and the settings the same."""
        assert self.result.state
        self._baseline = self._builder.build(self._attempt.parent)
        self._candidate = self._builder.build(self.result.state)
        old = self._baseline.worktree
        new = self._candidate.worktree
        if old and new and filecmp.cmp(old / LIBRARY_PATH, new / LIBRARY_PATH, shallow=False):
            # The native edits had no effect. They may be comments, or code for another instruction set.
            self._changed_lines = {(path, line) for path, line in self._changed_lines if path.endswith(".py")}
        if self._attempt.change.edits:
            has_effect = bool(self._changed_lines)
        else:
            has_effect = self._baseline.target != self._candidate.target
        if not has_effect:
            raise RejectedError("it changes nothing that could run on this machine")

    def _run_check(self, *flags: object) -> None:
        report = self._builder.run_instrument(self._candidate, "check", flags)
        if report.alarms:
            alarm = report.alarms[0]
            raise RejectedError(f"{alarm.title} ({alarm.place}). {alarm.evidence}")

    def _benchmark_op(self) -> None:
        """Time the attempt's op alone in both libraries, which is far quicker than starting two servers."""
        assert self._baseline.worktree
        target = self._candidate.target
        arguments = [
            target.name,
            target.options.model_dump_json(exclude_unset=True),
            Scenario(workload=self._objective.workload).model_dump_json(exclude_unset=True),
            self._attempt.op,
            self._baseline.worktree / LIBRARY_PATH,
        ]
        command = [self._candidate.python, "-P", "-m", duel.__name__, *arguments]
        gain = _overall_op_gain(self._builder.run_for_report(command, self._candidate))
        self.result.op_gain = gain
        if gain < MIN_GAIN:
            raise RejectedError(f"alone, {self._attempt.op} runs at {gain:.3f} times its speed")

    def _verify_coverage(self) -> None:
        workload = self._objective.workload
        send_load = partial(send_workload, workload=workload, conversations=workload.conversations(), salt="coverage")
        self.result.review += verify_coverage(
            self._builder, self._candidate, self._changed_lines, self._judge.vocab_size, send_load
        )

    def _start_servers(self) -> None:
        self._benchmark.start_servers({A: self._baseline, B: self._candidate})

    def _run_screening_rounds(self) -> None:
        for _ in range(SCREENING_ROUNDS):
            self._benchmark.run_round()
            gain = statistics.geometric_mean(self._benchmark.gains())
            self.result.gain = gain
            if not 1 / OBVIOUS_GAIN < gain < OBVIOUS_GAIN:
                break
        self._record_medians()

    def _require_screening_gain(self) -> None:
        gain = self.result.gain or 0
        if gain < MIN_GAIN:
            raise RejectedError(f"{self._objective.metric} is {gain:.3f} times as good")

    def _confirm_gain(self) -> None:
        """Test the gain for significance on new rounds. The screening rounds selected it, so they overstate it."""
        benchmark = self._benchmark
        metric = self._objective.metric
        planned_rounds = rounds_to_confirm(benchmark.gains())
        benchmark.start_servers({CONTROL: self._baseline})
        # The candidate can be accepted only after `planned_rounds` or MAX_ROUNDS, and each of those two tests has a
        # false-positive rate of 0.5%. Testing after every round would raise that rate. It can be rejected at any time.
        for num_rounds in range(1, MAX_ROUNDS + 1):
            benchmark.run_round()
            if num_rounds < SCREENING_ROUNDS:
                continue
            comparison = benchmark.comparison()
            if num_rounds == planned_rounds and comparison.verdict == "B is better":
                break
            if comparison.ratio.mean < MIN_GAIN and num_rounds < MAX_ROUNDS:
                self.result.gain = comparison.ratio.mean
                raise RejectedError(f"{metric} is {comparison.ratio.mean:.3f} times as good, over {num_rounds} rounds")

        self._record_medians()
        self.result.gain = comparison.ratio.mean
        self.result.interval = (comparison.ratio.low, comparison.ratio.high)
        self.result.reason = (
            f"{metric} is {comparison.ratio} times as good, as a {CONFIDENCE:.0%} interval over {num_rounds} "
            f"rounds; a second copy of the best is {comparison.control.mean:.3f} times the first"
        )
        if comparison.verdict != "B is better":
            raise RejectedError(f"no gain outside the noise: {self.result.reason}")

    def _record_medians(self) -> None:
        self.result.before = self._benchmark.medians(A)
        self.result.after = self._benchmark.medians(B)

    def _verify_outputs(self) -> None:
        """Verify the outputs of the very rounds that were timed, so a candidate cannot be fast only when unchecked."""
        benchmark = self._benchmark
        fastest = min(result.metrics["seconds"] or 0 for result in benchmark.rounds[B])
        if fastest < self._roofline_seconds:
            raise RejectedError(
                f"it is beyond the roofline: a round took {units.seconds(fastest)}, "
                f"and needs {units.seconds(self._roofline_seconds)}"
            )

        reference_model = self._judge.reference_model  # Loading it must not count against the server's time limit.
        outputs = benchmark.outputs(B)
        # Outputs that equal the baseline's bit for bit are as accurate as it is, and need no reference model.
        if outputs != benchmark.outputs(A):
            self._outputs_are_identical = False
            self._verify_accuracy()

        options = self._candidate.target.options
        is_native = options.backend in ("auto", "native") and options.device == "cpu"
        is_batch_invariant = is_native and options.context_parallel_size == 1
        with benchmark.servers[B].resumed() as server:
            reference_model.probe_vocabulary(server)
            if is_batch_invariant:
                output = random.choice(outputs)
                if resend_alone(server, output) != output:
                    raise RejectedError("a request alone does not get the same tokens and bits as it did under load")

    @cached_property
    def _roofline_seconds(self) -> float:
        return min_workload_seconds(self._candidate.target, self._objective.workload)

    def _verify_accuracy(self) -> None:
        reference_model = self._judge.reference_model
        is_new_code = self._attempt.is_new_code
        max_kl = self._objective.limits.max_kl(self._candidate.target.options, is_new_code)
        candidate = reference_model.verify(self._benchmark.outputs(B))
        self.result.after["kl"] = candidate.kl
        if candidate.kl <= max_kl and not is_new_code:
            return

        # If the baseline is already over the limit, the candidate only has to be about as accurate as the baseline.
        baseline = reference_model.verify(self._benchmark.outputs(A))
        max_kl = max(max_kl, MAX_ERROR_GROWTH * baseline.kl)
        if candidate.kl > max_kl:
            raise RejectedError(
                f"its mean KL from the unquantised model is {candidate.kl:.4f}, and the limit {max_kl:.4f}"
            )
        if is_new_code and candidate.median_error > MAX_ERROR_GROWTH * baseline.median_error + NEGLIGIBLE_ERROR:
            raise RejectedError(
                f"it lowers the precision: log-probabilities are typically off by {candidate.median_error:.1e}, "
                f"where the best's are by {baseline.median_error:.1e}. Only a setting may trade precision"
            )

    def _verify_repair_outputs(self) -> None:
        """Run the candidate alone against the reference model, because the baseline is known to be wrong."""
        benchmark = self._benchmark
        benchmark.start_servers({B: self._candidate})
        benchmark.run_round()
        reference_model = self._judge.reference_model
        self.result.after = benchmark.medians(B) | {"kl": reference_model.verify(benchmark.outputs(B)).kl}
        with benchmark.servers[B].resumed() as server:
            reference_model.probe_vocabulary(server)

    def _finish_repair(self) -> None:
        self._outputs_are_identical = False
        self.result.reason = "check raises no alarm"
        self._enforce_limits()

    def _enforce_limits(self) -> None:
        """Apply the objective's limits. A candidate may exceed one that the baseline exceeds, but by no more."""
        before = self.result.before
        after = self.result.after
        limits = self._objective.limits.by_column
        # Only a repair has no baseline measurements. For any other change, `_verify_accuracy` has checked the KL.
        if self._objective.limits.kl and not before:
            limits["kl"] = self._objective.limits.kl
        for column, limit in limits.items():
            if after.get(column, 0) > max(limit, before.get(column, 0)):
                measured = units.cell(column, after[column])
                raise RejectedError(
                    f"its {units.heading(column)} is {measured}, and the limit {units.cell(column, limit)}"
                )
        notes = review_notes(self._attempt.change, self.result.patch, self._outputs_are_identical)
        self.result.review = notes + self.result.review


def _overall_op_gain(report: Report) -> float:
    """Return the op's speed-up over all shapes, each weighted by the time that the workload spends on it."""
    rows: list[dict[str, Any]] = report.tables["op_times"]
    baseline_seconds = sum(row["calls"] * row["a_seconds"] for row in rows)
    candidate_seconds = sum(row["calls"] * row["a_seconds"] * row["b_over_a"] for row in rows)
    return float(baseline_seconds / candidate_seconds)
