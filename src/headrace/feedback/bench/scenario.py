"""A benchmark with budgets, as a TOML file. docs/feedback.md has the format."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from headrace.core.files import read_toml, validate_file_contents
from headrace.feedback.bench.comparison import LEAST_ROUNDS
from headrace.feedback.bench.workload import Workload

Metric = Literal["ttft", "ttft_p99", "tpot", "tpot_p99", "throughput", "goodput"]
COLUMNS: dict[Metric, str] = {
    "throughput": "tokens_per_second",
    "ttft": "ttft_seconds",
    "tpot": "tpot_seconds",
    "ttft_p99": "ttft_p99_seconds",
    "tpot_p99": "tpot_p99_seconds",
    "goodput": "goodput_per_second",
}
MOST_ROUNDS = 1000


class MetricBudget(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    metric: Metric
    within: Annotated[str, Field(pattern=r"^\d+(\.\d+)? ?%$")] | None = None  # how much worse than A, B may be
    at_most: float | None = None
    at_least: float | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.within, self.at_most, self.at_least].count(None) != 2:
            raise ValueError("give one of within, at_most and at_least")
        return self


class Scenario(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    rounds: Annotated[int, Field(ge=1, le=MOST_ROUNDS)] | None = None
    workload: Workload = Workload()
    a: dict[str, Any] = {}  # changes to the command's own model and flags, as is the next
    b: dict[str, Any] | None = None
    budgets: list[MetricBudget] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.b is None and any(budget.within for budget in self.budgets):
            raise ValueError("a budget with `within` compares B with A, and there is no [b]")
        if self.b is not None and (self.rounds or LEAST_ROUNDS) < LEAST_ROUNDS:
            raise ValueError(f"rounds must be at least {LEAST_ROUNDS} for a comparison")
        return self

    @staticmethod
    def read(path: Path) -> "Scenario":
        fields = read_toml(path)
        if isinstance(workload := fields.get("workload"), dict) and isinstance(workload.get("trace"), str):
            workload["trace"] = path.parent / Path(workload["trace"]).expanduser()
        return validate_file_contents(Scenario, fields, path)
