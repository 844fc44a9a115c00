"""Derives command-line flags from the fields of pydantic models, so that each option is declared once."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic.fields import FieldInfo

from headrace.cli.config import apply_config
from headrace.cli.help import METAVARS, WORKERS
from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.model_names import is_server_url
from headrace.core.options import REQUEST_OPTIONS, Options
from headrace.service.model_options import options_for

MODEL_HELP = "A folder, a GGUF file, or a name on the Hugging Face hub, such as owner/repo or owner/repo:Q4_K_M."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
ModelOrUrl = Annotated[
    str, typer.Argument(metavar="MODEL|URL", help="A folder, GGUF file, hub name or running server.")
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="HEADRACE_API_KEY", metavar="KEY", help="The API key of a running server.")
]
Command = Callable[..., None]

# The options of the commands that only measure a model. They send it token ids, with their own sampling parameters.
ENGINE_OPTIONS = tuple(name for name in Options.model_fields if name not in REQUEST_OPTIONS)


def with_flags(
    parameter: str, model: type[BaseModel], panel: str | None = None, names: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Returns a decorator that replaces a command's `parameter` with one flag for each field of `model`.

    The command then receives those flags as a validated instance. `names` selects some of the fields, and `panel` is
    their heading in --help. The fields of `Options` have their headings in cli/help.py.
    """
    fields = {name: model.model_fields[name] for name in names or model.model_fields}

    def decorate(command: Command) -> Command:
        takes_context = "context" in inspect.signature(command).parameters

        @functools.wraps(command)
        def run(**values: Any) -> None:
            context = values["context"] if takes_context else values.pop("context")
            flags = {name: values.pop(name) for name in fields}
            model_name = context.params.get("model")
            ignored_sources = {"DEFAULT"}
            if is_server_url(model_name) and model in (Options, DisaggConfig):
                ignored_sources.add("DEFAULT_MAP")  # A configuration file says how that server was started.
            given = {name: value for name, value in flags.items() if _source(context, name) not in ignored_sources}
            try:
                # A flag that is given at its default value still counts. A packed copy may have another default, and so
                # may a scenario or `plan`.
                if model is Options and model_name:
                    values[parameter] = options_for(model_name, given)
                else:
                    values[parameter] = model(**given)
            except ValidationError as error:
                subject, colon, cause = describe_validation_error(error, max_faults=1).partition(": ")
                raise LoadError("--" + subject.replace("_", "-") + colon + cause) from error
            command(**values)

        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        if not takes_context:
            parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
        parameters += [_flag_parameter(name, field, panel) for name, field in fields.items()]
        return _with_parameters(run, parameters)

    return decorate


def with_options(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's `options` parameter with flags for these fields of Options, or for ENGINE_OPTIONS.

    It also adds --config, and so must be the outermost decorator that adds flags.
    """
    add_flags = with_flags("options", Options, names=names or ENGINE_OPTIONS)
    return lambda command: _with_config(add_flags(command))


with_all_options = with_options(*Options.model_fields)
with_disagg_config = with_flags("disagg", DisaggConfig, panel=WORKERS)


def _with_config(command: Command) -> Command:
    parameters = list(inspect.signature(command).parameters.values())
    path_flags = {each.name for each in parameters if _flag_type(each.annotation) in (Path, Path | None)}

    def read_config(context: typer.Context, path: Path | None) -> None:
        if path is not None:
            apply_config(context, path, path_flags)

    @functools.wraps(command)
    def run(config: Path | None, **values: Any) -> None:
        command(**values)

    help_text = "A TOML file with MODEL and any flags. A server's file works with every command."
    option = typer.Option(is_eager=True, callback=read_config, metavar="FILE", help=help_text)
    annotation = Annotated[Path | None, option]
    parameters.append(inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    return _with_parameters(run, parameters)


def _with_parameters(command: Command, parameters: Sequence[inspect.Parameter]) -> Command:
    """Typer builds a command's flags from its signature and annotations."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _source(context: typer.Context, name: str) -> str:
    """Returns where a flag's value comes from: COMMANDLINE, ENVIRONMENT, DEFAULT_MAP (that is --config) or DEFAULT."""
    source = context.get_parameter_source(name)
    return source.name if source else "DEFAULT"


def _flag_parameter(name: str, field: FieldInfo, panel: str | None) -> inspect.Parameter:
    flag_type = _flag_type(field.rebuild_annotation())
    option = typer.Option(help=field.description, metavar=METAVARS.get(name), rich_help_panel=panel)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=Annotated[flag_type, option]
    )


def _flag_type(annotation: Any) -> Any:
    """Returns the type for Typer to parse. It has no constraints, because pydantic checks those afterwards."""
    origin = get_origin(annotation)
    if origin is Annotated:
        inner_type, *metadata = get_args(annotation)
        # A type with a BeforeValidator parses its own text, such as a size like 8GB or a range like 1-4.
        if any(isinstance(item, BeforeValidator) for item in metadata):
            return str
        return _flag_type(inner_type)
    if origin in (Union, UnionType):
        return functools.reduce(operator.or_, map(_flag_type, get_args(annotation)))
    return annotation
