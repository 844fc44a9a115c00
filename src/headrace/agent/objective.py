"""A run's objective: the goal, limits and budget that the operator sets in TOML. docs/agent.md has the format."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from headrace.core.files import read_toml, validate_file_contents
from headrace.core.options import Options, Size
from headrace.feedback.bench.scenario import METRIC_COLUMNS, Metric
from headrace.feedback.bench.workload import Workload

Setting = Literal[
    "threads",
    "backend",
    "quantization",
    "dtype",
    "kv_cache_dtype",
    "speculate",
    "prefix_cache",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "context_parallel_size",
    "layer_split",
]
WorkloadName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")]
MAX_WORKLOADS = 8
DEFAULT_MAX_KL = 0.01
PRECISION_SETTINGS = ("quantization", "dtype", "kv_cache_dtype")
# These files decide whether a change is correct and how long it should take, so no objective can allow edits to them.
PROTECTED_PATHS = (
    "src/headrace/agent/*",
    "src/headrace/cli/*",
    "src/headrace/feedback/*",
    "src/headrace/ops/reference/*",
    "src/headrace/ops/costs.py",
    "src/headrace/ops/sampling_tables.py",
    "src/headrace/core/costs.py",
    "native/kernels/probes.h",
    "CMakeLists.txt",
)


class _ObjectiveSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ObjectiveLimits(_ObjectiveSection):
    """Upper bounds that a candidate must keep to. The four latencies are in seconds."""

    ttft: PositiveFloat | None = None
    ttft_p99: PositiveFloat | None = None
    tpot: PositiveFloat | None = None
    tpot_p99: PositiveFloat | None = None
    memory: Size | None = None  # Resident bytes, summed over all of a server's processes.
    kl: PositiveFloat | None = None  # Mean KL divergence from the unquantised model. `max_kl` gives the default.

    def max_kl(self, options: Options, is_new_code: bool) -> float:
        """Return the KL limit. Unless the objective sets one, only new code, W4A8 and 8-bit KV caches have a limit."""
        if self.kl:
            return self.kl
        has_8_bit_cache = options.kv_cache_dtype not in ("auto", "bfloat16", "float32")
        if is_new_code or has_8_bit_cache or options.quantization == "w4a8":
            return DEFAULT_MAX_KL
        return math.inf

    @property
    def by_column(self) -> dict[str, float]:
        """The latency and memory limits that are set, keyed by the report column that each one bounds."""
        limits = {column: getattr(self, metric, None) for metric, column in METRIC_COLUMNS.items()}
        limits["peak_bytes"] = self.memory
        return {column: limit for column, limit in limits.items() if limit}


class AllowedChanges(_ObjectiveSection):
    # `prefix_cache` and `speculate` are left out by default. The workload's random prompts share no prefix and accept
    # no drafts, so a benchmark would undervalue both.
    settings: list[Setting] = ["threads", "backend", "quantization", "dtype", "kv_cache_dtype"]
    code: list[str] = ["native/*", "src/headrace/*"]

    def reason_to_refuse(self, path: str) -> str | None:
        """Return why the file may not be edited, or None if it may."""
        if any(fnmatchcase(path, pattern) for pattern in PROTECTED_PATHS):
            return f"{path} is part of the judge"
        if not any(fnmatchcase(path, pattern) for pattern in self.code):
            return f"the objective does not allow changes to {path}"
        return None


class RunBudget(_ObjectiveSection):
    minutes: Annotated[float, Field(gt=0, le=1e6)] = 20
    tokens: PositiveInt = 2_000_000  # The prompt and output tokens of the LLM that proposes changes.
    # The time limit for one build, instrument, server start or benchmark round.
    child_seconds: Annotated[float, Field(gt=0, le=1e6)] = 600


class NamedWorkload(Workload):
    """One of an objective's several workloads."""

    metric: Metric | None = None  # None means the objective's metric.


@dataclass(frozen=True)
class Measure:
    """A workload, and the metric to improve under it."""

    name: str  # This is empty for the workload of an objective that has no named ones.
    workload: Workload
    metric: Metric

    @property
    def column(self) -> str:
        """The report column that holds the metric."""
        return METRIC_COLUMNS[self.metric]

    @property
    def flags(self) -> list[str]:
        """The workload, as flags for `trace` and `bench`."""
        fields = self.workload.model_dump(exclude_unset=True, exclude_none=True)
        return [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]

    def qualify(self, text: str) -> str:
        """Return the text with this workload's name before it, if it has one."""
        return f"on {self.name}, {text}" if self.name else text


class Objective(_ObjectiveSection):
    version: Literal[1] = 1
    goal: Literal["speed", "repair"] = "speed"
    metric: Metric = "throughput"
    workload: Workload = Workload(requests=4, concurrency=4, input_len=64, output_len=24)
    # These take the place of `workload`. A change must gain on one of them, and lose on none.
    workloads: Annotated[dict[WorkloadName, NamedWorkload], Field(max_length=MAX_WORKLOADS)] = {}
    limits: ObjectiveLimits = ObjectiveLimits()
    changes: AllowedChanges = AllowedChanges()
    budget: RunBudget = RunBudget()
    skeletons: Path | None = None  # The folder for learned skeletons. By default it is inside the run's folder.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.workloads and "workload" in self.model_fields_set:
            raise ValueError("give either [workload] or [workloads.NAME], not both")
        return self

    @property
    def measures(self) -> dict[str, Measure]:
        """Each workload with its metric, by name. Reports plot the first."""
        if not self.workloads:
            return {"": Measure("", self.workload, self.metric)}
        measures = {}
        for name, named in self.workloads.items():
            workload = Workload(**named.model_dump(exclude_unset=True, exclude={"metric"}))
            measures[name] = Measure(name, workload, named.metric or self.metric)
        return measures

    @property
    def first_measure(self) -> Measure:
        return next(iter(self.measures.values()))

    @property
    def terms(self) -> dict[str, object]:
        """The fields that verdicts depend on. A resumed run must have the same ones, but may have another budget."""
        unused = "workload" if self.workloads else "workloads"
        return self.model_dump(mode="json", exclude={"budget", "skeletons", unused})

    @staticmethod
    def read(path: Path) -> "Objective":
        """Read an objective file. Paths in it are relative to the file's own folder."""
        fields = read_toml(path)
        named = fields.get("workloads")
        workloads = [fields.get("workload"), *(named.values() if isinstance(named, dict) else ())]
        for section, key in ((fields, "skeletons"), *((workload, "trace") for workload in workloads)):
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = (path.parent / Path(section[key]).expanduser()).absolute()
        return validate_file_contents(Objective, fields, path)
