"""Everything that a run has tried, one JSON object a line. docs/agent.md has the format."""

import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from headrace.agent.change import FrozenModel, ProposedChange, RunState
from headrace.core.errors import LoadError, describe_validation_error
from headrace.feedback.report import Finding, Row

FILE = "record.jsonl"


class _Entry(FrozenModel):
    seconds: float = 0  # of the budget that had been spent when it was written


class OpeningEntry(_Entry):
    kind: Literal["opening"] = "opening"
    version: Literal[1] = 1
    target: str
    terms: dict[str, Any]
    start: RunState


class ObservationEntry(_Entry):
    kind: Literal["observation"] = "observation"
    state: RunState
    findings: list[Finding]


class AttemptEntry(_Entry):
    """Written before it is judged. One that no verdict follows was cut off."""

    kind: Literal["attempt"] = "attempt"
    number: int
    hypothesis: str
    op: str | None = None  # that it is about
    skeleton: str | None = None  # that it follows
    parameters: dict[str, int] = {}  # of that skeleton
    parent: RunState
    change: ProposedChange

    @property
    def is_new_code(self) -> bool:
        """A skeleton's parameter is not: it is a constant that no result depends on."""
        return bool(self.change.edits) and not self.parameters


class VerdictEntry(_Entry):
    kind: Literal["verdict"] = "verdict"
    number: int
    accepted: bool = False
    stage: str  # the last that it reached
    reason: str
    state: RunState | None = None
    patch: str = ""
    review: list[str] = []  # what a person should look at
    op_gain: float | None = None  # this and the next: times better than its parent
    gain: float | None = None
    interval: tuple[float, float] | None = None
    before: Row = {}  # this and the next: medians over the rounds
    after: Row = {}


class SpendingEntry(_Entry):
    kind: Literal["spending"] = "spending"
    tokens: int = 0


Entry = OpeningEntry | ObservationEntry | AttemptEntry | VerdictEntry | SpendingEntry
_LINE = TypeAdapter[Entry](Annotated[Entry, Field(discriminator="kind")])


class RunRecord:
    """An entry is on the disk before anything acts on it, and all else in the folder is derived from the entries."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        try:
            if not self.path.exists() and folder.is_dir() and any(folder.iterdir()):
                raise LoadError(f"{folder} holds other files; give --output a new folder, or an earlier run's")
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
        except OSError as error:
            raise LoadError(f"cannot write in {folder}: {error.strerror}") from error
        try:
            self.entries = self._read()
        except LoadError:
            self.close()
            raise
        self._began = time.monotonic() - (self.entries[-1].seconds if self.entries else 0)

    def _read(self) -> list[Entry]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LoadError(f"another run is using {self.path.parent}") from None
        *lines, torn = (data := self.path.read_bytes()).split(b"\n")
        entries = []
        for number, line in enumerate(lines, 1):
            try:
                entries += [_LINE.validate_json(text)] if (text := line.removeprefix(b"\xef\xbb\xbf").strip()) else []
            except ValidationError as error:
                raise LoadError(f"{self.path}, line {number}: {describe_validation_error(error)}") from error
        if entries and not isinstance(entries[0], OpeningEntry):
            raise LoadError(f"{self.path} has lost its first line")
        try:
            entries.append(_LINE.validate_json(torn))
            self._file.write(b"\n")
        except ValidationError:
            self._file.truncate(len(data) - len(torn))
        return entries

    def add(self, entry: Entry) -> None:
        entry = entry.model_copy(update={"seconds": round(self.seconds, 3)})
        self._file.write(entry.model_dump_json().encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())
        self.entries.append(entry)

    def close(self) -> None:
        self._file.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def tokens(self) -> int:
        return sum(entry.tokens for entry in self.entries if isinstance(entry, SpendingEntry))

    @property
    def opening(self) -> OpeningEntry:
        first = self.entries[0]
        assert isinstance(first, OpeningEntry)
        return first

    @property
    def next_number(self) -> int:
        return 1 + sum(isinstance(entry, AttemptEntry) for entry in self.entries)

    def judged(self) -> Iterator[tuple[AttemptEntry, VerdictEntry]]:
        attempts = {entry.number: entry for entry in self.entries if isinstance(entry, AttemptEntry)}
        return ((attempts[entry.number], entry) for entry in self.entries if isinstance(entry, VerdictEntry))

    def accepted(self) -> list[tuple[AttemptEntry, VerdictEntry]]:
        return [(attempt, verdict) for attempt, verdict in self.judged() if verdict.accepted]

    @property
    def best(self) -> RunState:
        return next((v.state for _, v in reversed(self.accepted()) if v.state), self.opening.start)

    def findings(self, state: RunState) -> list[Finding] | None:
        return next((e.findings for e in self.entries if isinstance(e, ObservationEntry) and e.state == state), None)
