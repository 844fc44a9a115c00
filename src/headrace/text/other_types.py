"""Parses the items, blocks and content parts of a request whose `type` Headrace does not know.

A client sends its whole history with every turn, so refusing one such item would fail all later turns.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator
from pydantic_core import to_json

from headrace.core.fields import Json, RequestModel
from headrace.text.conversation import UnsupportedContent

# These fields are for a provider's servers, and mean nothing to a model.
_OPAQUE_FIELDS = frozenset(
    {
        "cache_control",
        "prompt_cache_breakpoint",
        "caller",
        "signature",
        "fingerprint",
        "encrypted_content",
        "encrypted_stdout",
        "encrypted_index",
        "internal_chat_message_metadata_passthrough",
    }
)


class UnknownItem(RequestModel):
    """An object of an unknown type. `wrap_unknown_types` has moved all of its fields, including `type`, to `fields`."""

    type: Literal["other"]
    fields: Json

    @property
    def kind(self) -> str:
        return str(self.fields["type"])

    def text(self, without: Collection[str] = ()) -> str:
        """Returns the object as JSON for the model to read, leaving out the fields in `without`."""
        return readable_json({name: value for name, value in self.fields.items() if name not in without})


class UnknownPart(UnknownItem):
    """A content part of an unknown type, such as a file or audio."""

    def read(self) -> str:
        text = self.fields.get("text")
        if isinstance(text, str):  # It may be a text part in the form of another API.
            return text
        return UnsupportedContent.of(f"content of the type {self.kind}")


def wrap_unknown_types(models: Any, default: str | None = None) -> BeforeValidator:
    """Returns a validator for a tagged union, which sends every unknown `type` to the union's UnknownItem.

    `models` is the union, and `default` is the type of an object that names none.
    """
    known = {kind for model in get_args(models) for kind in get_args(model.model_fields["type"].annotation)}
    known.discard("other")

    def wrap(value: Any) -> Any:
        if isinstance(value, BaseModel):  # A Python caller may pass on an object that an SDK returned.
            value = value.model_dump()
        if not isinstance(value, Mapping):
            return value
        kind = value.get("type") or default
        if not isinstance(kind, str):
            return value
        value = {**value, "type": kind}
        return value if kind in known else {"type": "other", "fields": value}

    return BeforeValidator(wrap)


def arguments_text(arguments: Any) -> str:
    """Returns a tool call's arguments as text. Clients send either the JSON text or the parsed value."""
    return arguments if isinstance(arguments, str) else json_text(arguments)


def json_text(value: Any) -> str:
    """Serialises a value from a request's body. `json.dumps` would hold the GIL several times as long."""
    return to_json(value).decode()


def readable_json(value: Any) -> str:
    """Serialises a value for the model to read, without nulls, base64 data or the provider's own fields."""
    return json_text(_without_opaque(value))


def _without_opaque(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_opaque(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return str(UnsupportedContent.of("a file"))
    return {
        name: _without_opaque(item) for name, item in value.items() if name not in _OPAQUE_FIELDS and item is not None
    }
