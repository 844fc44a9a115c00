"""The bodies of chat and completion requests."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Discriminator, Field, StrictInt, Tag, model_validator

from headrace.api.bodies import GenerationBody
from headrace.core.api_fields import ALIASES, UNSUPPORTED, StructuredOutputFields
from headrace.core.fields import FailFastList, RequestModel
from headrace.core.sampling import MAX_LISTED_TOKENS, MAX_LOGPROBS, SamplingParams
from headrace.text.messages import ChatFields

MAX_CHOICES = 1024  # The limit on the number of prompts times `n`.

# llama.cpp's default order of the samplers that Headrace has. Its clients send it with every request.
DEFAULT_SAMPLERS = ["top_k", "top_p", "min_p", "temperature"]

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenIds = FailFastList[StrictInt]


class StreamOptions(RequestModel):
    include_usage: bool = False


def _read_logit_bias(given: Any) -> dict[int, float]:
    """Parses `logit_bias`. As in llama.cpp, it may also be a list of pairs, and a bias of `false` bans a token."""
    if not isinstance(given, dict | list) or len(given) > MAX_LISTED_TOKENS:
        raise ValueError(f"expected an object with at most {MAX_LISTED_TOKENS:,} token ids")
    try:
        pairs = given.items() if isinstance(given, dict) else given
        return {int(token): -100.0 if bias is False else float(bias) for token, bias in pairs}
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError("expected token ids, each with a number") from error


class OpenAIBody(GenerationBody, StructuredOutputFields):
    """The fields that Chat Completions and Completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    # These two are llama.cpp's.
    return_progress: bool = False
    timings_per_token: bool = False

    max_tokens: int | None = None
    min_tokens: int = 0
    logit_bias: Annotated[dict[int, float], BeforeValidator(_read_logit_bias)] = {}
    stop: str | FailFastList[str] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    prompt_logprobs: NumLogprobs | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_aliases(cls, fields: Any) -> Any:
        """Copies llama.cpp's fields to Headrace's names. For Completions, `max_completion_tokens` is an alias too."""
        if not isinstance(fields, dict):
            return fields
        renamed = {name: fields[alias] for alias, name in ALIASES.items() if fields.get(alias) is not None}
        if "max_tokens" in renamed:
            renamed["max_completion_tokens"] = None
        elif "max_completion_tokens" not in cls.model_fields and fields.get("max_completion_tokens") is not None:
            renamed["max_tokens"] = fields["max_completion_tokens"]
        if fields.get("n_predict") == -2:  # This is llama.cpp's way to say: until the context is full.
            renamed["max_tokens"] = -1
        return fields | renamed if renamed else fields

    def params_per_choice(self, **overrides: Any) -> list[SamplingParams]:
        """Returns the sampling parameters of each of the `n` choices. With a seed, each choice gets its own."""
        self.reject_unsupported(UNSUPPORTED)
        self._reject_unsupported_samplers()
        params = self.build_sampling_params(structured_outputs=self.to_structured_outputs(), **overrides)
        return [params.for_choice(index) for index in range(self.n)]

    def _reject_unsupported_samplers(self) -> None:
        """Rejects llama.cpp's `repeat_last_n` and `samplers` only where they would change the result."""
        if self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1):
            self.reject_unsupported({"repeat_last_n": (-1, 64)})
        samplers = (self.model_extra or {}).get("samplers")
        names = samplers.split(";", 64) if isinstance(samplers, str) else samplers
        known_samplers = [name for name in names if name in DEFAULT_SAMPLERS] if isinstance(names, list) else []
        if known_samplers != DEFAULT_SAMPLERS:
            self.reject_unsupported({"samplers": ([], "")})


class ChatBody(OpenAIBody, ChatFields):
    max_completion_tokens: Annotated[int, Field(ge=-1)] | None = None
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


def _prompt_form(prompt: Any) -> str:
    """Tells apart the four forms of `prompt`: one text, one list of token ids, or a batch of either."""
    if not isinstance(prompt, list):
        return "text"
    if prompt and isinstance(prompt[0], str):
        return "texts"
    if prompt and isinstance(prompt[0], list):
        return "lists"
    return "ids"


class CompletionBody(OpenAIBody):
    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[TokenIds, Tag("ids")]
        | Annotated[list[str], Field(max_length=MAX_CHOICES), Tag("texts")]
        | Annotated[list[TokenIds], Field(max_length=MAX_CHOICES), Tag("lists")],
        Discriminator(_prompt_form),
    ]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: NumLogprobs | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        return list(self.prompt) if _prompt_form(self.prompt) in ("texts", "lists") else [self.prompt]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the number of prompts times n must be at most {MAX_CHOICES}")
        return self
