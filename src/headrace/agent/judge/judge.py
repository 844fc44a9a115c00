"""The judge's entry point. It runs in the agent's own process, which never imports a candidate's code."""

import ast
import contextlib
import logging
import time
from functools import cached_property, partial

from headrace.agent.change import ProposedChange, RejectedError, RunState, apply_edits
from headrace.agent.judge.coverage import SourceLines, changed_lines
from headrace.agent.judge.evaluation import CandidateEvaluation
from headrace.agent.judge.op_benchmark import WorkloadOpTimes, benchmark_op
from headrace.agent.judge.reference_model import ReferenceModel
from headrace.agent.objective import Objective
from headrace.agent.record import AttemptEntry, VerdictEntry
from headrace.agent.sandbox.builds import Build, Builder
from headrace.agent.sandbox.repository import MAX_FILE_BYTES, normalize_source_path
from headrace.core.errors import LoadError
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.report import Finding, Report

log = logging.getLogger(__name__)

EDITABLE_SUFFIXES = (".py", ".h", ".cpp")


class Judge:
    def __init__(self, builder: Builder, objective: Objective, vocab_size: int) -> None:
        self.builder = builder
        self.objective = objective
        self.vocab_size = vocab_size
        # What a proposer has measured of its draft is not measured again when it submits that draft unchanged.
        self._checks: dict[tuple[object, ...], Report] = {}
        self._op_times: dict[tuple[object, ...], dict[str, WorkloadOpTimes]] = {}

    @cached_property
    def reference_model(self) -> ReferenceModel:
        """The unquantised model that outputs are verified against. It is loaded when it is first needed."""
        target = self.builder.target
        settings = target.without_pipeline.options.on_one_rank.model_dump()
        settings |= dict(threads=None, speculate="off", kv_cache_dtype="auto", backend="auto")
        if self.objective.goal == "repair":
            # The fault may be in the back end, so the reference ops are used.
            settings |= dict(backend="torch", dtype="float32")
        try:
            return ReferenceModel(CheckedModel(target.with_settings(settings | dict(quantization="none")), {}))
        except LoadError as error:
            log.warning("The reference model keeps the run's initial formats, since unquantised %s", error)
            return ReferenceModel(CheckedModel(target.with_settings(settings | dict(dtype=target.options.dtype)), {}))

    def check(self, build: Build, *flags: str, may_reuse: bool = False) -> Report:
        """Run the build's `check`. With `may_reuse`, an earlier report on the same source and settings will do."""
        key = (build.key, *flags)
        if not (may_reuse and key in self._checks):
            self._checks[key] = self.builder.run_instrument(build, "check", flags)
        return self._checks[key]

    def time_op(
        self, baseline: Build, candidate: Build, op: str, may_reuse: bool = False
    ) -> dict[str, WorkloadOpTimes]:
        """Benchmark an op in both builds, under each workload. With `may_reuse`, the latest such result will do."""
        key = baseline.key, candidate.key, op
        if not (may_reuse and key in self._op_times):
            workloads = {name: measure.workload for name, measure in self.objective.measures.items()}
            self._op_times[key] = benchmark_op(self.builder.sandbox, baseline, candidate, workloads, op)
        return self._op_times[key]

    def apply_change(self, parent: RunState, change: ProposedChange, message: str) -> tuple[RunState, SourceLines]:
        """Return the state that a change leads to, and the source lines that it changes.

        Edits are committed with `message`. Raises RejectedError if the objective does not allow the change.
        """
        forbidden = change.settings.keys() - set(self.objective.changes.settings)
        if forbidden:
            raise RejectedError(f"the objective does not allow changes to the setting {min(forbidden)}")
        commit = parent.commit
        lines = SourceLines()
        if change.edits:
            repository = self.builder.repository
            if not repository or not commit:
                raise RejectedError("this run changes settings only")
            texts = apply_edits(change.edits, partial(repository.read, commit))
            for path, text in texts.items():
                self._check_edited_file(path, text)
                lines |= changed_lines(path, repository.read(commit, path), text)
            commit = repository.commit(commit, texts, message)
        return RunState(settings=parent.settings | change.settings, commit=commit), lines

    def _check_edited_file(self, path: str, text: str) -> None:
        normalized = normalize_source_path(path)
        reason = self.objective.changes.reason_to_refuse(normalized)
        if reason:
            raise RejectedError(reason)
        if path != normalized or len(text) > MAX_FILE_BYTES or not path.endswith(EDITABLE_SUFFIXES):
            raise RejectedError(f"{path} must be a Python or C++ file of at most {MAX_FILE_BYTES:,} characters")
        if path.endswith(".py"):
            try:
                ast.parse(text)
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                raise RejectedError(f"{path} is not Python: {error}") from error

    def evaluate(self, attempt: AttemptEntry, faults: list[Finding]) -> VerdictEntry:
        """Run the stages in order until one rejects the attempt. `faults` are the alarms that a repair must fix."""
        with contextlib.ExitStack() as stack:
            evaluation = CandidateEvaluation(self, attempt, stack)
            stages = evaluation.speed_stages() if self.objective.goal == "speed" else evaluation.repair_stages(faults)
            for stage, run_stage in stages.items():
                started = time.monotonic()
                try:
                    run_stage()
                except RejectedError as error:
                    # This raises if the run's budget is spent: a child that was stopped for that gets no verdict.
                    self.builder.sandbox.timeout()
                    return evaluation.verdict(stage, error)
                log.info("  Passed %s in %.0f s", stage, time.monotonic() - started)
            return evaluation.verdict(stage, None)
