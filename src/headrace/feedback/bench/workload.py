"""The requests that a benchmark sends: either all of one size, or from a recorded trace in Mooncake's format."""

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

MAX_LENGTH = 1 << 24  # The most tokens in one prompt or one output.
MAX_REQUESTS = 1_000_000
MAX_CONCURRENCY = 4096
DEFAULT_CONCURRENCY = 4

Length = Annotated[int, Field(gt=0, le=MAX_LENGTH)]


class TraceRequest(BaseModel):
    """One line of a trace."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    input_length: Length
    output_length: Length
    timestamp: float = 0.0  # The arrival time, in milliseconds.
    # One id for each block of the prompt. Equal ids mean equal tokens, and tokens after the last id are not shared.
    hash_ids: tuple[int, ...] = ()
    session_id: str | int | None = None  # Requests with the same id are the turns of one conversation.


def ordinary_token_ids(vocab_size: int) -> range:
    """Return a range of token ids that avoids special tokens, which tokenizers put at either end of the vocabulary."""
    return range(vocab_size // 50, vocab_size * 9 // 10)


@dataclass(frozen=True)
class Conversations:
    """A workload's requests, grouped by conversation. Each turn is sent only after the turn before it has finished."""

    turns: list[list[TraceRequest]]  # Indexed by conversation, and then by turn.
    block_size: int = 1  # The number of tokens that one hash id stands for.

    @property
    def num_requests(self) -> int:
        return sum(len(turns) for turns in self.turns)

    def prompt(self, turn: TraceRequest, request_key: str, salt: str, vocab_size: int) -> list[int]:
        """Return random tokens for a turn's prompt.

        Under the same `salt`, a hash id always gives the same block of tokens. `request_key` seeds the tokens after
        the last id, and must be different for every request.
        """
        token_ids = ordinary_token_ids(vocab_size)
        shared: list[int] = []
        for hash_id in turn.hash_ids[: ceil_div(turn.input_length, self.block_size)]:
            shared += random.Random(f"{salt} {hash_id}").choices(token_ids, k=self.block_size)
        num_unshared = max(0, turn.input_length - len(shared))
        unshared = random.Random(f"{salt} {request_key}.").choices(token_ids, k=num_unshared)
        return shared[: turn.input_length] + unshared


class Workload(BaseModel):
    """The workload flags of `bench`, `trace` and `plan`. Each field is the flag of the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    trace: Path | None = Field(
        default=None,
        description="A file of recorded requests in Mooncake's format. Default: requests of one fixed size.",
    )
    block_size: Length | None = Field(
        default=None,
        description="The number of tokens that one hash id of the trace stands for. Default: inferred from the trace.",
    )
    requests: Annotated[int, Field(gt=0, le=MAX_REQUESTS)] | None = Field(
        default=None,
        description="The number of requests to send. Default: the whole trace, or twice the concurrency.",
    )
    input_len: Length = Field(default=256, description="The length of each prompt, in tokens.")
    output_len: Length = Field(default=64, description="The length of each output, in tokens.")
    concurrency: Annotated[PositiveInt, Field(le=MAX_CONCURRENCY)] | None = Field(
        default=None,
        description="The most requests in flight at once. Default: 4, or follow a trace's own timestamps.",
    )
    request_rate: PositiveFloat | None = Field(
        default=None,
        description="Requests a second, sent at random times whether or not the server keeps up.",
    )
    slo_ttft: PositiveFloat = Field(
        default=5.0,
        description="The longest time to first token, in seconds, with which a request counts as goodput.",
    )
    slo_tpot: PositiveFloat = Field(
        default=0.1,
        description="The longest time per output token, in seconds, with which a request counts as goodput.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.trace and {"input_len", "output_len"} & self.model_fields_set:
            raise ValueError("trace gives each request its own lengths, so leave out the fixed ones")
        return self

    @property
    def max_concurrency(self) -> int | None:
        """The most conversations in progress at once, or None for an open loop, where arrival times set the pace."""
        if self.concurrency:
            return self.concurrency
        return None if self.trace or self.request_rate else DEFAULT_CONCURRENCY

    def warm_up(self) -> "Workload":
        """Return a short workload to send, untimed, before this one."""
        return Workload(requests=2, input_len=min(self.input_len, 128), output_len=min(self.output_len, 8))

    def conversations(self) -> Conversations:
        if not self.trace:
            request = TraceRequest(input_length=self.input_len, output_length=self.output_len)
            num_requests = self.requests or 2 * (self.concurrency or DEFAULT_CONCURRENCY)
            return Conversations([[request]] * num_requests)

        requests = _read_trace(self.trace)[: self.requests]
        sessions = defaultdict(list)
        for index, request in enumerate(requests):
            # A request without a session id is a conversation of its own. A tuple cannot collide with a real id.
            key = (index,) if request.session_id is None else request.session_id
            sessions[key].append(request)
        return Conversations(list(sessions.values()), self.block_size or _infer_block_size(requests, self.trace))


def _read_trace(path: Path) -> list[TraceRequest]:
    requests = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            requests.append(TraceRequest.model_validate(json.loads(line)))
        except ValidationError as error:
            raise LoadError(f"{path}, line {number}: {describe_validation_error(error)}") from error
        except (ValueError, RecursionError) as error:
            raise LoadError(
                f"{path}, line {number}: a trace has one JSON object a line, and this is not one"
            ) from error
    if not 0 < len(requests) <= MAX_REQUESTS:
        raise LoadError(f"{path} has {len(requests):,} requests, and must have from 1 to {MAX_REQUESTS:,}")
    return requests


def _infer_block_size(requests: list[TraceRequest], path: Path) -> int:
    """Work out how many tokens a hash id stands for, which Mooncake's format does not record.

    A request's ids cover its prompt to within one block, and nearly always only one power of two fits every request.
    """
    with_ids = [request for request in requests if request.hash_ids]
    if not with_ids:
        return 1
    fitting_sizes = []
    for power in range(16):
        size = 1 << power
        if all(abs(len(request.hash_ids) * size - request.input_length) < size for request in with_ids):
            fitting_sizes.append(size)
    if len(fitting_sizes) != 1:
        raise LoadError(f"cannot tell how many tokens an id of {path} stands for: give --block-size")
    return fitting_sizes[0]
