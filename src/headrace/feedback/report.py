"""What every instrument returns. This is the schema of `--json`, which docs/reports.md describes."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.files import read_json

ALARM_STATUS = 3  # a command's; 1 is an error, and 2 a wrong flag

Cell = bool | int | float | str | None
Row = dict[str, Cell]


class Place(BaseModel):
    op: str | None = None
    layer: str | None = None  # the name of a layer, or of a weight or state within it
    shape: str | None = None
    worker: str | None = None  # of a split service
    rank: int = 0
    thread: str | None = None
    source: str | None = None  # file and line

    def __str__(self) -> str:
        rank = f"rank {self.rank}" if self.rank else None
        return ", ".join(filter(None, (self.op, self.layer, self.shape, self.worker, rank, self.thread, self.source)))


class Finding(BaseModel):
    severity: Literal["alarm", "note"]
    kind: str
    title: str
    place: Place = Place()
    evidence: str
    limits: str  # what the evidence cannot show
    next: str  # a command


class Report(BaseModel):
    version: Literal[1] = 1
    command: Literal["check", "trace", "bench", "plan", "optimize"]
    target: str
    setup: Row = {}
    findings: list[Finding] = []  # the most important first
    tables: dict[str, list[Row]] = {}
    skipped: dict[str, str] = {}  # what did not run, and why
    files: dict[str, str] = {}  # what was written beside it

    @property
    def alarms(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "alarm"]

    def sort_findings(self) -> None:
        """Alarms go first. An instrument adds its findings in order of importance otherwise."""
        self.findings.sort(key=lambda finding: finding.severity != "alarm")

    @staticmethod
    def read(path: Path) -> "Report":
        try:
            return Report.model_validate(read_json(path))
        except ValidationError as error:
            raise LoadError(f"{path} is not a report from --json: {describe_validation_error(error)}") from error
