"""The stages of a judgement, the cheapest first. This code runs in the loop's process, which no candidate enters."""

import ast
import contextlib
import filecmp
import logging
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from headrace.agent.change import ProposedChange, RejectedError, RunState, apply_edits
from headrace.agent.judge import duel
from headrace.agent.judge.coverage import Lines, changed_lines, verify_coverage
from headrace.agent.judge.interleaved import MOST_ROUNDS, InterleavedBenchmark, rounds_to_confirm
from headrace.agent.judge.reference_model import ReferenceModel
from headrace.agent.judge.review import review
from headrace.agent.judge.roofline import least_seconds
from headrace.agent.objective import Objective
from headrace.agent.record import AttemptEntry, VerdictEntry
from headrace.agent.sandbox.builds import LIBRARY, Build, Builder
from headrace.agent.sandbox.repository import MOST_FILE_BYTES, source_path
from headrace.core.errors import LoadError
from headrace.feedback import units
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B
from headrace.feedback.bench.load import resend_alone, send_workload
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.report import Finding, Report

log = logging.getLogger(__name__)

LEAST_GAIN = 1.02  # on the first rounds or on an op alone, to be worth more of them
PLAIN_GAIN = 1.3  # either way, for one round to be enough to go by
SCREEN_ROUNDS = 3
MOST_ERROR_GROWTH = 1.5  # two honest ways of rounding differ by less
LEAST_ERROR = 1e-4
CHECKED = "ops,splits"  # the others load the model again, and the referee stands in for them


class Judge:
    def __init__(self, workshop: Builder, objective: Objective, vocabulary: int) -> None:
        self.workshop, self.objective, self.vocabulary = workshop, objective, vocabulary

    @cached_property
    def referee(self) -> ReferenceModel:
        """For a repair the back end is in doubt, so it runs on the reference ops."""
        target = self.workshop.target
        settings = target.options.on_one_rank.model_dump() | dict(threads=None, speculate="off", kv_cache_dtype="auto")
        settings |= dict(backend="torch", dtype="float32") if self.objective.goal == "repair" else dict(backend="auto")
        try:
            return ReferenceModel(CheckedModel(target.with_settings(settings | dict(quantization="none")), {}))
        except LoadError as error:
            log.warning("The referee keeps the start's formats, since unquantised %s", error)
            return ReferenceModel(CheckedModel(target.with_settings(settings | dict(dtype=target.options.dtype)), {}))

    def state_after(self, parent: RunState, change: ProposedChange, message: str) -> tuple[RunState, Lines]:
        """If the objective allows the change. Also returns the lines that it changes."""
        repository = self.workshop.repository
        if forbidden := change.settings.keys() - set(self.objective.changes.settings):
            raise RejectedError(f"the objective does not allow changes to the setting {min(forbidden)}")
        settings, commit, lines = parent.settings | change.settings, parent.commit, Lines()
        if change.edits:
            if not repository or not commit:
                raise RejectedError("this run changes settings only")
            for path, text in (texts := apply_edits(change.edits, partial(repository.read, commit))).items():
                if refusal := self.objective.changes.refusal(source_path(path)):
                    raise RejectedError(refusal)
                if path != source_path(path) or len(text) > MOST_FILE_BYTES or not path.endswith((".py", ".h", ".cpp")):
                    raise RejectedError(
                        f"{path} must be a Python or C++ file of at most {MOST_FILE_BYTES:,} characters"
                    )
                try:
                    ast.parse(text if path.endswith(".py") else "")
                except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                    raise RejectedError(f"{path} is not Python: {error}") from error
                lines |= changed_lines(path, repository.read(commit, path), text)
            commit = repository.commit(commit, texts, message)
        return RunState(settings=settings, commit=commit), lines

    def rule(self, attempt: AttemptEntry, faults: list[Finding]) -> VerdictEntry:
        """`faults` are what a repair is to mend."""
        with contextlib.ExitStack() as stack:
            hearing = _Evaluation(self, attempt, stack)
            stages = hearing.for_speed() if self.objective.goal == "speed" else hearing.for_repair(faults)
            for stage, hear in stages.items():
                log.info("  %s", stage)
                try:
                    hear()
                except RejectedError as error:
                    self.workshop.sandbox.patience()  # if it was the budget that stopped a child, that is no verdict
                    hearing.found.reason = str(error)
                    return VerdictEntry(number=attempt.number, stage=stage, **vars(hearing.found))
            return VerdictEntry(number=attempt.number, accepted=True, stage=stage, **vars(hearing.found))


@dataclass
class _Found:
    """The fields of a `Verdict` that the stages fill in."""

    reason: str = ""
    state: RunState | None = None
    patch: str = ""
    review: list[str] = field(default_factory=list)
    op_gain: float | None = None
    gain: float | None = None
    interval: tuple[float, float] | None = None
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)


class _Evaluation:
    """Of one attempt. Each stage raises RefusedError, or notes what it found."""

    best: Build
    candidate: Build
    lines: Lines

    def __init__(self, judge: Judge, attempt: AttemptEntry, stack: contextlib.ExitStack) -> None:
        self.judge, self.attempt, self.objective, self.workshop = judge, attempt, judge.objective, judge.workshop
        self.race = InterleavedBenchmark(stack, judge.workshop.sandbox, judge.objective, judge.vocabulary)
        self.found = _Found()
        self.has_same_bits = True

    def for_speed(self) -> dict[str, Callable[[], None]]:
        attempt, edits = self.attempt, self.attempt.change.edits
        is_new_code = attempt.is_new_code
        is_one_kernel = bool(attempt.op and edits) and all(edit.path.startswith("native/") for edit in edits)
        check = partial(self.check, "--op", attempt.op) if attempt.op else partial(self.check, "--only", "ops")
        stages: list[tuple[str, Callable[[], None], bool]] = [
            ("rules", self.rules, True),
            ("build", self.build, True),
            ("check", check, is_new_code),
            ("op", self.time_the_op, is_one_kernel and not attempt.change.settings),
            ("ran", self.ran, is_new_code),
            ("start", lambda: self.race.enter({A: self.best, B: self.candidate}), True),
            ("first rounds", self.screen, True),
            ("outputs", self.outputs, is_new_code),
            ("first look", self.first_look, True),
            ("race", self.confirm, True),
            ("timed outputs", self.outputs, True),
            ("whole check", partial(self.check, "--only", CHECKED), is_new_code),
            ("limits", self.limits, True),
        ]
        return {name: hear for name, hear, applies in stages if applies}

    def for_repair(self, faults: list[Finding]) -> dict[str, Callable[[], None]]:
        stages: dict[str, Callable[[], None]] = dict(rules=self.rules, build=self.build, check=self.check)
        stages |= dict(ran=self.ran) if self.attempt.change.edits else {}
        if any(fault.kind in ("model", "weight") for fault in faults):
            self.found.review.append("unproven: the referee shares this fault, so only the candidate's check says so")
        else:
            stages["outputs"] = self.outputs_alone
        return stages | {"limits": self.mended}

    def rules(self) -> None:
        parent, repository = self.attempt.parent, self.workshop.repository
        state, self.lines = self.judge.state_after(parent, self.attempt.change, self.attempt.hypothesis)
        self.found.state = state
        if repository and parent.commit and state.commit:
            self.found.patch = repository.patch(parent.commit, state.commit)

    def build(self) -> None:
        assert self.found.state
        self.best = best = self.workshop.build(self.attempt.parent)
        self.candidate = candidate = self.workshop.build(self.found.state)
        if best.tree and candidate.tree and filecmp.cmp(best.tree / LIBRARY, candidate.tree / LIBRARY, shallow=False):
            self.lines = {(path, line) for path, line in self.lines if path.endswith(".py")}
        if not self.lines and (self.attempt.change.edits or best.target == candidate.target):
            raise RejectedError("it changes nothing that could run on this machine")

    def check(self, *flags: object) -> None:
        report = self.workshop.instrument(self.candidate, "check", flags)
        if report.alarms:
            raise RejectedError(f"{report.alarms[0].title} ({report.alarms[0].place}). {report.alarms[0].evidence}")

    def time_the_op(self) -> None:
        assert self.best.tree
        target, scenario = self.candidate.target, Scenario(workload=self.objective.workload)
        texts = (each.model_dump_json(exclude_unset=True) for each in (target.options, scenario))
        command = [self.candidate.python, "-P", "-m", duel.__name__, target.name, *texts, self.attempt.op]
        report = self.workshop.report_of([*command, self.best.tree / LIBRARY], self.candidate)
        self.found.op_gain = gain = _op_gain(report)
        if gain < LEAST_GAIN:
            raise RejectedError(f"alone, {self.attempt.op} runs at {gain:.3f} times its speed")

    def ran(self) -> None:
        workload = self.objective.workload
        load = partial(send_workload, workload=workload, conversations=workload.conversations(), salt="witness")
        self.found.review += verify_coverage(self.workshop, self.candidate, self.lines, self.judge.vocabulary, load)

    def screen(self) -> None:
        for _ in range(SCREEN_ROUNDS):
            self.race.run()
            self.found.gain = gain = statistics.geometric_mean(self.race.gains())
            if not 1 / PLAIN_GAIN < gain < PLAIN_GAIN:
                break
        self._note_figures()

    def first_look(self) -> None:
        if (gain := self.found.gain or 0) < LEAST_GAIN:
            raise RejectedError(f"{self.objective.metric} is {gain:.3f} times as good")

    def confirm(self) -> None:
        """On rounds of its own: those that made it look promising would flatter it."""
        race, rounds = self.race, rounds_to_confirm(self.race.gains())
        race.enter({CONTROL: self.best})
        # It may win at two points alone, each with a one-sided error of half a percent. It may lose at any.
        for done in range(1, MOST_ROUNDS + 1):
            race.run()
            if done < SCREEN_ROUNDS:
                continue
            result = race.comparison()
            if done == rounds and result.verdict == "B is better":
                break
            if result.ratio.mean < LEAST_GAIN and done < MOST_ROUNDS:
                self.found.gain = result.ratio.mean
                raise RejectedError(
                    f"{self.objective.metric} is {result.ratio.mean:.3f} times as good, over {done} rounds"
                )
        self._note_figures()
        self.found.gain, self.found.interval = result.ratio.mean, (result.ratio.low, result.ratio.high)
        self.found.reason = reason = (
            f"{self.objective.metric} is {result.ratio} times as good, as a {CONFIDENCE:.0%} interval over {done} "
            f"rounds; a second copy of the best is {result.control.mean:.3f} times the first"
        )
        if result.verdict != "B is better":
            raise RejectedError(f"no gain outside the noise: {reason}")

    def outputs(self) -> None:
        """Of the rounds that were timed. Where their bits are the best's, they are as right as it is."""
        race, options = self.race, self.candidate.target.options
        fastest = min(each.figures["seconds"] or 0 for each in race.rounds[B])
        if fastest < (least := self._least_seconds):
            raise RejectedError(
                f"it is beyond the roofline: a round took {units.seconds(fastest)}, and needs {units.seconds(least)}"
            )
        replies, referee = race.replies(B), self.judge.referee
        if replies != race.replies(A):
            self._weigh_accuracy()
        with race.servers[B].turn() as server:
            referee.probe(server)
            promises = (
                options.backend in ("auto", "native") and options.device == "cpu" and options.context_parallel_size == 1
            )
            if promises and (reply := random.choice(replies)) != resend_alone(server, reply):
                raise RejectedError("a request alone does not get the same tokens and bits as it did in the race")

    @cached_property
    def _least_seconds(self) -> float:
        return least_seconds(self.candidate.target, self.objective.workload)

    def _weigh_accuracy(self) -> None:
        referee, is_new_code = self.judge.referee, self.attempt.is_new_code
        limit = self.objective.limits.most_kl(self.candidate.target.options, is_new_code)
        self.has_same_bits, got = False, referee.read(self.race.replies(B))
        self.found.after["kl"] = got.kl
        if got.kl <= limit and not is_new_code:
            return
        before = referee.read(self.race.replies(A))
        if got.kl > (most := max(limit, MOST_ERROR_GROWTH * before.kl)):
            raise RejectedError(f"its mean KL from the unquantised model is {got.kl:.4f}, and the limit {most:.4f}")
        if is_new_code and got.typical_error > MOST_ERROR_GROWTH * before.typical_error + LEAST_ERROR:
            raise RejectedError(
                f"it lowers the precision: log-probabilities are typically off by {got.typical_error:.1e}, "
                f"where the best's are by {before.typical_error:.1e}. Only a setting may trade precision"
            )

    def outputs_alone(self) -> None:
        self.race.enter({B: self.candidate})
        self.race.run()
        self.found.after = self.race.medians(B) | {"kl": self.judge.referee.read(self.race.replies(B)).kl}
        with self.race.servers[B].turn() as server:
            self.judge.referee.probe(server)

    def mended(self) -> None:
        self.has_same_bits, self.found.reason = False, "check raises no alarm"
        self.limits()

    def limits(self) -> None:
        """One that the best breaks too may be broken, by no more."""
        before, after = self.found.before, self.found.after
        limits = self.objective.limits
        for column, most in (limits.by_column | ({"kl": limits.kl} if limits.kl and not before else {})).items():
            if after.get(column, 0) > max(most, before.get(column, 0)):
                figures = [units.cell(column, value) for value in (after[column], most)]
                raise RejectedError(f"its {units.heading(column)} is {figures[0]}, and the limit {figures[1]}")
        self.found.review[:0] = review(self.attempt.change, self.found.patch, self.has_same_bits)

    def _note_figures(self) -> None:
        self.found.before, self.found.after = self.race.medians(A), self.race.medians(B)


def _op_gain(report: Report) -> float:
    """Over the workload's calls of it."""
    rows: list[dict[str, Any]] = report.tables["op_times"]
    times = [(row["calls"] * row["a_seconds"], row["b_over_a"]) for row in rows]
    return float(sum(time for time, _ in times) / sum(time * ratio for time, ratio in times))
