"""A scenario is a TOML file with a benchmark's workload, variants and budgets. docs/feedback.md has the format."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from headrace.core.files import read_toml, validate_file_contents
from headrace.feedback.bench.comparison import MIN_COMPARISON_ROUNDS
from headrace.feedback.bench.workload import Workload

Metric = Literal["ttft", "ttft_p99", "tpot", "tpot_p99", "throughput", "goodput"]
# The report column that holds each metric.
METRIC_COLUMNS: dict[Metric, str] = {
    "throughput": "tokens_per_second",
    "ttft": "ttft_seconds",
    "tpot": "tpot_seconds",
    "ttft_p99": "ttft_p99_seconds",
    "tpot_p99": "tpot_p99_seconds",
    "goodput": "goodput_per_second",
}
MAX_ROUNDS = 1000


class MetricBudget(BaseModel):
    """A bound on one metric. `bench` raises an alarm unless the measurements show that it is met."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    metric: Metric
    within: Annotated[str, Field(pattern=r"^\d+(\.\d+)? ?%$")] | None = None  # How much worse B may be than A.
    at_most: float | None = None
    at_least: float | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        bounds = [bound for bound in (self.within, self.at_most, self.at_least) if bound is not None]
        if len(bounds) != 1:
            raise ValueError("give one of within, at_most and at_least")
        return self


class Scenario(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    rounds: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] | None = None
    workload: Workload = Workload()
    a: dict[str, Any] = {}  # Variant A is the command's own model and flags, with these overrides.
    b: dict[str, Any] | None = None  # Variant B is A with these overrides. None means that nothing is compared.
    budgets: list[MetricBudget] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.b is None and any(budget.within for budget in self.budgets):
            raise ValueError("a budget with `within` compares B with A, and there is no [b]")
        if self.b is not None and self.rounds is not None and self.rounds < MIN_COMPARISON_ROUNDS:
            raise ValueError(f"rounds must be at least {MIN_COMPARISON_ROUNDS} for a comparison")
        return self

    @staticmethod
    def read(path: Path) -> "Scenario":
        """Read a scenario file. The path of its trace is relative to the file's own folder."""
        fields = read_toml(path)
        workload = fields.get("workload")
        if isinstance(workload, dict) and isinstance(workload.get("trace"), str):
            workload["trace"] = path.parent / Path(workload["trace"]).expanduser()
        return validate_file_contents(Scenario, fields, path)
