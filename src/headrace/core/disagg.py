"""How many workers of each role a split service has. The command line's flags end up here."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace.core.options import MAX_RANKS, Options

MAX_WORKERS = 1024  # in one pool

Role = Literal["encode", "prefill", "decode"]
ROLES: tuple[Role, ...] = ("encode", "prefill", "decode")


class WorkerCount(NamedTuple):
    minimum: int
    maximum: int

    def __str__(self) -> str:
        return str(self.minimum) if self.minimum == self.maximum else f"{self.minimum}-{self.maximum}"


def _count(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return value
    if not (parts := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", str(value).strip())):
        raise ValueError("give a number of workers, or a range such as 1-4")
    least, most = int(parts[1]), int(parts[2] or parts[1])
    if most > MAX_WORKERS or least > most or least == 0 < most:
        raise ValueError(f"a range must start at 1 or more and go upwards, and a pool has at most {MAX_WORKERS:,}")
    return WorkerCount(least, most)


WorkerCountField = Annotated[WorkerCount, BeforeValidator(_count), Field(validate_default=True)]


class DisaggConfig(BaseModel):
    """Each field is the flag of the same name. Without decode workers, the model runs in the server's process."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    encode: WorkerCountField = "0"  # type: ignore[assignment]
    prefill: WorkerCountField = "0"  # type: ignore[assignment]
    decode: WorkerCountField = "0"  # type: ignore[assignment]
    decode_tensor_parallel_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] | None = None
    ray_address: Annotated[str, Field(min_length=1)] | None = None

    @property
    def is_enabled(self) -> bool:
        return self.decode.maximum > 0

    def count(self, role: Role) -> WorkerCount:
        return {"encode": self.encode, "prefill": self.prefill, "decode": self.decode}[role]

    def options_for_role(self, role: Role, options: Options) -> Options:
        """Context parallelism and Layer Split speed up prompts and slow down decoding, so a split keeps them apart."""
        if role == "prefill" or not self.prefill.maximum:
            return options
        tensor = role == "decode" and self.decode_tensor_parallel_size
        ranks = dict(tensor_parallel_size=tensor or options.tensor_parallel_size, context_parallel_size=1)
        return options.model_copy(update=ranks | dict(layer_split=False))

    def ranks_for_role(self, role: Role, options: Options) -> int:
        return 1 if role == "encode" else self.options_for_role(role, options).ranks

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.is_enabled and (self.encode.maximum or self.prefill.maximum or self.ray_address):
            raise ValueError("decode must be at least 1 with --encode, --prefill or --ray-address")
        if self.decode_tensor_parallel_size and not self.prefill.maximum:
            raise ValueError("decode_tensor_parallel_size needs --prefill; without it, use --tensor-parallel-size")
        return self
