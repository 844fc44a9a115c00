"""The form that an answer must take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from headrace.core.errors import RequestError
from headrace.core.fields import MAX_NESTING
from headrace.core.text import replace_surrogates

MAX_SCHEMA_CHARACTERS = 256_000

Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True, eq=False)
class StructuredOutputs:
    """Exactly one of these. In a chat it holds for the answer, and not for the reasoning."""

    json: Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in llama.cpp's GBNF

    def __post_init__(self) -> None:
        forms = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        given = [value for value in forms if value is not None]
        if len(given) != 1:
            raise _refusal("takes exactly one of json, json_object, regex, choice and grammar")
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise _refusal("needs a list of at least one choice")
        if not isinstance(self.json, Mapping | None):
            raise _refusal("needs its JSON schema as an object")
        too_large = _refusal(f"takes a schema, regex, grammar or list of at most {MAX_SCHEMA_CHARACTERS:,} characters")
        SizeBudget(MAX_SCHEMA_CHARACTERS, too_large).spend(given[0])
        if len(json.dumps(given[0])) > MAX_SCHEMA_CHARACTERS:
            raise too_large
        for name in ("regex", "grammar"):
            if text := getattr(self, name):
                object.__setattr__(self, name, replace_surrogates(text))


class SizeBudget:
    """Refuses JSON that is too large or too deep before it is written out, and without reading all of it."""

    def __init__(self, characters: int, refusal: RequestError) -> None:
        self._left = characters
        self._refusal = refusal

    def spend(self, value: Value, depth: int = 0) -> Value:
        """Counts no more characters than the value has as JSON, and returns the value."""
        if depth > MAX_NESTING and not isinstance(value, str | int | float):
            raise RequestError(f"a schema may nest {MAX_NESTING} deep", "a schema")
        self._left -= len(value) + 2 if isinstance(value, str) else 1
        if self._left < 0:
            raise self._refusal
        if isinstance(value, Mapping):
            for key, item in value.items():
                self.spend(key)
                self.spend(item, depth + 1)
        elif isinstance(value, list | tuple):
            for item in value:
                self.spend(item, depth + 1)
        return value


def _refusal(rule: str) -> RequestError:
    return RequestError(f"structured output {rule}", "structured_outputs")
