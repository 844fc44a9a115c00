"""The configuration of disaggregated serving: how many encode, prefill and decode workers there are."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace.core.errors import LoadError
from headrace.core.options import MAX_RANKS, Options

MAX_WORKERS = 1024  # The limit for each role.

Role = Literal["encode", "prefill", "decode"]
ROLES: tuple[Role, ...] = ("encode", "prefill", "decode")


class WorkerCount(NamedTuple):
    """The range within which the autoscaler keeps the number of one role's workers."""

    minimum: int
    maximum: int

    def __str__(self) -> str:
        if self.minimum == self.maximum:
            return str(self.minimum)
        return f"{self.minimum}-{self.maximum}"


def _parse_worker_count(value: Any) -> Any:
    """Reads a number such as `2`, or a range such as `1-4`."""
    if isinstance(value, tuple | list):
        return value
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", str(value).strip())
    if not match:
        raise ValueError("give a number of workers, or a range such as 1-4")
    minimum = int(match[1])
    maximum = int(match[2] or match[1])
    scales_to_zero = minimum == 0 and maximum > 0
    if maximum > MAX_WORKERS or minimum > maximum or scales_to_zero:
        raise ValueError(f"a range must start at 1 or more and go upwards, to at most {MAX_WORKERS:,} workers")
    return WorkerCount(minimum, maximum)


WorkerCountField = Annotated[WorkerCount, BeforeValidator(_parse_worker_count)]


class DisaggConfig(BaseModel):
    """The workers of each role. Without decode workers, the model runs in the server's own process.

    As in `Options`, each field is also a flag and a key of `serve --config`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    encode: WorkerCountField = Field(
        default="0",
        validate_default=True,
        description="Workers that encode images: a number, or a range such as 1-4 that scales with the load.",
    )
    prefill: WorkerCountField = Field(
        default="0",
        validate_default=True,
        description="Prefill workers, which compute prompts: a number or a range.",
    )
    decode: WorkerCountField = Field(
        default="0",
        validate_default=True,
        description="Decode workers: a number or a range. Alone, they are replicas. Default: run in this process.",
    )
    decode_tensor_parallel_size: int | None = Field(
        default=None,
        ge=1,
        le=MAX_RANKS,
        description="The tensor-parallel size of decode workers. Default: --tensor-parallel-size.",
    )
    ray_address: str | None = Field(
        default=None,
        min_length=1,
        description="A Ray cluster's HOST:PORT, or auto, for workers or pipeline stages. Default: this machine alone.",
    )

    @property
    def is_enabled(self) -> bool:
        """Whether the model runs in workers, and not in the server's process."""
        return self.decode.maximum > 0

    def count(self, role: Role) -> WorkerCount:
        return {"encode": self.encode, "prefill": self.prefill, "decode": self.decode}[role]

    def options_for_role(self, role: Role, options: Options) -> Options:
        """Returns the options that this role's workers run with.

        Context parallelism and Layer Split speed up prefill and slow down decoding. So where there are prefill workers,
        only those use them.
        """
        if role == "prefill" or self.prefill.maximum == 0:
            return options
        tensor_parallel_size = options.tensor_parallel_size
        if role == "decode" and self.decode_tensor_parallel_size:
            tensor_parallel_size = self.decode_tensor_parallel_size
        changes = dict(tensor_parallel_size=tensor_parallel_size, context_parallel_size=1, layer_split=False)
        return options.model_copy(update=changes)

    def ranks_for_role(self, role: Role, options: Options) -> int:
        """Returns the number of ranks in one worker of this role, or in each of its pipeline stages."""
        return 1 if role == "encode" else self.options_for_role(role, options).ranks

    def stages_for_role(self, role: Role, options: Options) -> int:
        return 1 if role == "encode" else options.pipeline_parallel_size

    def check_with(self, options: Options) -> None:
        if self.ray_address and not self.is_enabled and options.pipeline_parallel_size == 1:
            raise LoadError("--ray-address needs --decode or --pipeline-parallel-size")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.is_enabled and (self.encode.maximum or self.prefill.maximum):
            raise ValueError("decode must be at least 1 with --encode or --prefill")
        if self.decode_tensor_parallel_size and not self.prefill.maximum:
            raise ValueError("decode_tensor_parallel_size needs --prefill; without it, use --tensor-parallel-size")
        return self
