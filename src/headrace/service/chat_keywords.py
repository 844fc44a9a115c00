"""Reads the keywords of `LLM.chat`. One that the HTTP API knows never becomes a variable for the template."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from headrace.core.api_fields import ALIASES, UNSUPPORTED, StructuredOutputFields
from headrace.core.errors import RequestError, as_request_error
from headrace.core.sampling import SamplingParams
from headrace.text.conversation import Conversation
from headrace.text.messages import ChatFields

# For each keyword that belongs in SamplingParams, its name there.
_SAMPLING = {name: name for name in SamplingParams.__dataclass_fields__}
_SAMPLING |= {alias: name for alias, name in ALIASES.items() if name in _SAMPLING}
_SAMPLING |= {"max_completion_tokens": "max_tokens", "top_logprobs": "logprobs"}

_UNSUPPORTED: dict[str, tuple[Any, ...]] = UNSUPPORTED | {
    "n": (1,),
    "n_cmpl": (1,),
    "repeat_last_n": (-1, 64),
    "samplers": ([],),
    "skip_special_tokens": (True,),
}
del _UNSUPPORTED["documents"]  # It is a variable of the templates that take documents.

_WITHOUT_EFFECT = {
    "cache_prompt", "metadata", "model", "prediction", "priority", "prompt_cache_key", "prompt_cache_options",
    "prompt_cache_retention", "request_id", "return_token_ids", "safety_identifier", "service_tier", "store",
    "stream_options", "user",
}  # fmt: skip


class _Keywords(ChatFields, StructuredOutputFields):
    pass


def parse_chat_keywords(
    messages: Sequence[Mapping[str, Any]], params: SamplingParams, keywords: Mapping[str, Any], is_streamed: bool
) -> tuple[Conversation, SamplingParams]:
    if misplaced := keywords.keys() & _SAMPLING.keys():
        name = min(misplaced)
        raise TypeError(f"{name} is not a template variable: pass SamplingParams({_SAMPLING[name]}=...)")
    try:
        chat = _Keywords.model_validate({**keywords, "messages": messages})
    except ValidationError as error:
        raise as_request_error(error) from error
    unsupported = _UNSUPPORTED | {"stream": (is_streamed,), "add_generation_prompt": (not chat.continue_final_message,)}
    chat.reject_unsupported(unsupported)
    known = _Keywords.model_fields.keys() | unsupported.keys() | _WITHOUT_EFFECT
    variables = {name: value for name, value in keywords.items() if name not in known}
    chat.chat_template_kwargs = variables | chat.chat_template_kwargs
    if structure := chat.structure():
        if params.structured_outputs:
            raise RequestError("only one format of output can be asked for", "response_format")
        params = params.with_checked(structured_outputs=structure)
    return chat.conversation(), params
