"""The default proposer, which needs no LLM and writes no code.

It retrieves the skeletons that match the trace's findings, tries their settings, and then searches their tuning
parameters with Optuna. Parameters that each gained too little are tried together.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import optuna
from optuna.distributions import BaseDistribution, IntDistribution

from headrace.agent.change import ProposedChange, RejectedError
from headrace.agent.optimization import OptimizationRun
from headrace.agent.record import AttemptEntry, VerdictEntry
from headrace.agent.skeletons import retrieve
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.feedback.report import Finding

FAILURES_TO_GO_LAST = 4  # After this many rejections in a row, a skeleton's parameters are searched after all others.
RANDOM_TRIALS = 3  # Optuna samples this many points at random before it uses its model of the gains.
MAX_SAMPLES = 50  # The search of a skeleton ends when this many samples are all points that have been tried.
FAILED_GAIN = 0.5  # The gain that Optuna is told for a point that was rejected before it was timed.

History = list[tuple[AttemptEntry, VerdictEntry]]


@dataclass(frozen=True)
class _SkeletonMatch:
    """The most important finding that retrieves a skeleton."""

    finding: Finding
    priority: int  # The finding's position in the trace's report, from 1.


@dataclass(frozen=True)
class _Proposal:
    skeleton: str
    finding: Finding
    change: ProposedChange
    parameters: dict[str, int] = field(default_factory=dict)


def run(optimization: OptimizationRun, seed: int = 0) -> None:
    """Attempt proposals until none is left. Each is derived from the record alone, so a resumed run just continues."""
    if optimization.objective.goal == "repair":
        if not optimization.is_repaired:
            raise LoadError("a repair needs a model to write it: give --endpoint, or use `headrace mcp`")
        return
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    while True:
        if _attempt_small_gains(optimization):
            continue
        proposal = next(_proposals(optimization, seed), None)
        if proposal is None:
            return
        finding = proposal.finding
        values = proposal.parameters or proposal.change.settings
        assignments = ", ".join(f"{name} = {value}" for name, value in values.items())
        title = optimization.library[proposal.skeleton].title
        # The judge times the op alone if the attempt names one, and not every op has such a benchmark.
        has_op_benchmark = finding.kind == "op" and "--op" in finding.next
        optimization.attempt(
            hypothesis=f"{title} ({assignments}), for {finding.title.partition(':')[0]}",
            change=proposal.change,
            op=finding.place.op if has_op_benchmark else None,
            skeleton=proposal.skeleton,
            parameters=proposal.parameters,
        )


def _attempt_small_gains(optimization: OptimizationRun) -> bool:
    """Attempt each skeleton's best small gain on this state together, if there are several. Returns whether it did."""
    record = optimization.record
    by_skeleton = {}
    for attempt, _ in sorted(record.small_gains(), key=lambda judged: judged[1].gain or 1):
        if attempt.skeleton and attempt.parameters and attempt.parent == record.best:
            by_skeleton[attempt.skeleton] = attempt
    attempts = sorted(by_skeleton.values(), key=lambda attempt: attempt.number)
    parameters = {name: value for attempt in attempts for name, value in attempt.parameters.items()}
    change = reduce(ProposedChange.followed_by, (attempt.change for attempt in attempts), ProposedChange())
    if len(attempts) < 2 or any(attempt.change == change for attempt, _ in record.judged()):
        return False
    numbers = " and ".join(str(attempt.number) for attempt in attempts)
    optimization.attempt(f"The small gains of attempts {numbers} together", change, parameters=parameters)
    return True


def _proposals(optimization: OptimizationRun, seed: int) -> Iterator[_Proposal]:
    """Yield what could be tried on the best state, the most promising first."""
    library = optimization.library
    matches: dict[str, _SkeletonMatch] = {}
    for priority, finding in enumerate(optimization.observe(), 1):
        # Among one finding's skeletons, the one with the largest recorded gain goes first.
        for name in sorted(retrieve(library, finding), key=lambda name: -library[name].evidence.gain[0]):
            matches.setdefault(name, _SkeletonMatch(finding, priority))
    current = _resolve_settings(optimization.target.with_settings(optimization.record.best.settings).options)
    yield from _setting_proposals(optimization, matches, current)
    if optimization.repository and current["backend"] == "native":
        yield from _parameter_proposals(optimization, matches, seed)


def _resolve_settings(options: Options) -> dict[str, object]:
    """Return the options with each `auto` replaced by what it means on this machine."""
    settings = dict(options)
    settings["threads"] = options.threads or max(1, usable_threads() // options.world_size)
    if options.kv_cache_dtype == "auto":
        settings["kv_cache_dtype"] = options.dtype
    if options.backend == "auto" and options.device == "cpu":
        settings["backend"] = "native"
    return settings


def _setting_proposals(
    optimization: OptimizationRun, matches: dict[str, _SkeletonMatch], current: dict[str, object]
) -> Iterator[_Proposal]:
    allowed = set(optimization.objective.changes.settings)
    for name, match in matches.items():
        wanted = optimization.library[name].resolved_settings
        change = ProposedChange(settings={key: value for key, value in wanted.items() if current.get(key) != value})
        was_tried = any(attempt.change == change for attempt, _ in optimization.record.judged())
        if change and not was_tried and change.settings.keys() <= allowed:
            yield _Proposal(name, match.finding, change)


def _parameter_proposals(
    optimization: OptimizationRun, matches: dict[str, _SkeletonMatch], seed: int
) -> Iterator[_Proposal]:
    """Each rejection moves a skeleton later in the order. It drops out when the search finds no untried point."""
    histories: dict[str, History] = {name: [] for name in matches}
    for attempt, verdict in optimization.record.judged():
        if attempt.skeleton in histories and attempt.parameters:
            histories[attempt.skeleton].append((attempt, verdict))

    def sort_key(name: str) -> tuple[bool, int]:
        failures = _count_recent_failures(histories[name])
        return failures >= FAILURES_TO_GO_LAST, matches[name].priority * (1 + failures) ** 2

    allowed = optimization.objective.changes
    for name in sorted(matches, key=sort_key):
        skeleton = optimization.library[name]
        paths = [parameter.resolved_path for parameter in skeleton.parameters.values()]
        if not paths or any(allowed.reason_to_refuse(path) for path in paths):
            continue
        # A skeleton is skipped if the source no longer defines one of its parameters.
        with contextlib.suppress(RejectedError):
            point = _suggest_point(optimization, name, histories[name], seed)
            if point:
                change = ProposedChange(edits=skeleton.edits_for(point, optimization.read))
                yield _Proposal(name, matches[name].finding, change, point)


def _count_recent_failures(history: History) -> int:
    """Return the number of rejections since the last accepted attempt."""
    failures = 0
    for _, verdict in history:
        failures = 0 if verdict.accepted else failures + 1
    return failures


def _suggest_point(optimization: OptimizationRun, name: str, history: History, seed: int) -> dict[str, int] | None:
    """Return untried values for a skeleton's parameters, from a tree-structured Parzen estimator (TPE)."""
    skeleton = optimization.library[name]
    # Each recorded gain is over the best state of its time. Multiplying by the gains that were accepted before it
    # puts them all on one scale.
    accepted_gain = 1.0
    tried = []
    for attempt, verdict in history:
        gain = accepted_gain * (verdict.op_gain or verdict.gain or FAILED_GAIN)
        tried.append((attempt.parameters, gain))
        if verdict.accepted:
            accepted_gain = gain
    tried.append((skeleton.current_values(optimization.read), accepted_gain))

    # Optuna searches indices into each parameter's list of values.
    choices = {key: parameter.values for key, parameter in skeleton.parameters.items()}
    space: dict[str, BaseDistribution] = {key: IntDistribution(0, len(values) - 1) for key, values in choices.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=1000 * seed + len(history))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for point, gain in tried:
        if all(point.get(key) in values for key, values in choices.items()):
            indices = {key: values.index(point[key]) for key, values in choices.items()}
            study.add_trial(optuna.create_trial(params=indices, distributions=space, value=math.log(gain)))
    for _ in range(MAX_SAMPLES):
        point = {key: choices[key][index] for key, index in study.ask(space).params.items()}
        if all(point != earlier for earlier, _ in tried):
            return point
    return None
