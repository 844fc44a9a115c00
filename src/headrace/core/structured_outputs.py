"""Structured outputs: the schema, regex, grammar or list of choices that an answer must match."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, PydanticUserError

from headrace.core.errors import RequestError
from headrace.core.fields import MAX_NESTING
from headrace.core.text import replace_surrogates

MAX_SCHEMA_CHARACTERS = 256_000  # The limit on a JSON schema, and equally on a regex, a grammar or a list of choices.

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True, eq=False)
class StructuredOutputs:
    """A constraint on the output. Set exactly one field. In a chat it applies to the answer, not to the reasoning."""

    json: Mapping[str, Any] | type[BaseModel] | None = None  # A JSON schema, or a pydantic class that becomes one.
    json_object: bool = False  # True asks for any JSON object.
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # A grammar in llama.cpp's GBNF.

    def __post_init__(self) -> None:
        if isinstance(self.json, type):
            object.__setattr__(self, "json", schema_of_class(self.json))
        constraints = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        given = [value for value in constraints if value is not None]
        if len(given) != 1:
            raise _request_error("takes exactly one of json, json_object, regex, choice and grammar")
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise _request_error("needs a list of at least one choice")
        if not isinstance(self.json, Mapping | None):
            raise _request_error("needs its JSON schema as an object")
        too_large = _request_error(
            f"takes a schema, regex, grammar or list of at most {MAX_SCHEMA_CHARACTERS:,} characters"
        )
        # The budget refuses a huge value cheaply. The exact size is measured only for one that passes it.
        SizeBudget(MAX_SCHEMA_CHARACTERS, too_large).spend(given[0])
        if len(json.dumps(given[0])) > MAX_SCHEMA_CHARACTERS:
            raise too_large
        for name in ("regex", "grammar"):
            text = getattr(self, name)
            if text:
                object.__setattr__(self, name, replace_surrogates(text))


def schema_of_class(model: type) -> dict[str, Any]:
    """Returns a pydantic class's JSON schema. Unless a class keeps extra keys, its schema forbids them.

    Pydantic would drop such keys, so writing them would only waste tokens.
    """
    if not issubclass(model, BaseModel):
        raise _request_error(f"takes a class only if it derives from pydantic.BaseModel, and {model.__name__} does not")
    try:
        schema = model.model_json_schema()
    except PydanticUserError as error:
        raise _request_error(f"needs a JSON schema, and {model.__name__} has none: {error.message}") from error
    for definition in (schema, *schema.get("$defs", {}).values()):
        if "properties" in definition:
            definition.setdefault("additionalProperties", False)
    return schema


class SizeBudget:
    """Counts the size of JSON values, and raises `error` as soon as they pass a limit.

    This refuses a value that is too large or too deep without serialising it, and without reading all of it.
    """

    def __init__(self, max_characters: int, error: RequestError) -> None:
        self._characters_left = max_characters
        self._error = error

    def spend(self, value: Value, depth: int = 0) -> Value:
        """Subtracts a lower bound of the value's length as JSON from the budget, and returns the value."""
        if depth > MAX_NESTING and not isinstance(value, str | int | float):
            raise RequestError(f"a schema may nest {MAX_NESTING} deep", "a schema")
        self._characters_left -= len(value) + 2 if isinstance(value, str) else 1
        if self._characters_left < 0:
            raise self._error
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.spend(key)
                self.spend(item, depth + 1)
        elif isinstance(value, list | tuple):
            for item in value:
                self.spend(item, depth + 1)
        return value


def _request_error(rule: str) -> RequestError:
    return RequestError(f"structured output {rule}", "structured_outputs")
