"""A request as the engine sees it, and what the engine says about it."""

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
    """At most one token. A request's last update, and no other, has a finish reason."""

    token: int | None = None
    logprobs: TokenLogprobs | None = None
    # On the first update: those of every prompt token but the first.
    prompt_logprobs: FlatLogprobs = field(default_factory=lambda: NO_LOGPROBS)
    num_cached_tokens: int = 0  # On the first update: how many prompt tokens were not computed.
    finish_reason: FinishReason | None = None
    error: str | None = None


@dataclass(frozen=True)
class GrammarSpec:
    """All that a guide is made from."""

    grammar: str | None  # of the answer
    budget: int | None  # of the thought
    is_chat: bool
    thinking: bool  # as the reply begins


class GrammarMatcher(Protocol):
    """Narrows the choice of one reply's tokens."""

    @property
    def rules(self) -> GrammarSpec: ...

    @property
    def failure(self) -> str:
        """Why it cannot go on, if it cannot."""

    @property
    def grown_bytes(self) -> int:
        """About how much memory its grammar matcher has taken."""

    def prepare(self, drafts: Sequence[int]) -> bool:
        """Starts to work out `allowed`, and waits a moment. False if it is not ready yet."""

    def allowed(self, drafts: Sequence[int]) -> bytes:
        """As in `SamplingMetadata`, for the next token, supposing that the reply first goes on with `drafts`."""

    def note(self, token: int) -> None: ...


@dataclass(frozen=True, slots=True)
class KVTransferParams:
    """A request's part in a relay of workers. Numbers are of tokens, from the prompt's start."""

    num_remote_tokens: int = 0  # whose state another worker sends, unless this one has it
    num_tokens_to_send: int | None = (
        None  # it computes only these, draws nothing, and holds their state until it is aborted
    )
    is_cache_only: bool = False  # it computes none at all, and gives as many as the cache has
    num_expected_cached_tokens: int = 0  # that it should not have to compute; only for telling the load


@dataclass(frozen=True, eq=False)
class Request:
    """Already checked against the model: the tokens are in its vocabulary, and prompt plus reply fit alone."""

    prompt: Tokens  # never changed, so requests may share it
    params: SamplingParams
    max_tokens: int
    seed: int
    stop_tokens: frozenset[int]
    # Called on the engine's thread, so it must be quick. Returning True ends the request there, as a stop.
    on_output: Callable[[EngineOutput], bool | None]
    cache_salt: bytes = b""  # only requests with the same one share cached state
    message_ends: Sequence[int] = ()  # positions in the prompt where a message ends, in order
    images: Sequence[ImagePlaceholder] = ()  # in order
    grammar_matcher: GrammarMatcher | None = None
    banned_tokens: tuple[int, ...] = ()  # tokens that it never draws
    resumed_output: Sequence[int] = ()  # the start of its reply, which another worker gave
    kv_transfer_params: KVTransferParams = KVTransferParams()
    parent_id: int | None = None  # Shared by the requests of one call: its `n` choices, or its batch of prompts.
