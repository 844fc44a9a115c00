"""The base class and the field types of the pydantic models that parse requests."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace.core.errors import RequestError

MAX_NESTING = 64

Json = dict[str, Any]
TemplateKwargs = Annotated[Json, Field(max_length=1024)]
Item = TypeVar("Item")
# Validation stops at the first wrong item, so a million wrong items are refused as quickly as one.
FailFastList = Annotated[list[Item], Field(fail_fast=True)]


class RequestModel(BaseModel):
    """A JSON object in a request. Unknown fields are accepted, and a field that is null counts as absent."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, BaseModel):  # A Python caller may pass on a message that an SDK returned.
            fields = fields.model_dump()
        if not isinstance(fields, Mapping):
            raise ValueError("expected a JSON object")
        return {name: value for name, value in fields.items() if value is not None}

    def reject_unsupported(self, unsupported: Mapping[str, tuple[Any, ...]]) -> None:
        """Raises RequestError if the request sets a field that Headrace cannot honour.

        `unsupported` maps each such field to its neutral values, which change nothing and so are accepted.
        """
        for name, value in (self.model_extra or {}).items():
            if name in unsupported and value not in unsupported[name]:
                raise RequestError(f"{name} is not supported", name, "unsupported_parameter")


def string_as_list(item_type: Any, text_field: str, **other_fields: str) -> BeforeValidator:
    """Returns a validator that lets a string stand for a list of one item.

    That item has the string in `text_field`, beside `other_fields`.
    """

    def as_list(value: Any) -> Any:
        if isinstance(value, str):
            return [{**other_fields, text_field: value}]
        if not isinstance(value, list | tuple):
            raise ValueError("expected a string or a list")
        return value

    return BeforeValidator(as_list, json_schema_input_type=str | list[item_type])


def check_nesting(value: Any, name: str, depth: int = 0) -> None:
    """Raises RequestError, naming the field `name`, if this JSON value nests deeper than MAX_NESTING."""
    if depth > MAX_NESTING:
        raise RequestError(f"{name} may nest {MAX_NESTING} deep", name)
    items: Iterable[Any]
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple):
        items = value
    else:
        return
    for item in items:
        if not isinstance(item, str | int | float):
            check_nesting(item, name, depth + 1)
