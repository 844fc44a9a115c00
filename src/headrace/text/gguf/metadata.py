"""Reads values from GGUF metadata, and checks their types. Each failure is a LoadError that names the key."""

import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from headrace.core.errors import LoadError

Metadata = Mapping[str, Any]
Value = TypeVar("Value", str, int, float, bool)

_TYPE_NAMES = {str: "UTF-8 text", int: "an integer", float: "a number", bool: "true or false"}


def invalid(key: str, fault: str) -> LoadError:
    return LoadError(f"the GGUF file's {key} {fault}")


def quote(value: Any) -> str:
    """Returns a value for an error message. It comes from the file, so it may have any length."""
    return reprlib.repr(value)


def read_value(metadata: Metadata, key: str, kind: type[Value]) -> Value | None:
    """Returns None if the file lacks the key."""
    value = metadata.get(key)
    if value is not None and not _has_type(value, kind):
        raise invalid(key, f"must be {_TYPE_NAMES[kind]}, not {quote(value)}")
    return value


def read_flag(metadata: Metadata, key: str, default: bool) -> bool:
    value = read_value(metadata, key, bool)
    return default if value is None else value


def read_list(metadata: Metadata, key: str, kind: type[Value], num_tokens: int | None = None) -> list[Value]:
    """Returns a list that the file must have. With `num_tokens`, it must have an entry for each token."""
    values = metadata.get(key)
    if values is None:
        raise invalid(key, "is missing")
    if not isinstance(values, list):
        raise invalid(key, f"must be an array, not {quote(values)}")
    if num_tokens is not None and len(values) != num_tokens:
        raise invalid(key, f"has {len(values):,} entries for {num_tokens:,} tokens")
    for index, value in enumerate(values):
        if not _has_type(value, kind):
            raise invalid(f"{key}[{index}]", f"must be {_TYPE_NAMES[kind]}, not {quote(value)}")
    return values


def _has_type(value: Any, kind: type) -> bool:
    if kind is float:
        return type(value) in (int, float) and value == value  # NaN differs from itself.
    if type(value) is not kind:
        return False
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return False
    return True
