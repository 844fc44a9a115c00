"""Reading small files, however an editor saved them."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError, describe_validation_error

Contents = TypeVar("Contents", bound=BaseModel)


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16 text, without its byte order mark and with plain newlines."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON object. An optional file that is absent reads as an empty one."""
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


def validate_file_contents(kind: type[Contents], fields: Any, path: Path) -> Contents:
    """What was read from `path`, as that kind. A fault is put down to the file."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise LoadError(f"{path}: {describe_validation_error(error)}") from error
