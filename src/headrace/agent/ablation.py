"""A skeleton's evidence, run again: the server as it is, against the server without that one technique."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import get_args

from headrace.agent.change import RunState
from headrace.agent.judge.interleaved import InterleavedBenchmark
from headrace.agent.objective import AllowedChanges, Objective, Setting
from headrace.agent.optimization import OptimizationRun, RunContext
from headrace.agent.skeletons import read_library
from headrace.core.errors import LoadError
from headrace.feedback.bench.comparison import CONFIDENCE, CONTROL, A, B, Comparison
from headrace.feedback.report import Finding, Report
from headrace.feedback.target import Target
from headrace.feedback.units import direction

ROUNDS = 6


def ablate(target: Target, name: str, objective: Objective, premises: RunContext) -> Report:
    library = read_library(objective.skeletons or premises.folder / "skeletons")
    if not (skeleton := library.get(name)):
        raise LoadError(f"there is no skeleton {name!r}; there are {', '.join(library)}")
    evidence, changes = skeleton.evidence, AllowedChanges(settings=list(get_args(Setting)))
    objective = Objective(metric=evidence.metric, workload=evidence.workload, changes=changes, budget=objective.budget)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lab = stack.enter_context(OptimizationRun.open(target, objective, replace(premises, folder=folder)))
        whole = RunState(settings=skeleton.own_settings, commit=lab.record.best.commit)
        without = lab.judge.state_after(whole, skeleton.removal(lab.read), f"Without {name}")[0]
        race = InterleavedBenchmark(stack, lab.workshop.sandbox, objective, lab.judge.vocabulary)
        race.enter({key: lab.workshop.build(state) for key, state in ((A, without), (CONTROL, without), (B, whole))})
        for _ in range(ROUNDS):
            race.run()
        result = race.comparison()
    report = Report(command="optimize", target=str(target), setup={A: f"without {name}", B: "with it"})
    # A race's scores are the reciprocals of a latency, and the table has the measure itself, as bench's does.
    sign = direction(objective.column)
    measured = {key: [score**sign for score in race.scores(key)] for key in race.servers}
    report.tables["comparisons"] = [Comparison.of(measured, higher_is_better=sign > 0).row(evidence.metric)]
    report.findings = [
        Finding(
            severity="note",
            kind=result.kind,
            title=f"{skeleton.title}: {evidence.metric} is {result.ratio} times as good with it",
            evidence=f"That is a {CONFIDENCE:.0%} interval over {ROUNDS} rounds. The library has "
            f"{evidence.gain[0]:.2f}, for {evidence.model} on {evidence.machine}.",
            limits="It holds for this workload on this machine, beside all the other techniques.",
            next=target.command("optimize"),
        )
    ]
    return report
