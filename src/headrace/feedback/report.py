"""The report that every instrument returns. This is the schema of `--json`, which docs/formats.md describes."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.files import read_json

# The exit status of a command whose report has an alarm. Status 1 means an error, and 2 a wrong command line.
ALARM_STATUS = 3

Cell = bool | int | float | str | None
Row = dict[str, Cell]


class Place(BaseModel):
    """Where in the model, the service and the source a finding points."""

    op: str | None = None
    layer: str | None = None  # The name of a decoder layer, or of a weight or state within it.
    shape: str | None = None
    worker: str | None = None  # The worker's name, in a service with separate prefill and decode workers.
    stage: int | None = None  # The index of a pipeline's stage.
    rank: int = 0
    thread: str | None = None
    source: str | None = None  # A file and a line number.

    def __str__(self) -> str:
        rank = f"rank {self.rank}" if self.rank else None
        stage = None if self.stage is None else f"stage {self.stage}"
        parts = (self.op, self.layer, self.shape, self.worker, stage, rank, self.thread, self.source)
        return ", ".join(part for part in parts if part)


class Finding(BaseModel):
    """One conclusion of an instrument. An alarm sets the command's exit status, and a note does not."""

    severity: Literal["alarm", "note"]
    kind: str
    title: str
    place: Place = Place()
    evidence: str
    limits: str  # What the evidence cannot show.
    next: str  # The shell command to run next.


class Report(BaseModel):
    version: Literal[1] = 1
    command: Literal["check", "trace", "bench", "plan", "optimize"]
    target: str
    summary: list[str] = []  # A few plain sentences that are shown before the findings.
    setup: Row = {}
    findings: list[Finding] = []  # The most important finding comes first.
    tables: dict[str, list[Row]] = {}
    skipped: dict[str, str] = {}  # Maps each part that did not run to the reason.
    files: dict[str, str] = {}  # Maps a description of each file that the command wrote to its path.

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "alarm"]

    @property
    def outcome(self) -> str:
        """The few words that follow the command in the report's first line."""
        if self.alarms:
            return "1 alarm" if len(self.alarms) == 1 else f"{len(self.alarms)} alarms"
        if self.command == "check":
            return "healthy" if self.tables.get("stages") else "nothing was checked"
        if self.tables.get("memories"):
            is_streaming = any(row["on_disk_bytes"] for row in self.tables["memories"])
            return "it runs with experts from disk" if is_streaming else "it fits"
        return "no alarm"

    def sort_findings(self) -> None:
        """Moves alarms to the front. The sort is stable, so it keeps the instrument's own order of importance."""
        self.findings.sort(key=lambda finding: finding.severity != "alarm")

    @staticmethod
    def read(path: Path) -> "Report":
        try:
            return Report.model_validate(read_json(path))
        except ValidationError as error:
            raise LoadError(f"{path} is not a report from --json: {describe_validation_error(error)}") from error
