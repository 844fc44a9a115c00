"""Parses the keywords of `LLM.chat`. A keyword that the HTTP API knows never becomes a variable of the template."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from headrace.core.api_fields import ALIASES, UNSUPPORTED, StructuredOutputFields
from headrace.core.errors import RequestError, as_request_error
from headrace.core.sampling import SamplingParams
from headrace.core.structured_outputs import schema_of_class
from headrace.text.conversation import Conversation
from headrace.text.messages import ChatFields

# Maps each keyword that belongs in SamplingParams to its name there.
_SAMPLING_KEYWORDS = {name: name for name in SamplingParams.__dataclass_fields__}
_SAMPLING_KEYWORDS |= {alias: name for alias, name in ALIASES.items() if name in _SAMPLING_KEYWORDS}
_SAMPLING_KEYWORDS |= {"max_completion_tokens": "max_tokens", "top_logprobs": "logprobs"}

# Maps each keyword that `LLM.chat` cannot honour to its neutral values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = UNSUPPORTED | {
    "n": (1,),
    "n_cmpl": (1,),
    "repeat_last_n": (-1, 64),
    "samplers": ([],),
    "skip_special_tokens": (True,),
}
del _UNSUPPORTED["documents"]  # It is a variable of the templates that take documents.

# These fields of the HTTP API cannot change the output, so they are accepted and ignored.
_IGNORED = {
    "cache_prompt",
    "metadata",
    "model",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "return_progress",
    "return_token_ids",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "timings_per_token",
    "user",
}


class _ChatKeywords(ChatFields, StructuredOutputFields):
    """The keywords that `LLM.chat` honours."""


def with_schema_of_class(keywords: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replaces a pydantic class in `response_format` with its schema, in the API's form."""
    response_format = keywords.get("response_format")
    if not isinstance(response_format, type):
        return keywords
    return {**keywords, "response_format": {"type": "json_schema", "schema": schema_of_class(response_format)}}


def parse_chat_keywords(
    messages: Sequence[Mapping[str, Any]], params: SamplingParams, keywords: Mapping[str, Any], is_streamed: bool
) -> tuple[Conversation, SamplingParams]:
    """Returns the conversation, and `params` with any structured output that the keywords ask for."""
    misplaced = keywords.keys() & _SAMPLING_KEYWORDS.keys()
    if misplaced:
        name = min(misplaced)
        raise TypeError(f"{name} is not a template variable: pass SamplingParams({_SAMPLING_KEYWORDS[name]}=...)")
    try:
        chat = _ChatKeywords.model_validate({**with_schema_of_class(keywords), "messages": messages})
    except ValidationError as error:
        raise as_request_error(error) from error

    unsupported = _UNSUPPORTED | {"stream": (is_streamed,), "add_generation_prompt": (not chat.continue_final_message,)}
    chat.reject_unsupported(unsupported)
    known = _ChatKeywords.model_fields.keys() | unsupported.keys() | _IGNORED
    template_kwargs = {name: value for name, value in keywords.items() if name not in known}
    chat.chat_template_kwargs = template_kwargs | chat.chat_template_kwargs

    structured_outputs = chat.to_structured_outputs()
    if structured_outputs:
        if params.structured_outputs:
            raise RequestError("only one format of output can be asked for", "response_format")
        params = params.with_checked(structured_outputs=structured_outputs)
    return chat.conversation(), params
