import contextlib
import os
from pathlib import Path

import pytest

from headrace.agent.objective import Objective
from headrace.agent.optimization import OptimizationRun, RunContext
from headrace.agent.record import ObservationEntry, VerdictEntry
from headrace.agent.sandbox.repository import find_checkout
from headrace.core.options import Options
from headrace.feedback.report import Finding, Place
from headrace.feedback.target import Target
from standins import TOY


@pytest.fixture
def open_lab(tmp_path):
    with contextlib.ExitStack() as stack:

        def open_it(options=Options(), checkout=find_checkout(), drill=None, **objective):  # noqa: B008
            stack.close()
            premises = RunContext(Path(tmp_path, "run"), checkout, os.environ)
            return stack.enter_context(
                OptimizationRun.open(Target(str(TOY), options, drill), Objective(**objective), premises)
            )

        yield open_it


@pytest.fixture
def on_paper():
    """Gives a lab made-up findings, and a judge that times nothing: `speed` scores a state's settings and source."""

    def arrange(lab, speed, ops=("linear",)):
        def observe():
            if lab.record.findings(best := lab.record.best) is None:
                words = dict(severity="note", kind="op", evidence="", limits="", next="bench --op")
                findings = [Finding(title=f"{op}: slow", place=Place(op=op), **words) for op in ops]
                lab.record.add(ObservationEntry(state=best, findings=findings))
            return lab.record.findings(best)

        def score(state):
            return speed(
                lab.target.with_settings(state.settings).options, lambda p: lab.repository.read(state.commit, p)
            )

        def rule(attempt, faults):
            state = lab.judge.state_after(attempt.parent, attempt.change, attempt.hypothesis)[0]
            gain = score(state) / score(attempt.parent)
            patch = lab.repository.patch(attempt.parent.commit, state.commit) if lab.repository else ""
            figures = dict(gain=gain, interval=(gain, gain), before={"tokens_per_second": score(attempt.parent)})
            words = dict(stage="race", reason="on paper", patch=patch)
            return VerdictEntry(number=attempt.number, accepted=gain > 1, state=state, **words, **figures)

        lab.observe, lab.judge.rule = observe, rule
        return lab

    return arrange
