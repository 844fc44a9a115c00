"""Reads `serve --config FILE`, which holds the flags of `serve` in TOML. docs/operating.md has the format."""

import difflib
from pathlib import Path
from typing import Any

import typer

from headrace.core.errors import LoadError
from headrace.core.files import read_toml
from headrace.weights.gguf.names import split_tag

VERSION = 1


def apply_config(context: typer.Context, path: Path | None) -> None:
    """Makes the file's values the flags' defaults, so that the command line and the environment override them."""
    if path is None:
        return
    settings = read_toml(path)
    version = settings.pop("version", VERSION)
    if version != VERSION:
        raise LoadError(f"{path} has version {version!r}, and this Headrace reads version {VERSION}")
    flags = {str(flag.name): flag for flag in context.command.params if flag.name not in ("config", "listener")}
    defaults: dict[str, Any] = {}
    for key, value in settings.items():
        name = key.replace("-", "_")
        if name.startswith("no_") and isinstance(value, bool):
            name = name.removeprefix("no_")
            value = not value
        if name not in flags:
            similar = difflib.get_close_matches(name, flags, n=1)
            suggestion = f"; is it {similar[0]}?" if similar else ""
            raise LoadError(f"{path}: there is no setting {key!r}{suggestion}")
        if name in defaults:
            raise LoadError(f"{path}: {name} is set twice")
        value = _resolve_path(name, value, path.parent)
        defaults[name] = _as_flag_value(flags[name], value, context, location=f"{path}: {key}")
    context.default_map = defaults


def _resolve_path(name: str, value: Any, folder: Path) -> Any:
    """Makes a path relative to the config file's folder, and not to wherever the server happens to be started."""
    if not isinstance(value, str) or name not in ("model", "cache_dir"):
        return value
    path = folder / Path(value).expanduser()
    exists = path.exists() or (folder / split_tag(value)[0]).is_dir()
    is_path = name == "cache_dir" or value.startswith((".", "~")) or exists  # A model may be a hub name.
    return str(path) if is_path else value


def _as_flag_value(flag: Any, value: Any, context: typer.Context, location: str) -> str | list[str]:
    """Converts a TOML value to the text that the command line would give, and validates it as that flag would.

    So both refuse the same values, such as 2.5 threads.
    """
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
