"""The bodies of chat and completion requests."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, StrictInt, Tag, model_validator

from headrace.api.bodies import Asking
from headrace.core.errors import RequestError
from headrace.core.fields import Fields, Items, Json
from headrace.core.sampling import MAX_LOGPROBS, SamplingParams
from headrace.core.structure import StructuredOutputs
from headrace.text.messages import ChatFields

MAX_CHOICES = 1024  # prompts times n

# For each, the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    "length_penalty": (1,),
    "guided_grammar": (),
    "modalities": (["text"],),
    "audio": (),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
}

Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
TokenIds = Items[StrictInt]


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    schema_: Json = Field(default={}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class Structure(Fields):
    """vLLM's."""

    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


class Generation(Asking):
    """What chat and completions share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    skip_special_tokens: bool = True

    max_tokens: int | None = None
    min_tokens: int = 0
    logit_bias: dict[int, float] = {}
    stop: str | Items[str] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool = False
    prompt_logprobs: Alternatives | None = None

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: Structure = Structure()
    guided_json: Json | str | None = None  # this and the next two: its older spellings
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None

    def choices(self, **own: Any) -> list[SamplingParams]:
        """The parameters of each of the n choices. With a seed, each has its own stream of random numbers."""
        self.refuse(UNSUPPORTED)
        params = self.params(structured_outputs=self._structure(), **own)
        return [params.for_choice(index) for index in range(self.n)]

    def _structure(self) -> StructuredOutputs | None:
        format, own = self.response_format, self.structured_outputs
        own.refuse({"grammar": (), "structural_tag": ()})
        if format.type == "json_schema" and not format.json_schema:
            raise RequestError("response_format of the type json_schema needs a json_schema", "response_format")
        schema = format.json_schema.schema_ if format.json_schema and format.type == "json_schema" else None
        asked: list[tuple[str, Any]] = [
            *(("json", each) for each in (schema, own.json_, self.guided_json)),
            *(("regex", each) for each in (own.regex, self.guided_regex)),
            *(("choice", each) for each in (own.choice, self.guided_choice)),
            ("json_object", own.json_object or format.type == "json_object" or None),
        ]
        if len(asked := [(kind, value) for kind, value in asked if value is not None]) > 1:
            raise RequestError("only one format of output can be asked for", "response_format")
        try:
            fields = {kind: json.loads(x) if kind == "json" and isinstance(x, str) else x for kind, x in asked}
        except (ValueError, RecursionError) as error:
            raise RequestError("the JSON schema is not valid JSON", "structured_outputs") from error
        return StructuredOutputs(**fields) if fields else None


class ChatBody(Generation, ChatFields):
    max_completion_tokens: Annotated[int, Field(ge=-1)] | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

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
