"""What an instrument is pointed at, and the command lines that point another at the same."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.options import Options


@dataclass(frozen=True)
class Target:
    """A model with the flags that it is served with, or the URL of a running server."""

    name: str
    options: Options = field(default_factory=Options)
    drill: str | None = None
    api_key: str | None = None
    disagg: DisaggConfig = field(default_factory=DisaggConfig)

    def __post_init__(self) -> None:
        if self.is_url and self.flags:
            raise LoadError(f"{self.flags[0]} cannot change a server that is already running")

    @property
    def is_url(self) -> bool:
        return self.name.startswith(("http://", "https://"))

    @property
    def absolute_name(self) -> str:
        """The same from any working folder."""
        return str(path.resolve()) if (path := Path(self.name).expanduser()).is_dir() else self.name

    @property
    def flags(self) -> list[str]:
        flags, defaults = [], dict(Options()) | dict(DisaggConfig())
        for name, value in (*self.options, *self.disagg):
            if value != defaults[name]:
                flag = name.replace("_", "-")
                flags += [f"--no-{flag}"] if value is False else [f"--{flag}", *[str(value)] * (value is not True)]
        return flags

    def with_settings(self, settings: dict[str, Any]) -> "Target":
        """With other options, or with another `model` or `url`."""
        changes = {name.lstrip("-").replace("-", "_"): value for name, value in settings.items()}
        name = str(changes.pop("url", None) or changes.pop("model", self.name))
        fields = ({} if "url" in settings else dict(self.options) | dict(self.disagg)) | changes
        of_pools = {each: fields.pop(each) for each in DisaggConfig.model_fields if each in fields}
        try:
            return replace(self, name=name, options=Options(**fields), disagg=DisaggConfig(**of_pools))
        except ValidationError as error:
            raise LoadError(f"a variant's settings are wrong: {describe_validation_error(error)}") from error

    @property
    def single_process(self) -> "Target":
        """In one process, for the commands that start no workers."""
        return replace(self, disagg=DisaggConfig())

    def arguments(self, command: str, *more: object) -> list[str]:
        return [*(["--drill", self.drill] if self.drill else []), command, self.name, *self.flags, *map(str, more)]

    def command(self, command: str, *more: object) -> str:
        return shlex.join(["headrace", *self.arguments(command, *more)])

    def __str__(self) -> str:
        return shlex.join([self.name, *self.flags])
