"""One request's progress."""

import math
from bisect import bisect_right
from collections.abc import Container, Iterator
from functools import cached_property
from operator import attrgetter

from headrace.cache.state_cache import Holding
from headrace.core.pictures import Placement, cache_keys
from headrace.core.plan import MAX_STEP_TOKENS, NOT_FINITE, Save, Scoring, Span, SpanResult, TokenLogprobs
from headrace.core.request import FinishReason, Request, Update
from headrace.scheduler.draws import Drawer

_SPOILT = Update(finish_reason="error", error="the model's logits were not finite")


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = request.prompt  # shared with other requests until the reply's first token
        self.keys = cache_keys(request.prompt, request.pictures)  # the very same array, unless there are pictures
        self.arrival = self.steps_blocked = 0
        self.holding: Holding | None = None
        self.computed = 0  # how many of the tokens the state has consumed
        self.settled = 0  # how many of those are in the stored state; the others wait in its rings
        self.cached_tokens = len(request.prompt)  # the least that it has been admitted with
        self.marks: dict[int, float] = {}  # positions ahead that should get a checkpoint, with its chance
        self.reserved: dict[int, tuple[int, ...]] = {}  # blocks for those that this step saves
        self.awaited: tuple[Sequence, int] | None = None  # who is computing its opening, and up to where
        self.awaits_state = request.handover.takes > 0  # until then, its slot is void and `computed` counts pages
        self.gives = request.handover.gives
        self._scored: list[TokenLogprobs] = []
        for token in request.replied:
            self._append(token)

    @cached_property
    def drawer(self) -> Drawer:
        return Drawer(self.request)

    @property
    def remaining(self) -> int:
        return self.goal - self.computed

    @property
    def goal(self) -> int:
        return len(self.tokens) if self.gives is None else self.gives

    @property
    def backlog(self) -> int:
        """About how many tokens it has yet to compute as a prompt."""
        is_known = self.holding and not self.awaits_state
        return 0 if self.is_streaming else self.remaining if is_known else self.goal - self.request.handover.expected

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def is_streaming(self) -> bool:
        return self.remaining == 1 and self.generated > 0 and not self.awaits_state

    @property
    def restorable(self) -> int:
        """The most tokens that may come from a cache. The last must be computed, and any still to be scored."""
        is_scoring = self.request.params.prompt_logprobs is not None and not self.generated
        return len(self._scored) if is_scoring else len(self.tokens) - 1 if self.gives is None else self.gives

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
        tokens, pending = (self.tokens[-1], *drafts), self.computed - self.settled
        draws = tuple(self.drawer.draw(drafts[:count]) for count in range(len(tokens)))
        unsettled = pending + len(tokens) if pending + len(tokens) <= replay_tokens else len(drafts)
        return Span(self.computed, tokens, self.holding.slot, self.holding.pages, draws, None, pending, unsettled)

    def advance(self, span: Span, result: SpanResult) -> Iterator[Update]:
        """Takes in what the span gave, one token at a time: whoever stops early keeps only the tokens that it heard of.

        A draft is accepted when it equals the token drawn at its position, so drafts cannot change the reply.
        """
        drafts = span.drafts
        self.computed, self.settled = span.end - len(drafts), span.end - span.unsettled
        self._scored += result.scored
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

    def _append(self, token: int) -> None:
        if not self.generated:
            self.tokens = self.tokens[:]
            self.keys = self.keys if self.request.pictures else self.tokens
        self.tokens.append(token)
        if self.request.pictures:
            self.keys.append(token)
        self.drawer.note(token)

    def _update(self, token: int | None, logprobs: TokenLogprobs | None) -> Update:
        scored, cached = ((), 0) if self.generated else (tuple(self._scored), self.cached_tokens)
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
        if logprobs is None or not (tokens := self.request.prompt[first + 1 : end + 1]):
            return None
        return Scoring(first - start, tuple(tokens), logprobs)
