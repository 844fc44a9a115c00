"""A request as the engine sees it, and the outputs that the engine returns for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from headrace.core.logprobs import NO_LOGPROBS, FlatLogprobs
from headrace.core.multimodal import ImagePlaceholder
from headrace.core.plan import TokenLogprobs
from headrace.core.sampling import SamplingParams
from headrace.core.tokens import Tokens

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class EngineOutput:
    """At most one new token of a request. The request's last output, and no other, has a finish reason."""

    token: int | None = None
    logprobs: TokenLogprobs | None = None
    # The first output has the log-probabilities of every prompt token but the first, if they were asked for.
    prompt_logprobs: FlatLogprobs = field(default_factory=lambda: NO_LOGPROBS)
    num_cached_tokens: int = 0  # The first output says how many prompt tokens did not have to be computed.
    finish_reason: FinishReason | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class PromptProgress:
    """How far a prefill has come. The fields are those of `prompt_progress` in llama.cpp's server."""

    total: int  # The tokens of the prompt.
    cache: int  # Those that did not have to be computed.
    processed: int  # Those that are done, including the cached ones. After a preemption, this may fall.
    time_ms: int  # The time since the prefill began.

    @property
    def tokens_per_second(self) -> float | None:
        """The mean speed so far, or None until something has been computed."""
        if self.processed <= self.cache or not self.time_ms:
            return None
        return 1000 * (self.processed - self.cache) / self.time_ms

    @property
    def seconds_left(self) -> float | None:
        """The time that the rest would take at that speed."""
        speed = self.tokens_per_second
        return (self.total - self.processed) / speed if speed else None


@dataclass(frozen=True)
class GrammarSpec:
    """Everything that a grammar matcher is built from, so that another worker can build the same one."""

    grammar: str | None  # The answer must follow this. The reasoning before it is free.
    budget: int | None  # The reasoning is closed after this many tokens.
    is_chat: bool  # Only a chat's output can have reasoning.
    thinking: bool  # Whether the output begins inside the reasoning.


class GrammarMatcher(Protocol):
    """Structured output: narrows the tokens that one request may sample next."""

    @property
    def rules(self) -> GrammarSpec: ...

    @property
    def failure(self) -> str:
        """Why the grammar can no longer be enforced, or the empty string while it can."""

    @property
    def grown_bytes(self) -> int:
        """An estimate of the memory that matching has taken so far."""

    def prepare(self, drafts: Sequence[int]) -> bool:
        """Starts to compute `allowed` on another thread, and waits a moment. Returns whether it is ready."""

    def allowed(self, drafts: Sequence[int]) -> bytes:
        """The grammar bitmask for the next token, supposing that the output first goes on with `drafts`."""

    def note(self, token: int) -> None:
        """Advances the matcher past a sampled token."""


@dataclass(frozen=True, slots=True)
class KVTransferParams:
    """One worker's part in disaggregated prefill. Every number is the length of a prefix of the request's tokens."""

    num_remote_tokens: int = 0  # Another worker will send the KV state of this prefix, unless it is cached here.
    # If set, the worker computes only this prefix, samples nothing, and holds the state for another worker to pull.
    num_tokens_to_send: int | None = None
    is_cache_only: bool = False  # If set, the worker computes nothing, and sends as much of that prefix as is cached.
    num_expected_cached_tokens: int = 0  # The router expects a hit of this length. It serves only to estimate the load.


@dataclass(frozen=True, eq=False)
class Request:
    """A request that has been validated: its tokens are in the vocabulary, and alone it fits the block pool."""

    prompt: Tokens  # It is never changed, so several requests may share it.
    params: SamplingParams
    max_tokens: int
    seed: int
    stop_tokens: frozenset[int]
    # This is called on the engine's thread, so it must be quick. Returning True finishes the request, as a stop.
    on_output: Callable[[EngineOutput], bool | None]
    cache_salt: bytes = b""  # Only requests with the same salt share cached state.
    message_ends: Sequence[int] = ()  # The positions in the prompt where a chat message ends, in order.
    images: Sequence[ImagePlaceholder] = ()  # In the order of their positions.
    grammar_matcher: GrammarMatcher | None = None
    banned_tokens: tuple[int, ...] = ()  # These are never sampled.
    resumed_output: Sequence[int] = ()  # The tokens that another worker generated before it failed.
    kv_transfer_params: KVTransferParams = KVTransferParams()
    parent_id: int | None = None  # Shared by the requests of one call: its `n` choices, or its batch of prompts.
    # This is called as the prefill begins and after each of its chunks, before any output. It must not block.
    on_progress: Callable[[PromptProgress], None] | None = None
