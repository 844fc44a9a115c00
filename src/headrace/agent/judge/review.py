"""Flags the parts of an accepted change that a person should review, because no test run can prove them right."""

import re

from headrace.agent.change import ProposedChange
from headrace.agent.objective import PRECISION_SETTINGS

_CONCURRENT_FILES = re.compile(
    r"native/pool\.|/(parallel|collectives)\.h|/(comm|ranks|pipeline|cluster)/"
    r"|/(engine/thread|engine/executor|cache/disk)\.py"
)
_CONCURRENT_WORDS = re.compile(r"atomic|mutex|[Tt]hread|Lock|async|await|Queue|run_tasks|for_each")
_NUMERIC_FILES = re.compile(r"native/(isa|kernels)/|/(ops|layers|models|weights|ranks)/")


def review_notes(change: ProposedChange, patch: str, outputs_are_identical: bool) -> list[str]:
    """`outputs_are_identical` says whether every timed output equalled the best state's, bit for bit."""
    paths = {edit.path for edit in change.edits}
    diff_lines = [line for line in patch.splitlines() if line.startswith(("+", "-"))]
    precision_settings = [name for name in PRECISION_SETTINGS if name in change.settings]
    notes = []
    if precision_settings:
        notes.append(f"numerics: it changes {', '.join(precision_settings)}")
    elif not outputs_are_identical and paths:
        notes.append("numerics: the outputs' bits change, so raise STATE_VERSION with it")
    elif not outputs_are_identical:
        notes.append("numerics: the outputs' bits change")
    elif any(_NUMERIC_FILES.search(path) for path in paths):
        notes.append("numerics: it edits arithmetic, though every timed output kept its bits")

    edits_concurrent_file = any(_CONCURRENT_FILES.search(path) for path in paths)
    if edits_concurrent_file or any(_CONCURRENT_WORDS.search(line) for line in diff_lines):
        notes.append("concurrency: it changes code that runs in parallel, and no run can prove that free of races")
    return notes
