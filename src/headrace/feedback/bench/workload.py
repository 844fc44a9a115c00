"""The requests to send: of one fixed size, or from a recorded trace in Mooncake's format."""

import json
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.files import read_text
from headrace.core.sizes import ceil_div

MOST_TOKENS = 1 << 24  # of one prompt or reply
MOST_REQUESTS = 1_000_000
MOST_AT_ONCE = 4096
DEFAULT_CONCURRENCY = 4

Length = Annotated[int, Field(gt=0, le=MOST_TOKENS)]


class TraceRequest(BaseModel):
    """A line of a trace. Equal ids stand for equal blocks of tokens; tokens past the last id are the request's own."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    input_length: Length
    output_length: Length
    timestamp: float = 0.0  # in milliseconds
    hash_ids: tuple[int, ...] = ()
    session_id: str | int | None = None


@dataclass(frozen=True)
class Conversations:
    """Each turn of one is sent when the turn before it has ended."""

    turns: list[list[TraceRequest]]
    block_size: int = 1

    def prompt(self, turn: TraceRequest, own: str, salt: str, vocabulary: int) -> list[int]:
        """Blocks are equal under one `salt`. The tokens are ordinary ones: the special sit at a vocabulary's ends."""
        ordinary = range(vocabulary // 50, vocabulary * 9 // 10)
        names = turn.hash_ids[: ceil_div(turn.input_length, self.block_size)]
        tokens = [
            token for name in names for token in random.Random(f"{salt} {name}").choices(ordinary, k=self.block_size)
        ]
        rest = random.Random(f"{salt} {own}.").choices(ordinary, k=max(0, turn.input_length - len(tokens)))
        return tokens[: turn.input_length] + rest


class Workload(BaseModel):
    """Each field is the flag of the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    trace: Path | None = None
    block_size: Length | None = None
    requests: Annotated[int, Field(gt=0, le=MOST_REQUESTS)] | None = None
    input_len: Length = 256
    output_len: Length = 64
    concurrency: Annotated[PositiveInt, Field(le=MOST_AT_ONCE)] | None = None
    request_rate: PositiveFloat | None = None
    # A request counts towards goodput if it meets both, in seconds.
    slo_ttft: PositiveFloat = 5.0
    slo_tpot: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.trace and {"input_len", "output_len"} & self.model_fields_set:
            raise ValueError("trace gives each request its own lengths, so leave out the fixed ones")
        return self

    @property
    def max_concurrency(self) -> int | None:
        """None if only the arrivals set the pace."""
        return self.concurrency or (None if self.trace or self.request_rate else DEFAULT_CONCURRENCY)

    def warm_up(self) -> "Workload":
        return Workload(requests=2, input_len=min(self.input_len, 128), output_len=min(self.output_len, 8))

    def conversations(self) -> Conversations:
        if not self.trace:
            turn = TraceRequest(input_length=self.input_len, output_length=self.output_len)
            return Conversations([[turn]] * (self.requests or 2 * (self.concurrency or DEFAULT_CONCURRENCY)))
        turns, sessions = _read_trace(self.trace)[: self.requests], defaultdict(list)
        for number, turn in enumerate(turns):
            sessions[(number,) if turn.session_id is None else turn.session_id].append(turn)
        return Conversations(list(sessions.values()), self.block_size or _block_size(turns, self.trace))


def _read_trace(path: Path) -> list[TraceRequest]:
    turns = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            turns += [TraceRequest.model_validate(json.loads(line))] if line.strip() else []
        except ValidationError as error:
            raise LoadError(f"{path}, line {number}: {describe_validation_error(error)}") from error
        except (ValueError, RecursionError) as error:
            raise LoadError(
                f"{path}, line {number}: a trace has one JSON object a line, and this is not one"
            ) from error
    if not 0 < len(turns) <= MOST_REQUESTS:
        raise LoadError(f"{path} has {len(turns):,} requests, and must have from 1 to {MOST_REQUESTS:,}")
    return turns


def _block_size(turns: list[TraceRequest], path: Path) -> int:
    """The format does not say. Ids cover their prompt to within a block, which nearly always leaves one size."""
    listed = [turn for turn in turns if turn.hash_ids]
    fitting = [
        size
        for size in (1 << power for power in range(16))
        if all(abs(len(turn.hash_ids) * size - turn.input_length) < size for turn in listed)
    ]
    if listed and len(fitting) != 1:
        raise LoadError(f"cannot tell how many tokens an id of {path} stands for: give --block-size")
    return fitting[0]
