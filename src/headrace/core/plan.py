"""What the scheduler asks of a worker in one step, and what comes back. Plain data: a worker keeps no requests."""

from dataclasses import dataclass
from typing import Protocol

MAX_STEP_TOKENS = 512
MAX_SEQUENCES = 256


@dataclass(frozen=True, slots=True)
class Draw:
    """How to choose one token. Its randomness is a function of the seed and the position alone."""

    seed: int
    position: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    edits: tuple[tuple[int, float, float], ...] = ()  # token, repetition penalty, offset; each token at most once
    logprobs: int | None = None


@dataclass(frozen=True, slots=True)
class Scoring:
    """Known tokens whose log-probabilities are wanted. Row `first_row + i` of the span predicts `tokens[i]`."""

    first_row: int
    tokens: tuple[int, ...]
    logprobs: int


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. Prefill and decode differ only in how many there are."""

    start: int
    tokens: tuple[int, ...]
    slot: tuple[int, ...]
    pages: tuple[int, ...]  # from position 0 to at least the span's end
    draw: Draw | None = None  # from the last row
    scoring: Scoring | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepPlan:
    spans: tuple[Span, ...]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """A token's log-probability, and the likeliest tokens at its position with theirs, best first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclass(slots=True)
class SpanResult:
    token: int | None = None
    logprobs: TokenLogprobs | None = None
    scored: tuple[TokenLogprobs, ...] = ()
    failed: bool = False  # its logits were not finite


StepResult = list[SpanResult]


class Worker(Protocol):
    def run(self, plan: StepPlan) -> StepResult:
        """One result for each span, in order."""
