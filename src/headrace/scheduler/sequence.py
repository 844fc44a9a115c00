"""One request's progress."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Container, Hashable, Iterator
from functools import cached_property
from operator import attrgetter

from headrace.cache.kv_cache_manager import BlockTable
from headrace.core.logprobs import NO_LOGPROBS, FlatLogprobsBuilder
from headrace.core.multimodal import ImagePlaceholder, cache_keys
from headrace.core.plan import (
    MAX_NUM_BATCHED_TOKENS,
    NOT_FINITE,
    PromptLogprobsRequest,
    SnapshotSave,
    Span,
    SpanResult,
    TokenLogprobs,
)
from headrace.core.request import EngineOutput, FinishReason, Request
from headrace.core.tokens import JoinedTokens, Tokens
from headrace.scheduler.sampling_state import SamplingState

_SPOILT = EngineOutput(finish_reason="error", error="the model's logits were not finite")


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.call: Hashable = request if request.parent_id is None else request.parent_id
        self._reply = array("i")
        self.tokens = JoinedTokens(request.prompt, self._reply)
        # To a worker that only computes state for another, the reply so far is more prompt.
        self.num_prompt_tokens = len(request.prompt) + (
            0 if request.kv_transfer_params.num_tokens_to_send is None else len(request.resumed_output)
        )
        self.arrival = 0
        self.steps_blocked = 0  # That it has spent at the head of the queue, without room.
        self.blocked_at: int | None = None  # The scheduler's count of releases when it last found no room.
        self.block_table: BlockTable | None = None
        self.num_computed_tokens = 0  # how many of the tokens the state has consumed
        self.num_committed_tokens = 0  # how many of those are in the stored state; the others wait in its rings
        self.num_cached_tokens = self.num_prompt_tokens  # the least that it has been admitted with
        self.snapshot_positions: dict[int, float] = {}  # positions ahead that should get a checkpoint, with its chance
        self.snapshot_reservations: dict[int, tuple[int, ...]] = {}  # blocks for those that this step saves
        self.awaited_prefix: tuple[Sequence, int] | None = None  # who is computing its opening, and up to where
        self.awaits_remote_kv = (
            request.kv_transfer_params.num_remote_tokens > 0
        )  # until then, its slot is void and `computed` counts pages
        self.num_tokens_to_send = request.kv_transfer_params.num_tokens_to_send
        self._scored = FlatLogprobsBuilder()
        for token in request.resumed_output:
            self._append(token)

    @cached_property
    def sampling_state(self) -> SamplingState:
        return SamplingState(self.request)

    @cached_property
    def prompt_keys(self) -> Tokens:
        """The prompt as the prefix cache compares it. It is the very same array, unless there are pictures."""
        return cache_keys(self.request.prompt, self.request.images)

    @cached_property
    def keys(self) -> JoinedTokens:
        return JoinedTokens(self.prompt_keys, self._reply)

    @property
    def num_remaining_tokens(self) -> int:
        return self.num_target_tokens - self.num_computed_tokens

    @property
    def num_target_tokens(self) -> int:
        return (
            len(self.request.prompt) + len(self._reply) if self.num_tokens_to_send is None else self.num_tokens_to_send
        )

    @property
    def backlog(self) -> int:
        """About how many tokens it has yet to compute as a prompt."""
        is_known = self.block_table and not self.awaits_remote_kv
        return (
            0
            if self.is_decoding
            else self.num_remaining_tokens
            if is_known
            else self.num_target_tokens - self.request.kv_transfer_params.num_expected_cached_tokens
        )

    @property
    def num_output_tokens(self) -> int:
        return len(self.request.prompt) + len(self._reply) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_remaining_tokens == 1 and self.num_output_tokens > 0 and not self.awaits_remote_kv

    @property
    def max_cached_tokens(self) -> int:
        """The most tokens that may come from a cache. The last must be computed, and any still to be scored."""
        if self._is_scoring:
            return len(self._scored)
        return len(self.tokens) - 1 if self.num_tokens_to_send is None else self.num_tokens_to_send

    def shares_prompt_with(self, other: "Sequence") -> bool:
        """Whether they are choices for the very same prompt. No token is compared."""
        own = self.request
        theirs = other.request
        has_same_images = own.images is theirs.images or not (own.images or theirs.images)
        return own.prompt is theirs.prompt and has_same_images and own.cache_salt == theirs.cache_salt

    def images_ahead(self, encoded: Container[bytes]) -> Iterator[ImagePlaceholder]:
        """Those that its next step could reach, up to the first that is not encoded."""
        for placement in self._images_within(min(MAX_NUM_BATCHED_TOKENS, self._computable)):
            yield placement
            if placement.image.key not in encoded:
                return

    def ready(self, encoded: Container[bytes]) -> int:
        """How many of its remaining tokens need not wait for a picture."""
        missing = (start for start, image in self.images_ahead(encoded) if image.key not in encoded)
        return min(self._computable, max(0, next(missing, self.num_target_tokens) - self.num_computed_tokens))

    def take_state(self) -> None:
        """Once another worker's has been written into its blocks."""
        self.num_computed_tokens = self.num_committed_tokens = self.request.kv_transfer_params.num_remote_tokens
        self.awaits_remote_kv = False

    def prefill_span(self, count: int, saves: tuple[SnapshotSave, ...]) -> Span:
        assert self.block_table
        start, end = self.num_computed_tokens, self.num_computed_tokens + count
        draws = (self.sampling_state.metadata(),) if end == len(self.tokens) and self.request.max_tokens else ()
        tokens, scoring = tuple(self.tokens[start:end]), self._scoring(start, end)
        images = tuple((first, image.key) for first, image in self._images_within(count))
        return Span(
            start, tokens, self.block_table.slot, self.block_table.pages, draws, scoring, saves=saves, images=images
        )

    def decode_span(self, drafts: tuple[int, ...], replay_tokens: int) -> Span:
        """The last token and its drafts. They all wait in the rings if no more than `replay_tokens` then do."""
        assert self.block_table
        draws = self.sampling_state.metadata_with_drafts(drafts)
        drafts = drafts[: len(draws) - 1]
        tokens, pending = (self.tokens[-1], *drafts), self.num_computed_tokens - self.num_committed_tokens
        unsettled = pending + len(tokens) if pending + len(tokens) <= replay_tokens else len(drafts)
        return Span(
            self.num_computed_tokens,
            tokens,
            self.block_table.slot,
            self.block_table.pages,
            draws,
            None,
            pending,
            unsettled,
        )

    def advance(self, span: Span, result: SpanResult) -> Iterator[EngineOutput]:
        """Takes in what the span gave, one token at a time: whoever stops early keeps only the tokens that it heard of.

        A draft is accepted when it equals the token drawn at its position, so drafts cannot change the reply.
        """
        drafts = span.drafts
        self.num_computed_tokens, self.num_committed_tokens = span.end - len(drafts), span.end - span.unsettled
        self._scored.extend(result.scored)
        if not all(math.isfinite(entry.logprob) for entry in result.scored):
            yield _SPOILT
        elif self.num_tokens_to_send is None and not self.num_remaining_tokens and not span.draws:
            yield self._update(None, None)
        for index, token in enumerate(result.tokens):
            logprobs = result.logprobs[index] if result.logprobs else None
            yield _SPOILT if token == NOT_FINITE else self._update(token, logprobs)
            if drafts[index : index + 1] != (token,):
                return
            self.num_computed_tokens += 1

    @property
    def _computable(self) -> int:
        return 0 if self.awaits_remote_kv else self.num_remaining_tokens

    @property
    def _is_scoring(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self._reply

    def _append(self, token: int) -> None:
        self._reply.append(token)
        self.sampling_state.append(token)

    def _update(self, token: int | None, logprobs: TokenLogprobs | None) -> EngineOutput:
        scored = self._scored.take() if self._is_scoring else NO_LOGPROBS
        cached = 0 if self.num_output_tokens else self.num_cached_tokens
        if token is not None:
            self._append(token)
        if self.request.grammar_matcher and (failure := self.request.grammar_matcher.failure):
            return EngineOutput(finish_reason="error", error=failure)
        finish: FinishReason | None = None
        if token in self.request.stop_tokens:
            finish = "stop"
        elif self.num_output_tokens >= self.request.max_tokens:
            finish = "length"
        return EngineOutput(token, logprobs, scored, cached, finish)

    def _images_within(self, count: int) -> Iterator[ImagePlaceholder]:
        images = self.request.images
        for index in range(bisect_right(images, self.num_computed_tokens, key=attrgetter("end")), len(images)):
            if not count or images[index].start >= self.num_computed_tokens + count:
                return
            yield images[index]

    def _scoring(self, start: int, end: int) -> PromptLogprobsRequest | None:
        """Position p predicts prompt token p + 1. What was scored before a preemption is not scored again."""
        logprobs, first = self.request.params.prompt_logprobs, max(start, len(self._scored))
        if logprobs is None or self._reply or not (tokens := self.request.prompt[first + 1 : end + 1]):
            return None
        return PromptLogprobsRequest(first - start, tuple(tokens), logprobs)
