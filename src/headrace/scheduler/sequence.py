"""The scheduler's state for one request: its tokens, its blocks, its status, and how far it has been computed."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Container, Hashable, Iterator
from enum import Enum, auto
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from headrace.cache.kv_cache_manager import BlockTable
from headrace.core.logprobs import NO_LOGPROBS, FlatLogprobsBuilder
from headrace.core.multimodal import ImagePlaceholder, cache_keys
from headrace.core.plan import NOT_FINITE, PromptLogprobsRequest, SnapshotSave, Span, SpanResult, TokenLogprobs
from headrace.core.request import EngineOutput, FinishReason, Request
from headrace.core.tokens import JoinedTokens, Tokens
from headrace.scheduler.sampling_state import SamplingState

_NOT_FINITE_OUTPUT = EngineOutput(finish_reason="error", error="the model's logits were not finite")


class RequestStatus(Enum):
    WAITING = auto()  # It is in the waiting queue, and has never had blocks.
    WAITING_FOR_REMOTE_KVS = auto()  # It has blocks, and a KV connector is filling them.
    RUNNING = auto()
    PREEMPTED = auto()  # It gave up its blocks, and is back in the waiting queue.
    FINISHED = auto()


class AwaitedPrefix(NamedTuple):
    """A prefix that a waiting sequence shares with a running one, which has yet to compute it."""

    producer: "Sequence"
    num_tokens: int


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.status = RequestStatus.WAITING
        # The sequences of one API call, such as its `n` choices, have the same value here and share one fair share.
        self.call: Hashable = request if request.parent_id is None else request.parent_id
        self.arrival = 0  # The scheduler numbers sequences in the order that they were added.

        self._output_tokens = array("i")
        self.tokens = JoinedTokens(request.prompt, self._output_tokens)
        # A remote prefill computes exactly this many tokens, samples nothing, and keeps its blocks until it is aborted.
        self._num_prefill_only_tokens = request.kv_transfer_params.num_tokens_to_send
        self.num_prompt_tokens = len(request.prompt)
        if self._num_prefill_only_tokens is not None:
            self.num_prompt_tokens += len(request.resumed_output)

        self.block_table: BlockTable | None = None
        self.num_computed_tokens = 0  # While a connector loads its state, this counts only the pages that it has.
        # The state slot holds the recurrent state after this many tokens. Later updates wait in the replay buffers.
        self.num_committed_tokens = 0
        self.num_external_tokens = 0  # The length of the prefix that a KV connector is loading.
        self.num_cached_tokens = self.num_prompt_tokens  # The shortest cache hit of all its admissions so far.
        # Its tokens in batches whose results have not come back. Only a prefill's chunks may be in several at once.
        self.num_tokens_in_flight = 0
        self.last_batch = 0  # The number of the last batch in which it had its turn.
        self.is_aborted = False  # If set, it is scheduled no more, and ends when its batches have come back.

        # The positions that should get a snapshot, each with the probability that a later prompt will reuse it.
        self.snapshot_positions: dict[int, float] = {}
        self.snapshot_reservations: dict[int, tuple[int, ...]] = {}  # The blocks for those that are in flight.

        self.awaited_prefix: AwaitedPrefix | None = None
        self.num_steps_blocked = 0  # The steps that it has spent at the head of the waiting queue without room.
        self.blocked_at: int | None = None  # The scheduler's `_memory_version` when it last could not be admitted.

        self._prompt_logprobs = FlatLogprobsBuilder()
        for token in request.resumed_output:
            self._append_token(token)

    @cached_property
    def sampling_state(self) -> SamplingState:
        return SamplingState(self.request)

    @cached_property
    def prompt_keys(self) -> Tokens:
        """The prompt as the prefix cache compares it. It is the prompt's own array, unless there are images."""
        return cache_keys(self.request.prompt, self.request.images)

    @cached_property
    def keys(self) -> JoinedTokens:
        """The prompt and the output so far, as the prefix cache compares them."""
        return JoinedTokens(self.prompt_keys, self._output_tokens)

    @property
    def num_target_tokens(self) -> int:
        """How many tokens must be computed before it can sample its next token, or before a remote prefill is done."""
        if self._num_prefill_only_tokens is not None:
            return self._num_prefill_only_tokens
        return len(self.request.prompt) + len(self._output_tokens)

    @property
    def num_remaining_tokens(self) -> int:
        return self.num_target_tokens - self.num_computed_tokens

    @property
    def is_in_flight(self) -> bool:
        return self.num_tokens_in_flight > 0

    @property
    def num_scheduled_tokens(self) -> int:
        """The position at which its next chunk starts."""
        return self.num_computed_tokens + self.num_tokens_in_flight

    @property
    def num_unscheduled_tokens(self) -> int:
        return max(0, self.num_remaining_tokens - self.num_tokens_in_flight)

    @property
    def num_output_tokens(self) -> int:
        return len(self.request.prompt) + len(self._output_tokens) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        return self.status is RequestStatus.RUNNING and self.num_remaining_tokens == 1 and self.num_output_tokens > 0

    @property
    def backlog(self) -> int:
        """An estimate of the tokens that it still has to prefill. Routers compare workers by the sum of these."""
        if self.is_decoding:
            return 0
        if self.status is RequestStatus.RUNNING:
            return self.num_remaining_tokens
        expected = max(self.request.kv_transfer_params.num_expected_cached_tokens, self.num_external_tokens)
        return self.num_target_tokens - expected

    @property
    def max_cached_tokens(self) -> int:
        """The longest cache hit that it can use.

        The last token must be computed to get its logits, and so must every token whose log-probability is still due.
        """
        if self._needs_prompt_logprobs:
            return len(self._prompt_logprobs)
        if self._num_prefill_only_tokens is not None:
            return self._num_prefill_only_tokens
        return len(self.tokens) - 1

    def shares_prompt_with(self, other: "Sequence") -> bool:
        """Whether both are choices for the same prompt object. No token is compared."""
        own = self.request
        theirs = other.request
        has_same_images = own.images is theirs.images or not (own.images or theirs.images)
        return own.prompt is theirs.prompt and has_same_images and own.cache_salt == theirs.cache_salt

    def images_ahead(self, encoded: Container[bytes], lookahead: int) -> Iterator[ImagePlaceholder]:
        """The images within its next `lookahead` tokens, up to and including the first that is not yet encoded."""
        if self.status is not RequestStatus.RUNNING:
            return
        for placeholder in self._images_within(min(lookahead, self.num_unscheduled_tokens)):
            yield placeholder
            if placeholder.image.key not in encoded:
                return

    def num_schedulable_tokens(self, encoded: Container[bytes], lookahead: int) -> int:
        """How many of its unscheduled tokens come before the first image that is not yet encoded."""
        for start, image in self.images_ahead(encoded, lookahead):
            if image.key not in encoded:
                return max(0, start - self.num_scheduled_tokens)
        return self.num_unscheduled_tokens

    def prefill_span(self, num_tokens: int, saves: tuple[SnapshotSave, ...]) -> Span:
        """The next chunk of a chunked prefill. The last chunk also samples a token."""
        assert self.block_table
        start = self.num_scheduled_tokens
        end = start + num_tokens
        samples = end == len(self.tokens) and self.request.max_tokens > 0
        return Span(
            start=start,
            tokens=tuple(self.tokens[start:end]),
            slot=self.block_table.slot,
            pages=self.block_table.pages,
            draws=(self.sampling_state.metadata(),) if samples else (),
            scoring=self._prompt_logprobs_request(start, end),
            saves=saves,
            images=tuple((position, image.key) for position, image in self._images_within(num_tokens)),
        )

    def decode_span(self, draft_tokens: tuple[int, ...], max_replay_tokens: int) -> Span:
        """The last sampled token, followed by the draft tokens to verify.

        Drafts are never committed to the recurrent state, because they may be rejected. The other tokens also stay in
        the replay buffers, for as long as no more than `max_replay_tokens` then wait there.
        """
        assert self.block_table
        metadata = self.sampling_state.metadata_with_drafts(draft_tokens)
        draft_tokens = draft_tokens[: len(metadata) - 1]
        tokens = (self.tokens[-1], *draft_tokens)
        num_pending = self.num_computed_tokens - self.num_committed_tokens
        num_uncommitted = num_pending + len(tokens)
        if num_uncommitted > max_replay_tokens:
            num_uncommitted = len(draft_tokens)
        return Span(
            start=self.num_computed_tokens,
            tokens=tokens,
            slot=self.block_table.slot,
            pages=self.block_table.pages,
            draws=metadata,
            pending=num_pending,
            unsettled=num_uncommitted,
        )

    def mark_computed(self, span: Span) -> None:
        """Counts a span that has run, apart from its drafts. `take_outputs` counts those as they are accepted."""
        self.num_computed_tokens = span.end - len(span.drafts)
        self.num_committed_tokens = span.end - span.unsettled

    def take_outputs(self, span: Span, result: SpanResult) -> Iterator[EngineOutput]:
        """Appends the sampled tokens one at a time, so that a caller that stops early leaves the rest out.

        A draft is accepted only if it equals the token sampled at its position, so drafts cannot change the output.
        """
        self._prompt_logprobs.extend(result.scored)
        if not all(math.isfinite(entry.logprob) for entry in result.scored):
            yield _NOT_FINITE_OUTPUT
        elif self._num_prefill_only_tokens is None and not self.num_remaining_tokens and not span.draws:
            yield self._output(None, None)  # With `max_tokens` of 0, a request only scores its prompt.
        drafts = span.drafts
        for index, token in enumerate(result.tokens):
            if token == NOT_FINITE:
                yield _NOT_FINITE_OUTPUT
            else:
                yield self._output(token, result.logprobs[index] if result.logprobs else None)
            if index >= len(drafts) or drafts[index] != token:
                return
            self.num_computed_tokens += 1

    @property
    def _needs_prompt_logprobs(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self._output_tokens

    def _append_token(self, token: int) -> None:
        self._output_tokens.append(token)
        self.sampling_state.append(token)

    def _output(self, token: int | None, logprobs: TokenLogprobs | None) -> EngineOutput:
        prompt_logprobs = self._prompt_logprobs.take() if self._needs_prompt_logprobs else NO_LOGPROBS
        num_cached_tokens = 0 if self.num_output_tokens else self.num_cached_tokens
        if token is not None:
            self._append_token(token)
        matcher = self.request.grammar_matcher
        if matcher and matcher.failure:
            return EngineOutput(finish_reason="error", error=matcher.failure)
        finish_reason: FinishReason | None = None
        if token in self.request.stop_tokens:
            finish_reason = "stop"
        elif self.num_output_tokens >= self.request.max_tokens:
            finish_reason = "length"
        return EngineOutput(token, logprobs, prompt_logprobs, num_cached_tokens, finish_reason)

    def _images_within(self, num_tokens: int) -> Iterator[ImagePlaceholder]:
        """The images that overlap its next `num_tokens` tokens."""
        images = self.request.images
        first = bisect_right(images, self.num_scheduled_tokens, key=attrgetter("end"))
        for index in range(first, len(images)):
            if not num_tokens or images[index].start >= self.num_scheduled_tokens + num_tokens:
                return
            yield images[index]

    def _prompt_logprobs_request(self, start: int, end: int) -> PromptLogprobsRequest | None:
        """Position p predicts prompt token p + 1. What was scored before a preemption is not scored again."""
        num_logprobs = self.request.params.prompt_logprobs
        if num_logprobs is None or self._output_tokens:
            return None
        first = max(start, len(self._prompt_logprobs))
        tokens = self.request.prompt[first + 1 : end + 1]
        if not tokens:
            return None
        return PromptLogprobsRequest(first - start, tuple(tokens), num_logprobs)
