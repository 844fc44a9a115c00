"""The plan that the scheduler makes for one step, and its result. It is plain data: a runner keeps no requests."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.core.state import BlockKind

DEFAULT_STEP_TOKENS = 512  # A server may choose larger steps: see service/token_budget.py.
DEFAULT_MAX_NUM_SEQS = 256
MAX_SNAPSHOTS_PER_SPAN = 8
NOT_FINITE = -1  # The sampler returns this in place of a token if the logits are not finite.


@dataclass(frozen=True)
class StepLimits:
    """The largest step that a model runner has input tables and scratch memory for."""

    max_num_batched_tokens: int = DEFAULT_STEP_TOKENS
    max_num_seqs: int = DEFAULT_MAX_NUM_SEQS


DEFAULT_STEP_LIMITS = StepLimits()


@dataclass(frozen=True, slots=True)
class SharedOffsets(Collection[tuple[int, float]]):
    """Pairs of a token and an offset to its logit, where there are too many to copy for every token.

    That is so for a large `logit_bias`. All of a request's tokens then refer to one table, and each has a few pairs of
    its own, such as its frequency penalties, which replace the table's.
    """

    tokens: bytes  # The token ids as int32, in ascending order.
    values: bytes  # Their offsets as float32.
    own: tuple[tuple[int, float], ...] = ()

    def arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The table merged with `own`: every token once, and its offset."""
        tokens = np.frombuffer(self.tokens, np.int32)
        values = np.frombuffer(self.values, np.float32)
        if not self.own:
            return tokens, values
        own_tokens = np.array([token for token, _ in self.own], np.int32)
        own_values = np.array([value for _, value in self.own], np.float32)
        places = np.searchsorted(tokens, own_tokens).clip(max=len(tokens) - 1)
        is_listed = tokens[places] == own_tokens
        values = np.concatenate([values, own_values[~is_listed]])
        values[places[is_listed]] = own_values[is_listed]
        return np.concatenate([tokens, own_tokens[~is_listed]]), values

    def __iter__(self) -> Iterator[tuple[int, float]]:
        tokens, values = self.arrays()
        return zip(tokens.tolist(), values.tolist(), strict=True)

    def __len__(self) -> int:
        return len(self.arrays()[0])

    def __contains__(self, pair: object) -> bool:
        return any(each == pair for each in self)


Offsets = tuple[tuple[int, float], ...] | SharedOffsets


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to sample one token. Its randomness is a function of the seed and the position alone."""

    seed: int
    position: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalty: float = 1.0  # The repetition penalty.
    penalised: bytes = b""  # The distinct tokens that the repetition penalty applies to, as int32.
    offsets: Offsets = ()  # These are added to the logits after that penalty. No token is listed twice.
    logprobs: int | None = None  # How many top alternatives to report. None asks for no log-probabilities.
    # The grammar bitmask has a bit for each token, the lowest first, in whole 32-bit words. If empty, it allows all.
    allowed: bytes = b""

    @property
    def num_edits(self) -> int:
        """An upper bound on the logits that it changes, apart from those that the grammar bitmask forbids."""
        if isinstance(self.offsets, SharedOffsets):
            return (len(self.penalised) + len(self.offsets.tokens)) // 4 + len(self.offsets.own)
        return len(self.penalised) // 4 + len(self.offsets)


@dataclass(frozen=True, slots=True)
class PromptLogprobsRequest:
    """Prompt tokens whose log-probabilities are wanted. Row `first_row + i` of the span predicts `tokens[i]`."""

    first_row: int
    tokens: tuple[int, ...]
    logprobs: int


@dataclass(frozen=True, slots=True)
class SnapshotSave:
    """Asks a step to write the recurrent state after `position` tokens into these blocks, as a snapshot."""

    position: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. Prefill, decode and verifying drafts differ only in the numbers.

    The recurrent state in the slot lags behind the sequence by `pending` tokens before the step, and by `unsettled`
    tokens after it. The updates of those uncommitted tokens wait in the replay buffers. A rejected draft is taken back
    by not counting it as pending in the next step. A step commits either nothing, or all that was pending and at least
    its own first token.
    """

    start: int  # The position of the first token.
    tokens: tuple[int, ...]
    slot: tuple[int, ...]  # The blocks of the sequence's state slot.
    pages: tuple[int, ...]  # The sequence's block table, from position 0 to at least the span's end.
    draws: tuple[SamplingMetadata, ...] = ()  # A token is sampled from each of this many rows at the span's end.
    scoring: PromptLogprobsRequest | None = None
    pending: int = 0
    unsettled: int = 0
    saves: tuple[SnapshotSave, ...] = ()  # These are in order, at positions among the tokens that the step commits.
    images: tuple[tuple[int, bytes], ...] = ()  # The first position and the key of each image that it overlaps.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def drafts(self) -> tuple[int, ...]:
        """The draft tokens at its end. Each is compared with the token that is sampled from the row before it."""
        return self.tokens[len(self.tokens) - len(self.draws) + 1 :]


@dataclass(frozen=True, slots=True)
class StepPlan:
    spans: tuple[Span, ...]
    drafting: bool = False  # If set, the MTP layer runs in place of the model, on one token a span.


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """A token's log-probability, and the likeliest tokens at its position with theirs, best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(slots=True)
class SpanResult:
    tokens: list[int] = field(default_factory=list)  # One sampled token for each of the span's `draws`.
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # One for each of those, if it asked for them.
    scored: list[TokenLogprobs] = field(default_factory=list)  # The prompt log-probabilities that it asked for.
    error: str | None = None  # If set, the span dropped out of the step. Its state and the other fields are garbage.


StepResult = list[SpanResult]


class BlockStorage(Protocol):
    """Access to the contents of the block pool. Each call acts after the plans that were submitted before it."""

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None: ...

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        """Commits the `pending` updates in a slot's replay buffers, which brings its state up to `position`."""

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterable[memoryview]:
        """The bytes of a page or a snapshot, in pieces, in the form that is stored on disk and sent to workers."""

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None:
        """The inverse of `read`."""


class Runner(Protocol):
    """A model runner, or something that stands in for one."""

    @property
    def blocks(self) -> BlockStorage: ...

    def run(self, plan: StepPlan) -> StepResult:
        """Returns one result for each span, in order."""


ExecutorStatus = Literal["ready", "state lost", "restarting"]


class Executor(Protocol):
    """Runs plans for the engine, in the order that they were submitted.

    If it loses the block pool's contents, every future has `StateLostError` until `poll` says that it is ready again.
    """

    @property
    def max_concurrent_batches(self) -> int:
        """How many plans the engine may have in flight. A pipeline takes one for each of its stages."""

    @property
    def storage(self) -> BlockStorage: ...

    def submit(self, plan: StepPlan) -> Future[StepResult]: ...

    def submit_read(self, kind: BlockKind, blocks: Sequence[int]) -> Future[Iterable[memoryview]]:
        """Like `storage.read`, but does not wait for the batches in flight. The pieces may be views of the blocks."""

    def poll(self) -> ExecutorStatus:
        """Says "state lost" once after a failure, and then "restarting" until plans can run again."""
