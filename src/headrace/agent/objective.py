"""What the operator wants and allows, as a TOML file. docs/agent.md has the format."""

import math
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from headrace.core.files import read_toml, validate_file_contents
from headrace.core.options import Options, Size
from headrace.feedback.bench.scenario import COLUMNS, Metric
from headrace.feedback.bench.workload import Workload

Setting = Literal[
    "threads", "backend", "quantization", "dtype", "kv_cache_dtype", "speculate", "prefix_cache",
    "tensor_parallel_size", "context_parallel_size", "layer_split",
]  # fmt: skip
DEFAULT_KL = 0.01
FORMATS = ("quantization", "dtype", "kv_cache_dtype")
# What says whether a change is right, and what it should cost. No objective opens these.
PROTECTED = (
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


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ObjectiveLimits(_Section):
    ttft: PositiveFloat | None = None  # this and the next three: in seconds
    ttft_p99: PositiveFloat | None = None
    tpot: PositiveFloat | None = None
    tpot_p99: PositiveFloat | None = None
    memory: Size | None = None  # resident, over all of a server's processes
    kl: PositiveFloat | None = None  # from the unquantised model. None allows our default formats, or DEFAULT_KL

    def most_kl(self, options: Options, is_new_code: bool) -> float:
        is_narrow = options.quantization == "w4a8" or options.kv_cache_dtype not in ("auto", "bfloat16", "float32")
        is_usual = not is_narrow and not is_new_code
        return self.kl or (math.inf if is_usual else DEFAULT_KL)

    @property
    def by_column(self) -> dict[str, float]:
        limits = {column: getattr(self, metric, None) for metric, column in COLUMNS.items()}
        return {column: most for column, most in (limits | {"peak_bytes": self.memory}).items() if most}


class AllowedChanges(_Section):
    # Random prompts share nothing and accept no drafts, so by default they may not vote on the cache or on drafts.
    settings: list[Setting] = ["threads", "backend", "quantization", "dtype", "kv_cache_dtype"]
    code: list[str] = ["native/*", "src/headrace/*"]

    def refusal(self, path: str) -> str | None:
        if any(fnmatchcase(path, pattern) for pattern in PROTECTED):
            return f"{path} is part of the judge"
        if not any(fnmatchcase(path, pattern) for pattern in self.code):
            return f"the objective does not allow changes to {path}"
        return None


class RunBudget(_Section):
    minutes: Annotated[float, Field(gt=0, le=1e6)] = 20
    tokens: PositiveInt = 2_000_000  # read and written by a model that proposes
    child_seconds: Annotated[float, Field(gt=0, le=1e6)] = 600  # for one build, instrument, start or round


class Objective(_Section):
    version: Literal[1] = 1
    goal: Literal["speed", "repair"] = "speed"
    metric: Metric = "throughput"
    workload: Workload = Workload(requests=4, concurrency=4, input_len=64, output_len=24)
    limits: ObjectiveLimits = ObjectiveLimits()
    changes: AllowedChanges = AllowedChanges()
    budget: RunBudget = RunBudget()
    skeletons: Path | None = None  # a folder for what runs learn. Default: in the run's own

    @property
    def column(self) -> str:
        return COLUMNS[self.metric]

    @property
    def terms(self) -> dict[str, object]:
        """All that verdicts depend on. A run may go on with another budget."""
        return self.model_dump(mode="json", exclude={"budget", "skeletons"})

    @staticmethod
    def read(path: Path) -> "Objective":
        fields = read_toml(path)
        for section, key in ((fields, "skeletons"), (fields.get("workload"), "trace")):
            if isinstance(section, dict) and isinstance(section.get(key), str):
                section[key] = (path.parent / Path(section[key]).expanduser()).absolute()
        return validate_file_contents(Objective, fields, path)
