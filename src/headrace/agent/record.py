"""The append-only log of everything that a run has tried, in JSON Lines. docs/formats.md has the format."""

import codecs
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

RECORD_FILE = "record.jsonl"
ALL_OPS = "all"  # An attempt that names this op is about several.
MIN_SMALL_GAIN = 1.01


class _BaseEntry(FrozenModel):
    seconds: float = 0  # How much of the time budget had been spent when the entry was written.


class OpeningEntry(_BaseEntry):
    """The first line, which says what the run is of. A resumed run must match its `target` and `terms`."""

    kind: Literal["opening"] = "opening"
    version: Literal[1] = 1
    target: str
    terms: dict[str, Any]
    start: RunState


class ObservationEntry(_BaseEntry):
    """What `trace` or `check` found in one state."""

    kind: Literal["observation"] = "observation"
    state: RunState
    findings: list[Finding]


class AttemptEntry(_BaseEntry):
    """A proposed change. It is written before it is judged, so an attempt without a verdict was interrupted."""

    kind: Literal["attempt"] = "attempt"
    number: int
    hypothesis: str
    op: str | None = None  # The op that the change is meant to speed up or fix.
    skeleton: str | None = None  # The skeleton that the change comes from.
    parameters: dict[str, int] = {}  # The values that the change gives to that skeleton's parameters.
    parent: RunState
    change: ProposedChange

    @property
    def is_new_code(self) -> bool:
        """Whether the change edits code. Setting a skeleton's parameters does not count: no result depends on them."""
        return bool(self.change.edits) and not self.parameters


class Measurement(FrozenModel):
    """What the judge measured of an attempt under one workload. Each interval is a 99% confidence interval."""

    op_gain: float | None = None  # The speed-up of the op alone over the parent state.
    op_interval: tuple[float, float] | None = None
    gain: float | None = None  # How many times better than the parent state the workload's metric is.
    interval: tuple[float, float] | None = None
    before: Row = {}  # The parent state's metrics, as medians over the benchmark's rounds.
    after: Row = {}  # The candidate's metrics, likewise.


class VerdictEntry(Measurement, _BaseEntry):
    """The judge's decision on the attempt that has the same number, with the measurement that decided it."""

    kind: Literal["verdict"] = "verdict"
    number: int
    accepted: bool = False
    stage: str  # The last stage of the evaluation that the attempt reached.
    rule: str = ""  # The rule that decided it.
    reason: str
    state: RunState | None = None
    patch: str = ""
    review: list[str] = []  # Notes on what a person should review in the patch.
    workload: str = ""  # The name of the workload that decided it, if the objective names its workloads.
    workloads: dict[str, Measurement] = {}  # The measurement under each named workload.

    def measurement(self, workload: str) -> Measurement:
        return self.workloads.get(workload, Measurement()) if workload else self

    @property
    def has_small_gain(self) -> bool:
        """Whether it was rejected only for too small a gain, so that it might pass together with another such."""
        if self.accepted or self.stage not in ("op", "first look", "race", "rerun"):
            return False
        measurements = list(self.workloads.values()) or [self]
        gains = [each.gain for each in measurements if each.gain]
        if gains:
            return max(gains) >= MIN_SMALL_GAIN and min(gains) > 1 / MIN_SMALL_GAIN
        return any(each.op_interval and each.op_interval[0] > 1 for each in measurements)


class SpendingEntry(_BaseEntry):
    """The tokens of one request to the LLM that proposes changes."""

    kind: Literal["spending"] = "spending"
    tokens: int = 0


Entry = OpeningEntry | ObservationEntry | AttemptEntry | VerdictEntry | SpendingEntry
_ENTRY_PARSER = TypeAdapter[Entry](Annotated[Entry, Field(discriminator="kind")])


class RunRecord:
    """A write-ahead log: each entry is synced to disk before anything acts on it.

    Everything else in the run's folder is derived from the entries. The file is locked while it is open.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / RECORD_FILE
        try:
            if not self.path.exists() and folder.is_dir() and any(folder.iterdir()):
                raise LoadError(f"{folder} holds other files; give --output a new folder, or an earlier run's")
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b")
        except OSError as error:
            raise LoadError(f"cannot write in {folder}: {error.strerror}") from error
        try:
            self._lock()
            self.entries = self._read_entries()
        except LoadError:
            self.close()
            raise
        seconds_already_spent = self.entries[-1].seconds if self.entries else 0
        self._start_time = time.monotonic() - seconds_already_spent

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LoadError(f"another run is using {self.path.parent}") from None

    def _read_entries(self) -> list[Entry]:
        data = self.path.read_bytes()
        *lines, unterminated = data.split(b"\n")
        entries = []
        for number, line in enumerate(lines, 1):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if not text:
                continue
            try:
                entries.append(_ENTRY_PARSER.validate_json(text))
            except ValidationError as error:
                raise LoadError(f"{self.path}, line {number}: {describe_validation_error(error)}") from error
        if entries and not isinstance(entries[0], OpeningEntry):
            raise LoadError(f"{self.path} has lost its first line")

        # A crash can leave the last line without its newline. It is kept if it is complete, and dropped otherwise.
        try:
            entries.append(_ENTRY_PARSER.validate_json(unterminated))
            self._file.write(b"\n")
        except ValidationError:
            self._file.truncate(len(data) - len(unterminated))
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
        """The time spent so far, including the time before the run was resumed."""
        return time.monotonic() - self._start_time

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
        attempts = [entry for entry in self.entries if isinstance(entry, AttemptEntry)]
        return len(attempts) + 1

    def judged(self) -> Iterator[tuple[AttemptEntry, VerdictEntry]]:
        """Yield each attempt that has a verdict, with that verdict, oldest first."""
        attempts = {entry.number: entry for entry in self.entries if isinstance(entry, AttemptEntry)}
        return ((attempts[entry.number], entry) for entry in self.entries if isinstance(entry, VerdictEntry))

    def accepted(self) -> list[tuple[AttemptEntry, VerdictEntry]]:
        return [(attempt, verdict) for attempt, verdict in self.judged() if verdict.accepted]

    def small_gains(self) -> list[tuple[AttemptEntry, VerdictEntry]]:
        """Return the attempts that gained too little, but for those that an accepted change has included since."""
        accepted = [attempt.change for attempt, _ in self.accepted()]
        return [
            (attempt, verdict)
            for attempt, verdict in self.judged()
            if verdict.has_small_gain and not any(change.includes(attempt.change) for change in accepted)
        ]

    def attempt(self, number: int) -> AttemptEntry | None:
        attempts = (entry for entry in self.entries if isinstance(entry, AttemptEntry))
        return next((attempt for attempt in attempts if attempt.number == number), None)

    @property
    def best(self) -> RunState:
        """The state after the last accepted change, or the initial state if none has been accepted."""
        for _, verdict in reversed(self.accepted()):
            if verdict.state:
                return verdict.state
        return self.opening.start

    def findings(self, state: RunState) -> list[Finding] | None:
        """Return the recorded findings of a state, or None if it has not been observed."""
        for entry in self.entries:
            if isinstance(entry, ObservationEntry) and entry.state == state:
                return entry.findings
        return None
