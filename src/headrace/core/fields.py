"""The base of everything that callers send as JSON."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from headrace.core.errors import RequestError

MAX_NESTING = 64

Json = dict[str, Any]
Item = TypeVar("Item")
FailFastList = Annotated[list[Item], Field(fail_fast=True)]  # a million wrong items are refused as quickly as one


class RequestModel(BaseModel):
    """Unknown fields are accepted, and a null is the same as no field."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, BaseModel):  # such as a message that an SDK returned
            return cls._drop_nulls(fields.model_dump())  # type: ignore[operator]
        if not isinstance(fields, Mapping):
            raise ValueError("expected a JSON object")
        return {name: value for name, value in fields.items() if value is not None}

    def reject_unsupported(self, unsupported: Mapping[str, tuple[Any, ...]]) -> None:
        """Known fields that cannot be honoured, each with the values that ask for nothing."""
        for name, value in (self.model_extra or {}).items():
            if name in unsupported and value not in unsupported[name]:
                raise RequestError(f"{name} is not supported", name, "unsupported_parameter")


def string_as_list(parts: Any, **fields: str) -> BeforeValidator:
    """For a list that may also be a string, which stands for one item with these fields and the string last."""

    def as_list(value: Any) -> Any:
        if not isinstance(value, str | list | tuple):
            raise ValueError("expected a string or a list")
        *fixed, (own, _) = fields.items()
        return [dict(fixed) | {own: value}] if isinstance(value, str) else value

    return BeforeValidator(as_list, json_schema_input_type=str | list[parts])


def check_nesting(value: Any, name: str, depth: int = 0) -> None:
    if depth > MAX_NESTING:
        raise RequestError(f"{name} may nest {MAX_NESTING} deep", name)
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        if not isinstance(item, str | int | float):
            check_nesting(item, name, depth + 1)
