"""The request fields of OpenAI, vLLM and llama.cpp that the HTTP API and `LLM.chat` must treat alike."""

import json
from typing import Any, Literal

from pydantic import Field

from headrace.core.errors import RequestError
from headrace.core.fields import FailFastList, Json, RequestModel
from headrace.core.structured_outputs import MAX_SCHEMA_CHARACTERS, StructuredOutputs

# Maps llama.cpp's names for some fields to Headrace's. As in llama.cpp, its name wins when both are given.
ALIASES = {
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}

# Fields that would change the result and cannot be honoured. Each maps to its neutral values, which are accepted.
# A field that only tunes one of these, such as `mirostat_tau` or `dry_base`, has no effect and is ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    # These fields are OpenAI's.
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # These fields are vLLM's. Completions do support the first two.
    "add_special_tokens": (False,),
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
    # These fields are llama.cpp's.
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
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema_: Json | None = Field(default=None, alias="schema")  # llama.cpp takes this with either JSON type.

    def to_keywords(self) -> dict[str, Any]:
        """Returns the keywords of `StructuredOutputs` that ask for this format. Plain text needs none."""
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
    """vLLM's `structured_outputs`."""

    json_: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: FailFastList[str] | None = None
    grammar: str | None = None


class StructuredOutputFields(RequestModel):
    """All the request fields that can ask for a structured output."""

    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputsField = StructuredOutputsField()
    # These four are vLLM's older names for guided decoding.
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: FailFastList[str] | None = None
    guided_grammar: str | None = None
    # These two are llama.cpp's.
    json_schema: Json | str | None = None
    grammar: str | None = None

    def to_structured_outputs(self) -> StructuredOutputs | None:
        """Returns the constraint that the request asks for, if any. Several fields may give it, if they agree."""
        nested = self.structured_outputs
        nested.reject_unsupported(
            {"structural_tag": (), "whitespace_pattern": (), "disable_additional_properties": (False,)}
        )
        candidates: list[tuple[str, Any]] = [
            *self.response_format.to_keywords().items(),
            *(("json", each) for each in (nested.json_, self.guided_json, self.json_schema)),
            *(("regex", each) for each in (nested.regex, self.guided_regex)),
            *(("choice", each) for each in (nested.choice, self.guided_choice)),
            *(("grammar", each) for each in (nested.grammar, self.guided_grammar, self.grammar or None)),
            ("json_object", nested.json_object or None),
        ]
        given = [(kind, value) for kind, value in candidates if value is not None]
        if not given:
            return None
        if any(other != given[0] for other in given[1:]):
            raise RequestError("only one format of output can be asked for", "response_format")
        kind, value = given[0]
        if kind == "json" and isinstance(value, str):
            value = _parse_schema(value)
        return StructuredOutputs(**{kind: value})


def _parse_schema(text: str) -> Any:
    # Indentation does not count towards the limit on a schema, so the text may be longer.
    if len(text) > 4 * MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"a JSON schema may have at most {MAX_SCHEMA_CHARACTERS:,} characters", "structured_outputs")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError("the JSON schema is not valid JSON", "structured_outputs") from error
