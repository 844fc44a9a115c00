"""One run: its record, its workshop and its judge. This is all that a proposer can reach."""

import contextlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from headrace.agent import results
from headrace.agent.change import BudgetExhaustedError, ProposedChange, RejectedError, RunState, apply_edits
from headrace.agent.drills import drill_edits
from headrace.agent.judge.judge import Judge
from headrace.agent.objective import Objective
from headrace.agent.record import AttemptEntry, ObservationEntry, OpeningEntry, RunRecord, SpendingEntry, VerdictEntry
from headrace.agent.sandbox.builds import Builder
from headrace.agent.sandbox.processes import Sandbox
from headrace.agent.sandbox.repository import Repository
from headrace.agent.skeletons import read_library
from headrace.core.errors import LoadError
from headrace.feedback.report import Finding, Report
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from headrace.weights.folder import ModelFolder

log = logging.getLogger(__name__)

KEPT_FINDINGS = 12
TOOLS = ("git", "c++", "cmake", "ninja")


@dataclass(frozen=True)
class RunContext:
    folder: Path  # the run's own
    checkout: Path | None
    environment: Mapping[str, str]  # the operator's


class OptimizationRun:
    def __init__(self, target: Target, objective: Objective, premises: RunContext, record: RunRecord) -> None:
        self.target, self.objective, self.record = target, objective, record
        self.folder = folder = premises.folder.resolve()
        self.learned = objective.skeletons or folder / "skeletons"
        self.library = read_library(self.learned)
        self.caveats: dict[str, str] = {}
        if record.entries and (record.opening.target, record.opening.terms) != (_name_of(target), objective.terms):
            other = record.opening.target if record.opening.target != _name_of(target) else "another objective"
            raise LoadError(f"{folder} holds a run of {other}; repeat that to resume it, or give another --output")
        model = ModelFolder.find(target.name)
        config = Architecture.read(model.path).config
        # A hub snapshot's files are links to blobs beside it.
        files = [model.path, *{path.resolve().parent for path in (*model.shards(), *model.path.iterdir())}]
        shutil.rmtree(scratch := folder / "work" / "children", ignore_errors=True)
        scratch.mkdir(parents=True)
        sandbox = Sandbox(
            scratch, [folder / "work", *files, *filter(None, [objective.workload.trace])], premises.environment
        )
        sandbox.patience = self.patience
        if not sandbox.is_isolated:
            self._caution("isolation", f"candidates can reach the network and your files ({sandbox.why_not})")
        self.repository = self._open_repository(premises.checkout, sandbox.path)
        if not record.entries:
            start = RunState(commit=self._begin(premises.checkout))
            record.add(OpeningEntry(target=_name_of(target), terms=objective.terms, start=start))
        inside = replace(target, name=str(model.path.resolve()), drill=None)
        self.workshop = Builder(folder / "work", inside, sandbox, self.repository)
        self.judge = Judge(self.workshop, objective, config.vocab_size)

    @staticmethod
    @contextlib.contextmanager
    def open(target: Target, objective: Objective, premises: RunContext) -> Iterator["OptimizationRun"]:
        """A new run, or the one that the folder holds."""
        objective.workload.conversations()  # a bad trace should not have to wait
        with contextlib.closing(RunRecord(premises.folder)) as record:
            lab = OptimizationRun(target, objective, premises, record)
            lab.publish()
            yield lab

    def _open_repository(self, checkout: Path | None, path: str) -> Repository | None:
        start = self.record.opening.start if self.record.entries else None
        missing = [tool for tool in TOOLS if not shutil.which(tool, path=path)]
        if start and start.commit and missing:
            raise LoadError(f"this run has changed code, and {missing[0]} is no longer installed")
        if start.commit if start else checkout and self.objective.changes.code and not missing:
            return Repository(self.folder / "source.git", shutil.which("git", path=path) or "git")
        reason = (
            "the objective allows none" if not self.objective.changes.code
            else "Headrace is installed without a checkout" if not checkout
            else f"{missing[0]} is not installed" if missing
            else "the run began without them"
        )  # fmt: skip
        if self.target.drill:
            raise LoadError(f"a drill is planted by changes to the code, and {reason}")
        self._caution("changes to code", f"{reason}, so only settings are tuned")
        return None

    def _begin(self, checkout: Path | None) -> str | None:
        if not self.repository or not checkout:
            return None
        commit = self.repository.begin(checkout)
        if drill := self.target.drill:
            read = partial(self.repository.read, commit)
            return self.repository.commit(commit, apply_edits(drill_edits(drill, read), read), f"Plant {drill}")
        return commit

    def _caution(self, what: str, why: str) -> None:
        self.caveats[what] = why
        log.warning("No %s: %s", what, why)

    @property
    def seconds_left(self) -> float:
        return 60 * self.objective.budget.minutes - self.record.seconds

    def patience(self) -> float:
        if (left := self.seconds_left) <= 0:
            raise BudgetExhaustedError(f"the budget of {self.objective.budget.minutes:g} minutes is spent")
        return min(left, self.objective.budget.child_seconds)

    def read(self, path: str) -> str:
        """A file of the best state."""
        if not self.repository or not (commit := self.record.best.commit):
            raise RejectedError("this run changes settings only")
        return self.repository.read(commit, path)

    @property
    def workload_flags(self) -> list[str]:
        fields = self.objective.workload.model_dump(exclude_unset=True, exclude_none=True)
        return [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]

    def observe(self) -> list[Finding]:
        """Of the best state: where its time goes, or for a repair what is wrong with it."""
        if (findings := self.record.findings(best := self.record.best)) is None:
            log.info("Observing")
            try:
                build = self.workshop.build(best)
                if self.objective.goal == "speed":
                    findings = self.workshop.instrument(build, "trace", self.workload_flags).findings
                else:
                    findings = self.workshop.instrument(build, "check").alarms
            except RejectedError as error:
                self.patience()
                if self.objective.goal == "speed":
                    raise LoadError(f"{self.target.with_settings(best.settings)} does not run: {error}") from error
                words = dict(title="The check does not finish", limits="", next=self.target.command("check"))
                findings = [Finding(severity="alarm", kind="crash", evidence=str(error), **words)]  # type: ignore[arg-type]
            self.record.add(ObservationEntry(state=best, findings=(findings := findings[:KEPT_FINDINGS])))
        return findings

    @property
    def is_mended(self) -> bool:
        return self.objective.goal == "repair" and bool(self.record.accepted() or not self.observe())

    def attempt(
        self, hypothesis: str, change: ProposedChange, op: str | None = None, skeleton: str | None = None,
        parameters: Mapping[str, int] = {},
    ) -> VerdictEntry:  # fmt: skip
        """An accepted change becomes the best state. Any other leaves only its record."""
        self.patience()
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
        self.record.add(verdict := self.judge.rule(attempt, faults))
        log.info("  %s: %s", "Accepted" if verdict.accepted else "Rejected", verdict.reason)
        self.publish()
        return verdict

    def finish(self) -> Report:
        self.record.add(SpendingEntry())  # for its time
        return self.publish()

    def publish(self) -> Report:
        if results.write_skeletons(self.record, self.objective, self.target, self.learned):
            self.library = read_library(self.learned)
        return results.publish(self.record, self.objective, self.target, self.folder, self.caveats)


def _name_of(target: Target) -> str:
    return str(replace(target, name=target.absolute_name)) + (f" with the drill {target.drill}" if target.drill else "")
