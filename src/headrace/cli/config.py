"""Reads `--config FILE`, which holds a command's flags in TOML. docs/operating.md has the format."""

import difflib
import json
from collections.abc import Set
from pathlib import Path
from typing import Any

import typer

from headrace.core.errors import LoadError
from headrace.core.files import read_toml
from headrace.core.overrides import is_jinja
from headrace.weights.gguf.names import split_tag

VERSION = 1


def apply_config(context: typer.Context, path: Path, path_flags: Set[str]) -> None:
    """Makes the file's values the flags' defaults, so that the command line and the environment override them.

    A server's file works with every command, which skips the flags of `serve` that it does not have. `path_flags`
    names the parameters whose type is a path.
    """
    settings = read_toml(path)
    version = settings.pop("version", VERSION)
    if version != VERSION:
        raise LoadError(f"{path} has version {version!r}, and this Headrace reads version {VERSION}")
    root: Any = context.find_root().command
    own_flags = _flags_by_key(context.command)
    known_keys = own_flags.keys() | _flags_by_key(root.get_command(context, "serve")).keys()
    defaults: dict[str, Any] = {}
    for written_key, value in settings.items():
        key = written_key.replace("_", "-")
        if key.startswith("no-") and isinstance(value, bool):
            key = key.removeprefix("no-")
            value = not value
        if key not in known_keys:
            similar = difflib.get_close_matches(key, known_keys, n=1)
            suggestion = f"; is it {similar[0]}?" if similar else ""
            raise LoadError(f"{path}: there is no setting {written_key!r} for {context.info_name}{suggestion}")
        flag = own_flags.get(key)
        if flag is None:
            continue
        if flag.name in defaults:
            raise LoadError(f"{path}: {key} is set twice")
        if isinstance(value, str) and (flag.name in path_flags or _names_a_file(key, value, path.parent)):
            # A path starts from the file's folder, and not from wherever the command happens to be run.
            value = str(path.parent / Path(value).expanduser())
        defaults[flag.name] = _as_flag_value(flag, value, context, location=f"{path}: {written_key}")
    context.default_map = defaults


def _flags_by_key(command: Any) -> dict[str, Any]:
    """A flag's key is its long spelling without the leading dashes. MODEL's is `model`."""
    flags = {max(flag.opts, key=len).removeprefix("--"): flag for flag in command.params}
    return {key: flag for key, flag in flags.items() if key not in ("config", "listener")}


def _names_a_file(key: str, value: str, folder: Path) -> bool:
    """A model may also be a hub name or a URL, and a template may also be text."""
    if key == "chat-template":
        return not is_jinja(value)
    if key != "model":
        return False
    return value.startswith((".", "~")) or (folder / value).exists() or (folder / split_tag(value)[0]).is_dir()


def _as_flag_value(flag: Any, value: Any, context: typer.Context, location: str) -> str | list[str]:
    """Converts a TOML value to the text that the command line would give, and validates it as that flag would.

    So both refuse the same values, such as 2.5 threads.
    """
    if flag.metavar == "JSON" and isinstance(value, dict):
        value = json.dumps(value, default=str)  # TOML has dates, and JSON does not.
    values = value if flag.multiple and isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in values):
        expected = "list of strings" if flag.multiple else "string, number or boolean"
        raise LoadError(f"{location} must be a {expected}")
    texts = [str(item).lower() if isinstance(item, bool) else str(item) for item in values]
    flag_value = texts if flag.multiple else texts[0]
    try:
        flag.process_value(context, flag_value)
    except typer.BadParameter as error:
        raise LoadError(f"{location}: {error.message}") from error
    return flag_value
