"""One run of the agent, with its record, builder and judge. Proposers work only through this interface."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from headrace.agent import results
from headrace.agent.change import BudgetExhaustedError, ProposedChange, RejectedError, RunState, apply_edits
from headrace.agent.drills import drill_edits
from headrace.agent.judge.judge import Judge
from headrace.agent.objective import Objective
from headrace.agent.record import AttemptEntry, ObservationEntry, OpeningEntry, RunRecord, SpendingEntry, VerdictEntry
from headrace.agent.sandbox.builds import Build, Builder
from headrace.agent.sandbox.processes import Sandbox
from headrace.agent.sandbox.repository import Repository
from headrace.agent.skeletons import read_library
from headrace.core.errors import LoadError
from headrace.feedback.report import Finding, Report
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from headrace.service.model_files import find_model
from headrace.weights.folder import ModelFolder

log = logging.getLogger(__name__)

MAX_RECORDED_FINDINGS = 12
BUILD_TOOLS = ("git", "c++", "cmake", "ninja")


@dataclass(frozen=True)
class RunContext:
    """Where a run takes place."""

    folder: Path  # The run's output folder.
    checkout: Path | None  # The git checkout that Headrace is installed from, if there is one.
    environment: Mapping[str, str]  # The operator's environment variables. The sandbox passes on only a few.


class OptimizationRun:
    def __init__(self, target: Target, objective: Objective, context: RunContext, record: RunRecord) -> None:
        self.target = target
        self.objective = objective
        self.record = record
        self.folder = context.folder.resolve()
        self.skeleton_folder = objective.skeletons or self.folder / "skeletons"
        self.library = read_library(self.skeleton_folder)
        self.skipped: dict[str, str] = {}  # What this run has to do without, and why. The report shows these.
        self._latest_traces: dict[object, dict[str, Report]] = {}
        if record.entries:
            self._check_can_resume()

        model = find_model(target.name, target.options.revision)
        config = Architecture.read(model.path).config
        sandbox = self._open_sandbox(model, context.environment)
        self.repository = self._open_repository(context.checkout, sandbox.search_path)
        if not record.entries:
            start = RunState(commit=self._commit_initial_source(context.checkout))
            record.add(OpeningEntry(target=_describe_target(target), terms=objective.terms, start=start))

        # The sandbox has no hub cache, so it gets the model's path. A drill is already part of the source.
        model_path = model.shards()[0] if model.gguf else model.path.resolve()
        sandboxed_target = replace(target, name=str(model_path), drill=None)
        self.builder = Builder(self.folder / "work", sandboxed_target, sandbox, self.repository)
        self.judge = Judge(self.builder, objective, config.vocab_size)

    @staticmethod
    @contextlib.contextmanager
    def open(target: Target, objective: Objective, context: RunContext) -> Iterator["OptimizationRun"]:
        """Start a new run, or resume the one that the folder holds."""
        for measure in objective.measures.values():
            measure.workload.conversations()  # This reports a bad trace file before any slow work begins.
        with contextlib.closing(RunRecord(context.folder)) as record:
            run = OptimizationRun(target, objective, context, record)
            run.write_results()
            yield run

    def _check_can_resume(self) -> None:
        opening = self.record.opening
        if opening.target != _describe_target(self.target):
            other = opening.target
        elif opening.terms != self.objective.terms:
            other = "another objective"
        else:
            return
        raise LoadError(f"{self.folder} holds a run of {other}; repeat that to resume it, or give another --output")

    def _open_sandbox(self, model: ModelFolder, environment: Mapping[str, str]) -> Sandbox:
        scratch = self.folder / "work" / "children"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        readable = [self.folder / "work", model.path]
        if model.gguf:
            readable += model.shards()  # Their folder may be one such as Downloads, and stays hidden.
        else:
            # In the hub cache, a model's files are symbolic links into another folder, which must be readable too.
            readable += {path.resolve().parent for path in (*model.shards(), *model.path.iterdir())}
        readable += [each.workload.trace for each in self.objective.measures.values() if each.workload.trace]
        sandbox = Sandbox(scratch, readable, environment)
        sandbox.timeout = self.timeout
        if not sandbox.is_isolated:
            self._skip("isolation", f"candidates can reach the network and your files ({sandbox.isolation_error})")
        return sandbox

    def _open_repository(self, checkout: Path | None, search_path: str) -> Repository | None:
        """Return the run's git repository, or None if this run can change only settings."""
        missing = [tool for tool in BUILD_TOOLS if not shutil.which(tool, path=search_path)]
        if self.record.entries:
            can_edit_code = bool(self.record.opening.start.commit)
            if can_edit_code and missing:
                raise LoadError(f"this run has changed code, and {missing[0]} is no longer installed")
        else:
            can_edit_code = bool(checkout and self.objective.changes.code and not missing)
        if can_edit_code:
            return Repository(self.folder / "source.git", shutil.which("git", path=search_path) or "git")

        if not self.objective.changes.code:
            reason = "the objective allows none"
        elif not checkout:
            reason = "Headrace is installed without a checkout"
        elif missing:
            reason = f"{missing[0]} is not installed"
        else:
            reason = "the run began without them"
        if self.target.drill:
            raise LoadError(f"a drill needs changes to the code, and {reason}")
        self._skip("changes to code", f"{reason}, so only settings are tuned")
        return None

    def _commit_initial_source(self, checkout: Path | None) -> str | None:
        """Copy the checkout into the run's repository, inject the drill if there is one, and return the commit."""
        if not self.repository or not checkout:
            return None
        commit = self.repository.initialize(checkout)
        drill = self.target.drill
        if not drill:
            return commit
        read = partial(self.repository.read, commit)
        return self.repository.commit(commit, apply_edits(drill_edits(drill, read), read), f"Inject {drill}")

    def _skip(self, feature: str, reason: str) -> None:
        self.skipped[feature] = reason
        log.warning("No %s: %s", feature, reason)

    @property
    def seconds_left(self) -> float:
        return 60 * self.objective.budget.minutes - self.record.seconds

    def timeout(self) -> float:
        """Return the seconds that a child process or a request may take now. Raises if the time budget is spent."""
        seconds_left = self.seconds_left
        if seconds_left <= 0:
            raise BudgetExhaustedError(f"the budget of {self.objective.budget.minutes:g} minutes is spent")
        return min(seconds_left, self.objective.budget.child_seconds)

    def check_budget(self) -> None:
        """Raise BudgetExhaustedError if the time budget is spent."""
        self.timeout()

    def read(self, path: str) -> str:
        """Return the text of a source file in the best state so far."""
        commit = self.record.best.commit
        if not self.repository or not commit:
            raise RejectedError("this run changes settings only")
        return self.repository.read(commit, path)

    def trace(self, build: Build) -> dict[str, Report]:
        """Return a build's trace under each workload. The latest build's traces are kept, and not taken again."""
        if build.key not in self._latest_traces:
            measures = self.objective.measures.items()
            traces = {name: self.builder.run_instrument(build, "trace", measure.flags) for name, measure in measures}
            self._latest_traces = {build.key: traces}
        return self._latest_traces[build.key]

    def merge_findings(self, traces: Mapping[str, Report]) -> list[Finding]:
        """Return the first finding of each workload's trace, then the second of each, and so on."""
        by_workload = []
        for name, report in traces.items():
            qualify = self.objective.measures[name].qualify
            by_workload.append([each.model_copy(update={"title": qualify(each.title)}) for each in report.findings])
        return [finding for finding in chain.from_iterable(zip_longest(*by_workload)) if finding]

    def observe(self) -> list[Finding]:
        """Return the best state's findings: from `trace` for a speed run, and `check`'s alarms for a repair.

        Each state is observed only once, because the record keeps its findings.
        """
        best = self.record.best
        findings = self.record.findings(best)
        if findings is None:
            log.info("Observing")
            findings = self._collect_findings(best)[:MAX_RECORDED_FINDINGS]
            self.record.add(ObservationEntry(state=best, findings=findings))
        return findings

    def _collect_findings(self, state: RunState) -> list[Finding]:
        try:
            build = self.builder.build(state)
            if self.objective.goal == "speed":
                return self.merge_findings(self.trace(build))
            return self.builder.run_instrument(build, "check").alarms
        except RejectedError as error:
            self.check_budget()  # A child that was stopped because the budget ran out has not failed.
            if self.objective.goal == "speed":
                raise LoadError(f"{self.target.with_settings(state.settings)} does not run: {error}") from error
            crash = Finding(
                severity="alarm",
                kind="crash",
                title="The check does not finish",
                evidence=str(error),
                limits="",
                next=self.target.command("check"),
            )
            return [crash]

    @property
    def is_repaired(self) -> bool:
        """Whether this is a repair run with nothing left to do: a fix was accepted, or `check` raised no alarm."""
        return self.objective.goal == "repair" and bool(self.record.accepted() or not self.observe())

    def attempt(
        self,
        hypothesis: str,
        change: ProposedChange,
        op: str | None = None,
        skeleton: str | None = None,
        parameters: Mapping[str, int] = {},
    ) -> VerdictEntry:
        """Have the judge evaluate a change. An accepted change becomes the best state; any other is only recorded."""
        self.check_budget()
        faults = self.observe() if self.objective.goal == "repair" else []
        attempt = AttemptEntry(
            number=self.record.next_number,
            hypothesis=hypothesis,
            op=op,
            skeleton=skeleton,
            parameters=dict(parameters),
            parent=self.record.best,
            change=change,
        )
        self.record.add(attempt)
        log.info("%d. %s", attempt.number, hypothesis)
        verdict = self.judge.evaluate(attempt, faults)
        self.record.add(verdict)
        log.info("%s", results.describe_verdict(op, verdict, self.objective))
        self.write_results()
        return verdict

    def finish(self) -> Report:
        self.record.add(SpendingEntry())  # Every entry is stamped with the time spent, so this records the total.
        return self.write_results()

    def write_results(self) -> Report:
        """Bring the settings, patches, skeletons and report in the output folder up to date with the record."""
        new_skeletons = results.write_skeletons(self.record, self.objective, self.target, self.skeleton_folder)
        if new_skeletons:
            self.library = read_library(self.skeleton_folder)
        return results.write_results(self.record, self.objective, self.target, self.folder, self.skipped)


def _describe_target(target: Target) -> str:
    """Return the model, flags and drill as the record stores them. A resumed run must give the same string."""
    description = str(replace(target, name=target.absolute_name))
    if target.drill:
        description += f" with the drill {target.drill}"
    return description
