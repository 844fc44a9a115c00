"""`serve --config FILE`: its flags, in TOML. docs/operating.md has the format."""

import difflib
from pathlib import Path
from typing import Any

import typer

from headrace.core.errors import LoadError
from headrace.core.files import read_toml

VERSION = 1


def apply_config(context: typer.Context, path: Path | None) -> None:
    """The file's values become the flags' defaults, so the command line and the environment override them."""
    if path is None:
        return
    fields, known = (
        read_toml(path),
        {each.name: each for each in context.command.params if each.name not in ("config", "listener")},
    )
    if (version := fields.pop("version", VERSION)) != VERSION:
        raise LoadError(f"{path} has version {version!r}, and this Headrace reads version {VERSION}")
    defaults: dict[str, Any] = {}
    for key, value in fields.items():
        name = key.replace("-", "_")
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in known:
            near = difflib.get_close_matches(name, [str(each) for each in known], 1)
            raise LoadError(f"{path}: there is no setting {key!r}" + (f"; is it {near[0]}?" if near else ""))
        if name in defaults:
            raise LoadError(f"{path}: {name} is set twice")
        defaults[name] = _checked(known[name], _placed(name, value, path.parent), context, f"{path}: {key}")
    context.default_map = defaults


def _placed(name: str, value: Any, folder: Path) -> Any:
    """A path is relative to the file, not to wherever the server happens to be started."""
    if not isinstance(value, str) or name not in ("model", "cache_dir"):
        return value
    place = folder / Path(value).expanduser()
    return str(place) if name == "cache_dir" or value.startswith((".", "~")) or place.is_dir() else value


def _checked(flag: Any, value: Any, context: typer.Context, place: str) -> Any:
    values = value if flag.multiple and isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | float) for each in values):
        raise LoadError(f"{place} must be a {'list of strings' if flag.multiple else 'string, number or boolean'}")
    # As the command line would give them: 2.5 is then no more a number of threads here than there.
    spelt = [str(each).lower() if isinstance(each, bool) else str(each) for each in values]
    given = spelt if flag.multiple else spelt[0]
    try:
        flag.process_value(context, given)
    except typer.BadParameter as error:
        raise LoadError(f"{place}: {error.message}") from error
    return given
