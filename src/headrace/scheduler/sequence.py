"""One request's progress."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Container, Hashable, Iterator
from functools import cached_property
from operator import attrgetter

from headrace.cache.state_cache import Holding
from headrace.core.logprobs import NO_LOGPROBS, FlatLogprobsBuilder
from headrace.core.pictures import Placement, cache_keys
from headrace.core.plan import MAX_STEP_TOKENS, NOT_FINITE, Save, Scoring, Span, SpanResult, TokenLogprobs
from headrace.core.request import FinishReason, Request, Update
from headrace.core.tokens import JoinedTokens, Tokens
from headrace.scheduler.draws import Drawer

_SPOILT = Update(finish_reason="error", error="the model's logits were not finite")


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.call: Hashable = request if request.parent_id is None else request.parent_id
        self._reply = array("i")
        self.tokens = JoinedTokens(request.prompt, self._reply)
        # To a worker that only computes state for another, the reply so far is more prompt.
        self.prompt_length = len(request.prompt) + (0 if request.handover.gives is None else len(request.replied))
        self.arrival = 0
        self.steps_blocked = 0  # That it has spent at the head of the queue, without room.
        self.blocked_at: int | None = None  # The scheduler's count of releases when it last found no room.
        self.holding: Holding | None = None
        self.computed = 0  # how many of the tokens the state has consumed
        self.settled = 0  # how many of those are in the stored state; the others wait in its rings
        self.cached_tokens = self.prompt_length  # the least that it has been admitted with
        self.marks: dict[int, float] = {}  # positions ahead that should get a checkpoint, with its chance
        self.reserved: dict[int, tuple[int, ...]] = {}  # blocks for those that this step saves
        self.awaited: tuple[Sequence, int] | None = None  # who is computing its opening, and up to where
        self.awaits_state = request.handover.takes > 0  # until then, its slot is void and `computed` counts pages
        self.gives = request.handover.gives
        self._scored = FlatLogprobsBuilder()
        for token in request.replied:
            self._append(token)

    @cached_property
    def drawer(self) -> Drawer:
        return Drawer(self.request)

    @cached_property
    def prompt_keys(self) -> Tokens:
        """The prompt as the prefix cache compares it. It is the very same array, unless there are pictures."""
        return cache_keys(self.request.prompt, self.request.pictures)

    @cached_property
    def keys(self) -> JoinedTokens:
        return JoinedTokens(self.prompt_keys, self._reply)

    @property
    def remaining(self) -> int:
        return self.goal - self.computed

    @property
    def goal(self) -> int:
        return len(self.request.prompt) + len(self._reply) if self.gives is None else self.gives

    @property
    def backlog(self) -> int:
        """About how many tokens it has yet to compute as a prompt."""
        is_known = self.holding and not self.awaits_state
        return 0 if self.is_streaming else self.remaining if is_known else self.goal - self.request.handover.expected

    @property
    def generated(self) -> int:
        return len(self.request.prompt) + len(self._reply) - self.prompt_length

    @property
    def is_streaming(self) -> bool:
        return self.remaining == 1 and self.generated > 0 and not self.awaits_state

    @property
    def restorable(self) -> int:
        """The most tokens that may come from a cache. The last must be computed, and any still to be scored."""
        if self._is_scoring:
            return len(self._scored)
        return len(self.tokens) - 1 if self.gives is None else self.gives

    def shares_prompt_with(self, other: "Sequence") -> bool:
        """Whether they are choices for the very same prompt. No token is compared."""
        own = self.request
        theirs = other.request
        has_same_pictures = own.pictures is theirs.pictures or not (own.pictures or theirs.pictures)
        return own.prompt is theirs.prompt and has_same_pictures and own.salt == theirs.salt

    def pictures_ahead(self, encoded: Container[bytes]) -> Iterator[Placement]:
        """Those that its next step could reach, up to the first that is not encoded."""
        for placement in self._pictures_within(min(MAX_STEP_TOKENS, self._computable)):
            yield placement
            if placement.picture.key not in encoded:
                return

    def ready(self, encoded: Container[bytes]) -> int:
        """How many of its remaining tokens need not wait for a picture."""
        missing = (start for start, picture in self.pictures_ahead(encoded) if picture.key not in encoded)
        return min(self._computable, max(0, next(missing, self.goal) - self.computed))

    def take_state(self) -> None:
        """Once another worker's has been written into its blocks."""
        self.computed = self.settled = self.request.handover.takes
        self.awaits_state = False

    def prompt_span(self, count: int, saves: tuple[Save, ...]) -> Span:
        assert self.holding
        start, end = self.computed, self.computed + count
        draws = (self.drawer.draw(),) if end == len(self.tokens) and self.request.max_tokens else ()
        tokens, scoring = tuple(self.tokens[start:end]), self._scoring(start, end)
        pictures = tuple((first, picture.key) for first, picture in self._pictures_within(count))
        return Span(
            start, tokens, self.holding.slot, self.holding.pages, draws, scoring, saves=saves, pictures=pictures
        )

    def stream_span(self, drafts: tuple[int, ...], replay_tokens: int) -> Span:
        """The last token and its drafts. They all wait in the rings if no more than `replay_tokens` then do."""
        assert self.holding
        draws = self.drawer.draws(drafts)
        drafts = drafts[: len(draws) - 1]
        tokens, pending = (self.tokens[-1], *drafts), self.computed - self.settled
        unsettled = pending + len(tokens) if pending + len(tokens) <= replay_tokens else len(drafts)
        return Span(self.computed, tokens, self.holding.slot, self.holding.pages, draws, None, pending, unsettled)

    def advance(self, span: Span, result: SpanResult) -> Iterator[Update]:
        """Takes in what the span gave, one token at a time: whoever stops early keeps only the tokens that it heard of.

        A draft is accepted when it equals the token drawn at its position, so drafts cannot change the reply.
        """
        drafts = span.drafts
        self.computed, self.settled = span.end - len(drafts), span.end - span.unsettled
        self._scored.extend(result.scored)
        if not all(math.isfinite(entry.logprob) for entry in result.scored):
            yield _SPOILT
        elif self.gives is None and not self.remaining and not span.draws:
            yield self._update(None, None)
        for index, token in enumerate(result.tokens):
            logprobs = result.logprobs[index] if result.logprobs else None
            yield _SPOILT if token == NOT_FINITE else self._update(token, logprobs)
            if drafts[index : index + 1] != (token,):
                return
            self.computed += 1

    @property
    def _computable(self) -> int:
        return 0 if self.awaits_state else self.remaining

    @property
    def _is_scoring(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self._reply

    def _append(self, token: int) -> None:
        self._reply.append(token)
        self.drawer.note(token)

    def _update(self, token: int | None, logprobs: TokenLogprobs | None) -> Update:
        scored = self._scored.take() if self._is_scoring else NO_LOGPROBS
        cached = 0 if self.generated else self.cached_tokens
        if token is not None:
            self._append(token)
        if self.request.guide and (failure := self.request.guide.failure):
            return Update(finish_reason="error", error=failure)
        finish: FinishReason | None = None
        if token in self.request.stop_tokens:
            finish = "stop"
        elif self.generated >= self.request.max_tokens:
            finish = "length"
        return Update(token, logprobs, scored, cached, finish)

    def _pictures_within(self, count: int) -> Iterator[Placement]:
        pictures = self.request.pictures
        for index in range(bisect_right(pictures, self.computed, key=attrgetter("end")), len(pictures)):
            if not count or pictures[index].start >= self.computed + count:
                return
            yield pictures[index]

    def _scoring(self, start: int, end: int) -> Scoring | None:
        """Position p predicts prompt token p + 1. What was scored before a preemption is not scored again."""
        logprobs, first = self.request.params.prompt_logprobs, max(start, len(self._scored))
        if logprobs is None or self._reply or not (tokens := self.request.prompt[first + 1 : end + 1]):
            return None
        return Scoring(first - start, tuple(tokens), logprobs)
