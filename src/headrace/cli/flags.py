"""Derives command-line flags from the fields of pydantic models, so that each option is declared once."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from pydantic import BaseModel, BeforeValidator, ValidationError
from pydantic.fields import FieldInfo

from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.options import Options
from headrace.service.model_options import options_for

MODEL_HELP = "A folder, a GGUF file, or a name on the Hugging Face hub, such as owner/repo or owner/repo:Q4_K_M."
Model = Annotated[str, typer.Argument(help=MODEL_HELP, show_default=False)]
Command = Callable[..., None]


def with_flags(
    parameter: str, model: type[BaseModel], panel: str, names: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Returns a decorator that replaces a command's `parameter` with one flag for each field of `model`.

    The command then receives those flags as a validated instance. `names` selects some of the fields, and `panel` is
    their heading in --help.
    """
    fields = {name: model.model_fields[name] for name in names or model.model_fields}

    def decorate(command: Command) -> Command:
        takes_context = "context" in inspect.signature(command).parameters

        @functools.wraps(command)
        def run(**values: Any) -> None:
            context = values["context"] if takes_context else values.pop("context")
            flags = {name: values.pop(name) for name in fields}
            try:
                if model is Options:
                    # A flag that is given at its default value still counts, since a packed copy may have another.
                    given = {name: value for name, value in flags.items() if _is_given(context, name)}
                    values[parameter] = options_for(values["model"], given) if values["model"] else Options(**given)
                else:
                    # A flag at its default is left out, so that `model_fields_set` tells which ones were changed.
                    changed = {name: value for name, value in flags.items() if value != fields[name].default}
                    values[parameter] = model(**changed)
            except ValidationError as error:
                fault = describe_validation_error(error, max_faults=1)
                raise LoadError("--" + fault.replace("_", "-")) from error
            command(**values)

        # Typer builds a command's flags from its signature and annotations.
        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        if not takes_context:
            parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
        parameters += [_flag_parameter(name, field, panel) for name, field in fields.items()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def with_options(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's `options` parameter with these fields of Options as flags, or with all of them."""
    return with_flags("options", Options, panel="Model", names=names)


with_disagg_config = with_flags("disagg", DisaggConfig, panel="Workers")


def _is_given(context: typer.Context, name: str) -> bool:
    """Returns whether a flag's value comes from the command line, the environment or a configuration file."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _flag_parameter(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    flag_type = _flag_type(field.rebuild_annotation())
    option = typer.Option(help=field.description, rich_help_panel=panel)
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
