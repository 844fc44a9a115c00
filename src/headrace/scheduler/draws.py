"""What a request's sampling parameters come to at each position."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence

from headrace.core.plan import Draw
from headrace.core.request import Request


class Drawer:
    def __init__(self, request: Request) -> None:
        self._request, self._params = request, request.params
        self._penalty = request.params.repetition_penalty or 1.0
        self._seen = set(request.prompt) if self._penalty != 1 else set()
        self._seen_in_order = array("i", self._seen)
        self._replied: Counter[int] = Counter()
        self._length = 0  # of the reply

    def note(self, token: int) -> None:
        self._replied[token] += 1
        self._length += 1
        if self._request.guide:
            self._request.guide.note(token)
        if self._penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self._seen_in_order.append(token)

    def draw(self, drafts: Sequence[int] = ()) -> Draw:
        """For the next token, supposing that the reply first goes on with `drafts`."""
        params, length = self._params, self._length + len(drafts)
        offsets = dict(params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in (self._replied + Counter(drafts) if drafts else self._replied).items():
                offsets[token] = offsets.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
        offsets |= dict.fromkeys(self._request.banned, -math.inf)
        allowed = self._request.guide.allowed(drafts) if self._request.guide else b""
        if length < params.min_tokens and not allowed:  # a grammar may leave nothing but the end
            offsets |= dict.fromkeys(self._request.stop_tokens, -math.inf)
        penalised = (
            (self._seen_in_order + array("i", set(drafts) - self._seen)).tobytes() if self._penalty != 1 else b""
        )
        return Draw(
            seed=self._request.seed,
            position=len(self._request.prompt) + length,
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=params.top_k or 0,
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
            penalty=self._penalty,
            penalised=penalised,
            offsets=tuple(offsets.items()),
            logprobs=params.logprobs,
            allowed=allowed,
        )
