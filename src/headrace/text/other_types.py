"""Reads the items and blocks whose type has no model of its own.

A client sends its whole history with every turn, so refusing one such item would fail all later turns.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator
from pydantic_core import to_json

from headrace.core.fields import Json, RequestModel
from headrace.text.conversation import UnsupportedContent

# Fields that are for a provider's servers, and mean nothing to a model.
_OPAQUE = frozenset({
    "cache_control", "prompt_cache_breakpoint", "caller", "signature", "fingerprint", "encrypted_content",
    "encrypted_stdout", "encrypted_index", "internal_chat_message_metadata_passthrough",
})  # fmt: skip


class UnknownItem(RequestModel):
    """An object of any other type, with all of its fields."""

    type: Literal["other"]
    fields: Json

    @property
    def kind(self) -> str:
        return str(self.fields["type"])

    def text(self, without: Collection[str] = ()) -> str:
        return readable_json({name: value for name, value in self.fields.items() if name not in without})


class UnknownPart(UnknownItem):
    """A part of a message's content that has no model of its own, such as a file or audio."""

    def read(self) -> str:
        if isinstance(text := self.fields.get("text"), str):  # Such as another dialect's text part.
            return text
        return UnsupportedContent.of(f"content of the type {self.kind}")


def wrap_unknown_types(models: Any, default: str | None = None) -> BeforeValidator:
    """For a union of these models and an Other, which takes every type that they lack."""
    known = {kind for model in get_args(models) for kind in get_args(model.model_fields["type"].annotation)}
    known.discard("other")

    def wrap(value: Any) -> Any:
        if isinstance(value, BaseModel):  # Such as an object that an SDK returned.
            value = value.model_dump()
        if not isinstance(value, Mapping):
            return value
        kind = value.get("type") or default
        if not isinstance(kind, str):
            return value
        value = {**value, "type": kind}
        return value if kind in known else {"type": "other", "fields": value}

    return BeforeValidator(wrap)


def json_text(value: Any) -> str:
    """Of a value from a request's body. `json.dumps` would hold the GIL several times as long."""
    return to_json(value).decode()


def readable_json(value: Any) -> str:
    return json_text(_without_opaque(value))


def _without_opaque(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_opaque(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return str(UnsupportedContent.of("a file"))
    return {name: _without_opaque(item) for name, item in value.items() if name not in _OPAQUE and item is not None}
