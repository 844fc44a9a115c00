"""The model or server that an instrument runs on, and the command lines that run other instruments on the same one."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.model_names import is_server_url
from headrace.core.options import Options
from headrace.feedback.bench.workload import Workload
from headrace.service.model_options import packed_flags
from headrace.weights.gguf.names import split_tag


@dataclass(frozen=True)
class Target:
    """A model with the flags that it is served with, or the URL of a running server."""

    name: str
    options: Options = field(default_factory=Options)
    drill: str | None = None  # The fault that `--drill` planted. Commands made from this target plant it too.
    api_key: str | None = None
    disagg: DisaggConfig = field(default_factory=DisaggConfig)
    # For each command, the values of its own flags that the user gave. A suggested command repeats them, so that it
    # measures the same thing.
    command_flags: Mapping[str, Mapping[str, object]] = field(default_factory=dict, compare=False)
    served_model: "Target | None" = None  # For a URL, the model and flags of its server, if those are known.

    def __post_init__(self) -> None:
        if self.is_url and self.flags:
            raise LoadError(f"{self.flags[0]} cannot change a server that is already running")

    @property
    def is_url(self) -> bool:
        return is_server_url(self.name)

    @property
    def absolute_name(self) -> str:
        """The name with a local folder or file made absolute, so that it means the same in any working directory."""
        path = Path(self.name).expanduser()
        if path.is_file():
            return str(path.absolute())  # A link is not followed, because its splits and mmproj lie beside it.
        if path.is_dir():
            return str(path.resolve())
        name, tag = split_tag(self.name)
        folder = Path(name).expanduser()
        return f"{folder.resolve()}:{tag}" if folder.is_dir() else self.name

    @property
    def flags(self) -> list[str]:
        """The command-line flags for every option that differs from its default, or from a packed copy's own."""
        defaults = dict(Options()) | dict(DisaggConfig()) | packed_flags(self.name)
        values = dict(self.options) | dict(self.disagg)
        return _as_flags({name: value for name, value in values.items() if value != defaults[name]})

    def flags_beyond(self, other: "Target") -> list[str]:
        """The command-line flags for the options in which this differs from another target."""
        return _as_flags({name: value for name, value in self.options if value != getattr(other.options, name)})

    def repeating(self, *commands: str, **values: object) -> "Target":
        """Returns a copy whose suggestions of these commands also have these flags. None and False are left out."""
        given = {name: value for name, value in values.items() if value is not None and value is not False}
        added = {command: {**self.command_flags.get(command, {}), **given} for command in commands}
        return replace(self, command_flags={**self.command_flags, **added})

    def with_workload(self, workload: Workload) -> "Target":
        return self.repeating("trace", "bench", "plan", **workload.model_dump(exclude_unset=True))

    def with_settings(self, settings: dict[str, Any]) -> "Target":
        """Returns a copy with some options changed. The keys are flags' names, or `model` or `url` for the name."""
        changes = {name.lstrip("-").replace("-", "_"): value for name, value in settings.items()}
        name = str(changes.pop("url", None) or changes.pop("model", self.name))
        # A running server has its own options, so a URL inherits none.
        inherited = {} if "url" in settings else dict(self.options) | dict(self.disagg)
        if name != self.name:
            inherited |= packed_flags(name) | {"revision": None}  # A revision belongs to one repository.
        values = inherited | changes
        disagg_values = {key: value for key, value in values.items() if key in DisaggConfig.model_fields}
        option_values = {key: value for key, value in values.items() if key not in DisaggConfig.model_fields}
        try:
            return replace(self, name=name, options=Options(**option_values), disagg=DisaggConfig(**disagg_values))
        except ValidationError as error:
            raise LoadError(f"a variant's settings are wrong: {describe_validation_error(error)}") from error

    @property
    def single_process(self) -> "Target":
        """The same target without prefill and decode workers, for the commands that cannot start any."""
        return replace(self, disagg=DisaggConfig())

    @property
    def without_pipeline(self) -> "Target":
        """The same target as one stage, which has the CPU memory of all the stages together, but only one GPU's."""
        options = self.options
        name = "memory" if options.device == "cpu" and not options.host_memory else "host_memory"
        memory = getattr(options, name)
        changes = {"pipeline_parallel_size": 1, name: memory and memory * options.pipeline_parallel_size}
        return replace(self, options=options.model_copy(update=changes))

    def arguments(self, command: str, *extra: object) -> list[str]:
        """Returns the arguments of `headrace` that run `command` on this target."""
        drill = ["--drill", self.drill] if self.drill else []
        return [*drill, command, self.name, *self.flags, *map(str, extra)]

    def command(self, command: str, *extra: object) -> str:
        """Returns the shell command that runs `command` on this target. A flag in `extra` replaces the user's own."""
        given = self.command_flags.get(command, {})
        repeated = _as_flags({name: value for name, value in given.items() if _flag_name(name) not in extra})
        return shlex.join(["headrace", *self.arguments(command, *repeated, *extra)])

    def __str__(self) -> str:
        return shlex.join([self.name, *self.flags])


def _flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_flags(values: Mapping[str, Any]) -> list[str]:
    """Returns the arguments that give these values to the flags of the same names."""
    flags = []
    for name, value in values.items():
        if isinstance(value, bool):
            flags.append(_flag_name(name if value else f"no_{name}"))
        elif name.endswith(("memory", "cache_dir_size")) and value:
            flags += [_flag_name(name), _exact_size(value)]
        else:
            flags += [_flag_name(name), str(value)]
    return flags


def _exact_size(num_bytes: int) -> str:
    """Returns a size as a person would type it, if that loses nothing."""
    if num_bytes >= 10**9 and num_bytes % 10**8 == 0:
        return f"{num_bytes / 10**9:.1f}".removesuffix(".0") + "GB"
    return f"{num_bytes // 10**6}MB" if num_bytes % 10**6 == 0 else str(num_bytes)
