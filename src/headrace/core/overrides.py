"""Reads an operator's replacements for a model's chat template and generation_config.json.

Each is kept in `Options` as text. So the options stay hashable, and a worker on another machine needs no file.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.fields import check_nesting
from headrace.core.files import read_json, read_text
from headrace.core.sampling import SamplingParams

MAX_TEMPLATE_FILE_BYTES = 64_000_000  # This stops a model's weights from being read as its template by mistake.


class _GenerationOverrides(BaseModel):
    model_config = ConfigDict(strict=True)

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: PositiveInt | None = None
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


def is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def load_chat_template(file_or_text: Any) -> Any:
    """Returns the template's Jinja source. A JSON file, such as tokenizer_config.json, has it in `chat_template`."""
    if not isinstance(file_or_text, str | Path) or is_jinja(str(file_or_text)):
        return file_or_text
    path = Path(file_or_text).expanduser()
    try:
        if path.stat().st_size > MAX_TEMPLATE_FILE_BYTES:
            raise ValueError(f"{path} is too large to be a template")
        source = read_json(path).get("chat_template") if path.suffix == ".json" else read_text(path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; give a Jinja file, or the template's text") from error
    except LoadError as error:
        raise ValueError(str(error)) from error
    if not isinstance(source, str) or not is_jinja(source):
        raise ValueError(f"{path} holds no Jinja template")
    return source


def json_object_text(object_or_text: Any) -> str:
    """Returns a mapping, or the JSON text of one, as JSON text with sorted keys."""
    try:
        value = json.loads(object_or_text) if isinstance(object_or_text, str) else object_or_text
        if isinstance(value, Mapping):
            check_nesting(value, "it")
            return json.dumps(dict(value), sort_keys=True, allow_nan=False)
    except (json.JSONDecodeError, TypeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    raise ValueError('it must be a JSON object, as in {"name": "value"}')


def generation_config_text(object_or_text: Any) -> str:
    """Like `json_object_text`, but refuses a key that would have no effect, and a value that no request may have."""
    text = json_object_text(object_or_text)
    fields = json.loads(text)
    unknown = fields.keys() - _GenerationOverrides.model_fields.keys()
    if unknown:
        raise ValueError(f"it cannot set {min(unknown)}, but only {', '.join(_GenerationOverrides.model_fields)}")
    try:
        overrides = _GenerationOverrides.model_validate(fields)
    except ValidationError as error:
        raise ValueError(describe_validation_error(error, max_faults=1)) from error
    SamplingParams(**overrides.model_dump(exclude={"max_new_tokens", "eos_token_id"}))
    return text
