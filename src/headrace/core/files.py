"""Reads small text, JSON and TOML files in any common encoding. Each failure is a LoadError that names the file."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError, describe_validation_error

Contents = TypeVar("Contents", bound=BaseModel)


def read_text(path: Path) -> str:
    """Reads UTF-8 or UTF-16 text, drops its byte order mark, and converts its line endings to newlines."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object. An optional file that is absent reads as an empty object."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object")
    return value


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LoadError(f"{path} is not valid TOML: {error}") from error


def validate_file_contents(model: type[Contents], fields: Any, path: Path) -> Contents:
    """Validates the `fields` that were read from `path` as an instance of `model`. An error names the file."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise LoadError(f"{path}: {describe_validation_error(error)}") from error
