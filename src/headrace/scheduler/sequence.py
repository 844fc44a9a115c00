"""One request's progress."""

import math
from collections import Counter
from functools import cached_property

from headrace.cache.state_cache import Holding
from headrace.core.plan import Draw, Scoring, Span, SpanResult, TokenLogprobs
from headrace.core.request import FinishReason, Request, Update


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.computed = 0  # how many of the tokens the state has consumed
        self.holding = Holding()
        self._replied: Counter[int] = Counter()
        self._scored: list[TokenLogprobs] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def next_span(self, count: int) -> Span:
        start, end = self.computed, self.computed + count
        draw = self._draw() if end == len(self.tokens) and self.request.max_tokens else None
        tokens = tuple(self.tokens[start:end])
        return Span(start, tokens, self.holding.slot, self.holding.pages, draw, self._scoring(start, end))

    def advance(self, span: Span, result: SpanResult) -> Update | None:
        """Takes in what the span gave. There is an update once every token has been consumed."""
        if result.failed:
            return Update(finish_reason="error", error="the model's logits were not finite")
        self.computed = span.end
        self._scored += result.scored
        if self.pending:
            return None
        scored = () if self.generated else tuple(self._scored)
        if result.token is not None:
            self.tokens.append(result.token)
            self._replied[result.token] += 1
        finish: FinishReason | None = None
        if result.token in self.request.stop_tokens:
            finish = "stop"
        elif self.generated >= self.request.max_tokens:
            finish = "length"
        return Update(result.token, result.logprobs, scored, finish)

    def _scoring(self, start: int, end: int) -> Scoring | None:
        """Position p predicts prompt token p + 1. What was scored before a preemption is not scored again."""
        logprobs, first = self.request.params.prompt_logprobs, max(start, len(self._scored))
        if logprobs is None or not (tokens := self.request.prompt[first + 1 : end + 1]):
            return None
        return Scoring(first - start, tokens, logprobs)

    def _draw(self) -> Draw:
        params = self.request.params
        return Draw(
            seed=self.request.seed,
            position=len(self.tokens),
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=params.top_k or 0,
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
            edits=self._edits(),
            logprobs=params.logprobs,
        )

    def _edits(self) -> tuple[tuple[int, float, float], ...]:
        params = self.request.params
        offsets = dict(params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._replied.items():
                offsets[token] = offsets.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
        if self.generated < params.min_tokens:
            offsets |= dict.fromkeys(self.request.stop_tokens, -math.inf)
        penalty = params.repetition_penalty or 1.0
        seen = self._prompt_tokens | self._replied.keys() if penalty != 1 else set()
        return tuple((token, penalty if token in seen else 1.0, offsets.get(token, 0.0)) for token in {*seen, *offsets})

    @cached_property
    def _prompt_tokens(self) -> set[int]:
        return set(self.request.prompt)
