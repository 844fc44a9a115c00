"""Turns a request's sampling parameters and its output so far into the sampling metadata of its next token."""

import math
import time
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

import numpy as np

from headrace.core.plan import Offsets, SamplingMetadata, SharedOffsets
from headrace.core.request import Request
from headrace.core.tokens import Tokens

MAX_COPIED_OFFSETS = 256  # A request with more logit offsets than this shares one table of them among its tokens.
MAX_DRAFT_SECONDS = 0.025  # Once a sequence's metadata has cost this much in a step, its other drafts are dropped.
# These two are estimates, so that no clock affects how requests without a grammar are scheduled.
SECONDS_PER_EDIT = 8e-9  # To tabulate one change to a logit, and to apply it.
SECONDS_PER_PENALTY = 6e-7  # To work out the presence and frequency penalties of one token.


class SamplingState:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._params = request.params
        self._penalty = request.params.repetition_penalty or 1.0
        self._prompt = _PromptTokens.of(request.prompt) if self._penalty != 1 else None
        self._new_tokens = array("i")  # The reply's distinct tokens that the prompt lacks, if there is a penalty.
        self._bias = _FixedOffsets.of(request.params.logit_bias, _NO_TOKENS)
        self._bias_without_stops = self._bias
        if request.params.min_tokens:
            self._bias_without_stops = _FixedOffsets.of(request.params.logit_bias, request.stop_tokens)
        self._output_counts: Counter[int] = Counter()
        self._num_output_tokens = 0  # The number of output tokens.
        self.seconds = 0.0  # What its sampling has cost so far, here and in the model runner.
        self.runs_alone = False  # Whether its call's grammar matchers are too large for the choices to run together.

    def append(self, token: int) -> None:
        if self._is_new(token):
            self._new_tokens.append(token)
        self._output_counts[token] += 1
        self._num_output_tokens += 1
        if self._request.grammar_matcher:
            self._request.grammar_matcher.note(token)

    def prepare(self, drafts: Sequence[int] = ()) -> bool:
        """Starts computing the grammar mask that follows `drafts`, waits briefly, and returns whether it is ready."""
        if not self._request.grammar_matcher:
            return True
        start = time.perf_counter()
        is_ready = self._request.grammar_matcher.prepare(drafts)
        self.seconds += time.perf_counter() - start
        return is_ready

    def metadata_with_drafts(self, drafts: Sequence[int]) -> tuple[SamplingMetadata, ...]:
        """The metadata for the next token, and for the token after each draft, for as many as are cheap to make."""
        limit = self.seconds + MAX_DRAFT_SECONDS
        metadata = [self.metadata()]
        for count in range(1, len(drafts) + 1):
            if self.seconds > limit or not self.prepare(drafts[:count]):
                break
            metadata.append(self.metadata(drafts[:count]))
        return tuple(metadata)

    def metadata(self, drafts: Sequence[int] = ()) -> SamplingMetadata:
        """The metadata for the next token, supposing that the output first goes on with `drafts`."""
        params = self._params
        length = self._num_output_tokens + len(drafts)
        allowed = self._request.grammar_matcher.allowed(drafts) if self._request.grammar_matcher else b""
        forbids_stops = length < params.min_tokens and not allowed  # A grammar may allow only the end token.
        metadata = SamplingMetadata(
            seed=self._request.seed % 2**64,
            position=len(self._request.prompt) + length,
            temperature=1.0 if params.temperature is None else params.temperature,
            top_k=min(params.top_k or 0, 2**31 - 1),
            top_p=1.0 if params.top_p is None else params.top_p,
            min_p=params.min_p or 0.0,
            penalty=self._penalty,
            penalised=self._penalised(drafts),
            offsets=self._offsets(self._bias_without_stops if forbids_stops else self._bias, drafts),
            logprobs=params.logprobs,
            allowed=allowed,
        )
        self.seconds += metadata.num_edits * SECONDS_PER_EDIT
        return metadata

    def _is_new(self, token: int) -> bool:
        return self._prompt is not None and token not in self._output_counts and token not in self._prompt

    def _penalised(self, drafts: Sequence[int]) -> bytes:
        if self._prompt is None:
            return b""
        new_tokens = self._new_tokens + array("i", filter(self._is_new, set(drafts)))
        return self._prompt.distinct + new_tokens.tobytes()

    def _offsets(self, fixed: "_FixedOffsets", drafts: Sequence[int]) -> Offsets:
        params = self._params
        own = {}
        if params.presence_penalty or params.frequency_penalty:
            counts = self._output_counts + Counter(drafts) if drafts else self._output_counts
            self.seconds += len(counts) * SECONDS_PER_PENALTY
            for token, count in counts.items():
                if token not in fixed.forbidden:
                    bias = params.logit_bias.get(token, 0.0)
                    own[token] = bias - params.presence_penalty - params.frequency_penalty * count
        own |= dict.fromkeys(self._request.banned_tokens, -math.inf)
        return fixed.replaced_by(own)


_NO_TOKENS: frozenset[int] = frozenset()


class _PromptTokens:
    """The distinct tokens of a prompt. The choices of a request have one prompt object, and so share one of these."""

    # An entry holds its prompt, so no other object can take that id while the entry lives.
    _live: "WeakValueDictionary[int, _PromptTokens]" = WeakValueDictionary()

    def __init__(self, prompt: Tokens) -> None:
        self._prompt = prompt
        self.distinct = np.flatnonzero(np.bincount(prompt)).astype(np.int32).tobytes()
        self._sorted = np.frombuffer(self.distinct, np.int32)

    @classmethod
    def of(cls, prompt: Tokens) -> "_PromptTokens":
        shared = cls._live.get(id(prompt))
        if shared is None:
            shared = cls._live[id(prompt)] = cls(prompt)
        return shared

    def __contains__(self, token: int) -> bool:
        place = self._sorted.searchsorted(np.int32(token))
        return bool(place < len(self._sorted) and self._sorted[place] == token)


class _FixedOffsets:
    """A logit bias and some forbidden tokens, which are the same at every position and for every choice."""

    _live: "WeakValueDictionary[tuple[int, int], _FixedOffsets]" = WeakValueDictionary()

    def __init__(self, bias: Mapping[int, float], forbidden: frozenset[int]) -> None:
        self._bias = bias
        self.forbidden = forbidden
        offsets = {**bias, **dict.fromkeys(forbidden, -math.inf)}
        self._few: dict[int, float] = {}
        self._table: tuple[bytes, bytes] | None = None
        if len(offsets) <= MAX_COPIED_OFFSETS:
            self._few = offsets
        else:
            tokens = np.fromiter(offsets.keys(), np.int32)
            values = np.fromiter(offsets.values(), np.float32)
            order = tokens.argsort()
            self._table = (tokens[order].tobytes(), values[order].tobytes())

    @classmethod
    def of(cls, bias: Mapping[int, float], forbidden: frozenset[int]) -> "_FixedOffsets":
        key = (id(bias), id(forbidden))
        shared = cls._live.get(key)
        if shared is None:
            shared = cls._live[key] = cls(bias, forbidden)
        return shared

    def replaced_by(self, own: dict[int, float]) -> Offsets:
        if self._table:
            return SharedOffsets(*self._table, tuple(own.items()))
        return tuple((self._few | own).items())
