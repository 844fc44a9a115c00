"""Follows the trace's findings to the skeletons that they retrieve: first their settings, then their parameters."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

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

FAILURES_TO_GO_LAST = 4  # in a row, of one skeleton's parameters
RANDOM_TRIALS = 3  # before the search trusts its model
MOST_DRAWS = 50  # for a point that has not been tried

Leads = dict[str, tuple[int, Finding]]  # each skeleton's first finding, and its rank


@dataclass(frozen=True)
class _Idea:
    skeleton: str
    finding: Finding
    change: ProposedChange
    parameters: dict[str, int] = field(default_factory=dict)


def run(lab: OptimizationRun, seed: int = 0) -> None:
    """It keeps nothing of its own, so a resumed run goes on where it was."""
    if lab.objective.goal == "repair":
        if not lab.is_mended:
            raise LoadError("a repair needs a model to write it: give --endpoint, or use `headrace mcp`")
        return
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    while idea := next(_ideas(lab, seed), None):
        values = ", ".join(f"{name} = {value}" for name, value in (idea.parameters or idea.change.settings).items())
        hypothesis = f"{lab.library[idea.skeleton].title} ({values}), for {idea.finding.title.partition(':')[0]}"
        is_alone = idea.finding.kind == "op" and "--op" in idea.finding.next  # or it has no benchmark of its own
        lab.attempt(
            hypothesis, idea.change, idea.finding.place.op if is_alone else None, idea.skeleton, idea.parameters
        )


def _ideas(lab: OptimizationRun, seed: int) -> Iterator[_Idea]:
    leads: Leads = {}
    for rank, finding in enumerate(lab.observe(), 1):
        # Of one finding's skeletons, the one that has gained the most elsewhere goes first.
        for name in sorted(retrieve(lab.library, finding), key=lambda name: -lab.library[name].evidence.gain[0]):
            leads.setdefault(name, (rank, finding))
    now = _resolved(lab.target.with_settings(lab.record.best.settings).options)
    yield from _settings(lab, leads, now)
    if lab.repository and now["backend"] == "native":
        yield from _parameters(lab, leads, seed)


def _settings(lab: OptimizationRun, leads: Leads, now: dict[str, object]) -> Iterator[_Idea]:
    for name, (_, finding) in leads.items():
        wanted = lab.library[name].own_settings
        change = ProposedChange(settings={key: value for key, value in wanted.items() if now.get(key) != value})
        is_new = all(attempt.change != change for attempt, _ in lab.record.judged())
        if change and is_new and change.settings.keys() <= set(lab.objective.changes.settings):
            yield _Idea(name, finding, change)


def _parameters(lab: OptimizationRun, leads: Leads, seed: int) -> Iterator[_Idea]:
    """A skeleton falls back in the order with each failure, and drops out when the search finds no new point."""
    trials = {name: [(a, v) for a, v in lab.record.judged() if a.skeleton == name and a.parameters] for name in leads}
    failures = {name: _failures(own) for name, own in trials.items()}
    order = {name: (n >= FAILURES_TO_GO_LAST, leads[name][0] * (1 + n) ** 2) for name, n in failures.items()}
    for name in sorted(leads, key=order.__getitem__):
        skeleton = lab.library[name]
        is_closed = any(lab.objective.changes.refusal(each.file) for each in skeleton.parameters.values())
        if not skeleton.parameters or is_closed:
            continue
        with contextlib.suppress(RejectedError):  # the source no longer has such a constant
            if point := _search(lab, name, trials[name], seed):
                yield _Idea(name, leads[name][1], ProposedChange(edits=skeleton.edits_for(point, lab.read)), point)


def _resolved(options: Options) -> dict[str, object]:
    """With what `auto` comes to."""
    settings = dict(options) | dict(threads=options.threads or max(1, usable_threads() // options.ranks))
    settings |= dict(kv_cache_dtype=options.dtype) if options.kv_cache_dtype == "auto" else {}
    return settings | (dict(backend="native") if (options.backend, options.device) == ("auto", "cpu") else {})


def _failures(trials: list[tuple[AttemptEntry, VerdictEntry]]) -> int:
    return next((count for count, (_, verdict) in enumerate(reversed(trials)) if verdict.accepted), len(trials))


def _search(
    lab: OptimizationRun, name: str, trials: list[tuple[AttemptEntry, VerdictEntry]], seed: int
) -> dict[str, int] | None:
    """The next point, by a tree-structured Parzen estimator over what the record holds."""
    skeleton, scale = lab.library[name], 1.0
    choices = {key: each.values for key, each in skeleton.parameters.items()}
    space: dict[str, BaseDistribution] = {key: IntDistribution(0, len(values) - 1) for key, values in choices.items()}
    known = []
    for attempt, verdict in trials:
        known.append((attempt.parameters, scale * (verdict.op_gain or verdict.gain or 0.5)))
        scale = known[-1][1] if verdict.accepted else scale  # gains are over the parent, which has then moved
    known.append((skeleton.values_in(lab.read), scale))
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=1000 * seed + len(trials))
    study = optuna.create_study(direction="maximize", sampler=sampler)
    for point, gain in known:
        if all(point.get(key) in values for key, values in choices.items()):
            indices = {key: values.index(point[key]) for key, values in choices.items()}
            study.add_trial(optuna.create_trial(params=indices, distributions=space, value=math.log(gain)))
    for _ in range(MOST_DRAWS):
        point = {key: choices[key][index] for key, index in study.ask(space).params.items()}
        if all(point != earlier for earlier, _ in known):
            return point
    return None
