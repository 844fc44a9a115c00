"""What the scheduler asks of a worker in one step, and what comes back. Plain data: a worker keeps no requests."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from headrace.core.state import Kind

MAX_STEP_TOKENS = 512
MAX_SEQUENCES = 256
MAX_SAVES = 8  # in one span
NOT_FINITE = -1  # drawn in place of a token from logits that are not finite


@dataclass(frozen=True, slots=True)
class Draw:
    """How to choose one token. Its randomness is a function of the seed and the position alone."""

    seed: int
    position: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalty: float = 1.0  # for repetition
    penalised: bytes = b""  # the distinct tokens that it applies to, as int32
    offsets: tuple[tuple[int, float], ...] = ()  # then added to logits; each token at most once
    logprobs: int | None = None
    allowed: bytes = b""  # a bit for each token, the lowest first, in whole 32-bit words; empty allows them all


@dataclass(frozen=True, slots=True)
class Scoring:
    """Known tokens whose log-probabilities are wanted. Row `first_row + i` of the span predicts `tokens[i]`."""

    first_row: int
    tokens: tuple[int, ...]
    logprobs: int


@dataclass(frozen=True, slots=True)
class Save:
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
    draws: tuple[Draw, ...] = ()  # from its last rows
    scoring: Scoring | None = None
    pending: int = 0
    unsettled: int = 0
    saves: tuple[Save, ...] = ()  # in order, among the tokens that it settles
    pictures: tuple[tuple[int, bytes], ...] = ()  # that it overlaps: each one's first position, and its key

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


class Blocks(Protocol):
    """The contents of the pool, between steps."""

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None: ...

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None:
        """Brings a slot's stored state up to `position`, from the `pending` updates before it."""

    def read(self, kind: Kind, blocks: Sequence[int]) -> Iterable[memoryview]:
        """A page or a checkpoint as a snapshot holds it, in pieces."""

    def write(self, kind: Kind, blocks: Sequence[int], data: memoryview) -> None: ...


class Worker(Protocol):
    @property
    def blocks(self) -> Blocks: ...

    def run(self, plan: StepPlan) -> StepResult:
        """One result for each span, in order."""
