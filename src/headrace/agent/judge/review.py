"""What in a change deserves a person's attention, whatever the judge found."""

import re

from headrace.agent.change import ProposedChange
from headrace.agent.objective import FORMATS

_CONCURRENT_FILES = re.compile(r"native/pool\.|/(parallel|ranks)\.h|/(comm|ranks|cluster)/|/engine/thread\.py")
_CONCURRENT_WORDS = re.compile(r"atomic|mutex|[Tt]hread|Lock|async|await|Queue|run_tasks|for_each")
_NUMERIC_FILES = re.compile(r"native/(isa|kernels)/|/(ops|layers|models|weights|ranks)/")


def review(change: ProposedChange, patch: str, has_same_bits: bool) -> list[str]:
    paths = {edit.path for edit in change.edits}
    lines = [line for line in patch.splitlines() if line.startswith(("+", "-"))]
    notes = []
    if formats := [name for name in FORMATS if name in change.settings]:
        notes.append(f"numerics: it changes {', '.join(formats)}")
    elif not has_same_bits:
        notes.append("numerics: the outputs' bits change" + ", so raise STATE_VERSION with it" * bool(paths))
    elif any(map(_NUMERIC_FILES.search, paths)):
        notes.append("numerics: it edits arithmetic, though every timed output kept its bits")
    if any(map(_CONCURRENT_FILES.search, paths)) or any(map(_CONCURRENT_WORDS.search, lines)):
        notes.append("concurrency: it touches how work is shared out, and no run proves that free of races")
    return notes
