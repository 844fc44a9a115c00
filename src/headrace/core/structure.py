"""The form that an answer must take."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headrace.core.errors import RequestError
from headrace.core.fields import check_nesting

MAX_STRUCTURE_CHARACTERS = 256_000


@dataclass(frozen=True, kw_only=True, eq=False)
class StructuredOutputs:
    """Exactly one of these. In a chat it holds for the answer, and not for the reasoning."""

    json: Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None

    def __post_init__(self) -> None:
        given = [value for value in (self.json, self.json_object or None, self.regex, self.choice) if value is not None]
        if len(given) != 1:
            raise _refusal("takes exactly one of json, json_object, regex and choice")
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise _refusal("needs a list of at least one choice")
        if not isinstance(self.json, Mapping | None):
            raise _refusal("needs its JSON schema as an object")
        check_nesting(given[0], "a schema")
        if len(json.dumps(given[0])) > MAX_STRUCTURE_CHARACTERS:
            raise _refusal(f"takes a schema, regex or list of at most {MAX_STRUCTURE_CHARACTERS:,} characters")


def _refusal(rule: str) -> RequestError:
    return RequestError(f"structured output {rule}", "structured_outputs")
