"""The request fields of OpenAI, vLLM and llama.cpp that the HTTP API and `LLM.chat` must treat alike."""

import json
from typing import Any, Literal

from pydantic import Field

from headrace.core.errors import RequestError
from headrace.core.fields import FailFastList, Json, RequestModel
from headrace.core.structured_outputs import MAX_SCHEMA_CHARACTERS, StructuredOutputs

# llama.cpp's names for fields that Headrace has. As in llama.cpp, they win when both are given.
ALIASES = {
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}

# Fields that would change the result and cannot be honoured, each with the values that ask for nothing.
# A field that only tunes one of these, such as `mirostat_tau` or `dry_base`, has no effect and is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # OpenAI's
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM's
    "add_special_tokens": (False,),  # Completions have this field, and the next.
    "echo": (False,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "prompt_embeds": (),
    "repetition_detection": ({},),
    "return_prompt_text": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # llama.cpp's
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "typ_p": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}


class NamedSchema(RequestModel):
    schema_: Json = Field(default={}, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(default=None, alias="schema")  # llama.cpp's, with either type of JSON

    def asked(self) -> dict[str, Any]:
        """As keywords of `StructuredOutputs`."""
        if self.type == "text":
            return {}
        if self.type == "json_schema" and self.json_schema:
            return {"json": self.json_schema.schema_}
        if self.schema_:
            return {"json": self.schema_}
        if self.type == "json_schema":
            raise RequestError("response_format of the type json_schema needs a json_schema", "response_format")
        return {"json_object": True}


class StructuredOutputsField(RequestModel):
    """vLLM's."""

    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: FailFastList[str] | None = None
    grammar: str | None = None


class StructuredOutputFields(RequestModel):
    """Every way of asking for a form of answer."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputsField = StructuredOutputsField()
    guided_json: Json | str | None = None  # this and the next three: vLLM's older spellings
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None  # this and the next: llama.cpp's
    grammar: str | None = None

    def structure(self) -> StructuredOutputs | None:
        own = self.structured_outputs
        own.reject_unsupported(
            {"structural_tag": (), "whitespace_pattern": (), "disable_additional_properties": (False,)}
        )
        candidates: list[tuple[str, Any]] = [
            *self.response_format.asked().items(),
            *(("json", each) for each in (own.json_, self.guided_json, self.json_schema)),
            *(("regex", each) for each in (own.regex, self.guided_regex)),
            *(("choice", each) for each in (own.choice, self.guided_choice)),
            *(("grammar", each) for each in (own.grammar, self.guided_grammar, self.grammar or None)),
            ("json_object", own.json_object or None),
        ]
        asked = [(kind, value) for kind, value in candidates if value is not None]
        if not asked:
            return None
        if any(other != asked[0] for other in asked[1:]):
            raise RequestError("only one format of output can be asked for", "response_format")
        kind, value = asked[0]
        if kind == "json" and isinstance(value, str):
            value = _parsed_schema(value)
        return StructuredOutputs(**{kind: value})


def _parsed_schema(text: str) -> Any:
    # Indentation does not count towards the limit on a schema, so the text may be longer.
    if len(text) > 4 * MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"a JSON schema may have at most {MAX_SCHEMA_CHARACTERS:,} characters", "structured_outputs")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError("the JSON schema is not valid JSON", "structured_outputs") from error
