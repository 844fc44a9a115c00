"""Request bodies. Unknown fields and nulls are accepted; a known field that cannot be honoured is refused by name."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, StrictInt, Tag, model_validator

from headrace.core.errors import RequestError
from headrace.core.sampling import MAX_LOGPROBS, SamplingParams

MAX_CHOICES = 1024  # prompts times n
MAX_SALT_LENGTH = 1024

# For each, the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "length_penalty": (1,),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    **{f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")},
    "modalities": (["text"],),
    "audio": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
}

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("expected a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    """What chat and completions share."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    skip_special_tokens: bool = True

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    prompt_logprobs: Alternatives | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] = ""

    def refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        for name, harmless in UNSUPPORTED.items():
            if name in extra and extra[name] not in harmless and (name, extra.get("tool_choice")) != ("tools", "none"):
                raise RequestError(f"{name} is not supported", name, "unsupported_parameter")

    def choices(self, **own: Any) -> list[SamplingParams]:
        """The parameters of each of the n choices. With a seed, each has its own stream of random numbers."""
        shared = {name: getattr(self, name) for name in SamplingParams.__dataclass_fields__ if name != "logprobs"}
        params = SamplingParams(**(shared | own))
        return [params if self.seed is None else replace(params, seed=self.seed + index) for index in range(self.n)]


class ChatBody(Generation):
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self


def _prompt_form(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "text"
    first = prompt[0] if prompt else 0
    return "texts" if isinstance(first, str) else "lists" if isinstance(first, list) else "ids"


class CompletionBody(Generation):
    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[TokenIds, Tag("ids")]
        | Annotated[list[str], Field(max_length=MAX_CHOICES), Tag("texts")]
        | Annotated[list[TokenIds], Field(max_length=MAX_CHOICES), Tag("lists")],
        Discriminator(_prompt_form),
    ]
    max_tokens: int | None = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        return list(self.prompt) if _prompt_form(self.prompt) in ("texts", "lists") else [self.prompt]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the number of prompts times n must be at most {MAX_CHOICES}")
        return self
