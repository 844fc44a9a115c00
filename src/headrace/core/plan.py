"""What the scheduler asks of a worker in one step, and what comes back. Plain data: a worker keeps no requests."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.core.state import BlockKind

MAX_NUM_BATCHED_TOKENS = 512
MAX_NUM_SEQS = 256
MAX_SNAPSHOTS_PER_SPAN = 8  # in one span
NOT_FINITE = -1  # drawn in place of a token from logits that are not finite


@dataclass(frozen=True, slots=True)
class SharedOffsets(Collection[tuple[int, float]]):
    """Pairs of a token and an offset to its logit, too many to copy for every draw: a large `logit_bias`, say.

    All the draws of a request refer to one table, and each has a few pairs of its own, which replace the table's.
    """

    tokens: bytes  # int32, in ascending order
    values: bytes  # float32
    own: tuple[tuple[int, float], ...] = ()

    def arrays(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """All of the tokens, each once, and their offsets."""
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


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """How to choose one token. Its randomness is a function of the seed and the position alone."""

    seed: int
    position: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalty: float = 1.0  # for repetition
    penalised: bytes = b""  # the distinct tokens that it applies to, as int32
    offsets: Collection[tuple[int, float]] = ()  # then added to logits; each token at most once
    logprobs: int | None = None
    allowed: bytes = b""  # a bit for each token, the lowest first, in whole 32-bit words; empty allows them all

    @property
    def num_edits(self) -> int:
        """At most how many changes it makes to the logits, apart from its mask."""
        if isinstance(self.offsets, SharedOffsets):
            return (len(self.penalised) + len(self.offsets.tokens)) // 4 + len(self.offsets.own)
        return len(self.penalised) // 4 + len(self.offsets)


@dataclass(frozen=True, slots=True)
class PromptLogprobsRequest:
    """Known tokens whose log-probabilities are wanted. Row `first_row + i` of the span predicts `tokens[i]`."""

    first_row: int
    tokens: tuple[int, ...]
    logprobs: int


@dataclass(frozen=True, slots=True)
class SnapshotSave:
    """A checkpoint to write on the way: the slot as it stands once `position` tokens have been consumed."""

    position: int
    blocks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. Prefill, decode and verifying drafts differ only in the numbers.

    The stored recurrent state lags behind the sequence by `pending` tokens before the step, and by `unsettled` after
    it; their updates wait in the rings. Unsettled tokens can be taken back, by not counting them as pending next time.
    A step settles either nothing, or all that was pending and at least its own first token.
    """

    start: int
    tokens: tuple[int, ...]
    slot: tuple[int, ...]
    pages: tuple[int, ...]  # from position 0 to at least the span's end
    draws: tuple[SamplingMetadata, ...] = ()  # from its last rows
    scoring: PromptLogprobsRequest | None = None
    pending: int = 0
    unsettled: int = 0
    saves: tuple[SnapshotSave, ...] = ()  # in order, among the tokens that it settles
    images: tuple[tuple[int, bytes], ...] = ()  # that it overlaps: each one's first position, and its key

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def drafts(self) -> tuple[int, ...]:
        """Its last tokens, if they are guesses: each is checked against the draw from the row before."""
        return self.tokens[len(self.tokens) - len(self.draws) + 1 :]


@dataclass(frozen=True, slots=True)
class StepPlan:
    spans: tuple[Span, ...]
    drafting: bool = False  # run the model's draft layer, on one token a span, and not the model


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """A token's log-probability, and the likeliest tokens at its position with theirs, best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(slots=True)
class SpanResult:
    tokens: list[int] = field(default_factory=list)  # one for each draw
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # likewise, if they asked
    scored: list[TokenLogprobs] = field(default_factory=list)


StepResult = list[SpanResult]


class BlockStorage(Protocol):
    """The contents of the pool, between steps."""

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None: ...

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        """Brings a slot's stored state up to `position`, from the `pending` updates before it."""

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> Iterable[memoryview]:
        """A page or a checkpoint as a snapshot holds it, in pieces."""

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None: ...


class Runner(Protocol):
    @property
    def blocks(self) -> BlockStorage: ...

    def run(self, plan: StepPlan) -> StepResult:
        """One result for each span, in order."""
