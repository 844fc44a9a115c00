"""The flags that say how a model is run, written once for all the commands that take them."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from headrace.core.errors import LoadError, describe
from headrace.core.options import Backend, CacheDtype, Dtype, Options, Quantization, Speculation

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.", show_default=False)]
Command = Callable[..., None]

_FLAGS: dict[str, tuple[Any, str]] = {
    "max_model_len": (int | None, "The most tokens of prompt and reply together. Default: the model's, or what fits."),
    "memory": (
        str | None,
        "All the memory to use, such as 8GB. Default: the model, and about half of what is then free.",
    ),
    "threads": (int | None, "Default: the physical cores that this process may use."),
    "quantization": (Quantization, "w8a8 is INT8 weights and activations, made while loading."),
    "dtype": (Dtype, "The format of what is not quantised."),
    "kv_cache_dtype": (CacheDtype, "The format of cached keys, values and latents. auto follows --dtype."),
    "prefix_cache": (bool, "Reuse the state of earlier prompts."),
    "cache_dir": (Path | None, "A folder for cached state that leaves memory. It survives a restart."),
    "cache_dir_size": (str, "The most to keep in --cache-dir."),
    "speculate": (Speculation, "Guess tokens with the draft layer or by lookup; auto uses whichever pays."),
    "backend": (Backend, "auto is native on a CPU and torch on any other device."),
    "device": (str, "A torch device."),
}


def with_options(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's `options` parameter with these flags, or with all of them."""

    def decorate(command: Command) -> Command:
        flags = [_parameter(name) for name in names or _FLAGS]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            try:
                options = Options(**{flag.name: values.pop(flag.name) for flag in flags})
            except ValidationError as error:
                raise LoadError("--" + describe(error, most=1).replace("_", "-")) from error
            command(options=options, **values)

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
        run.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
        return run

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    kind, text = _FLAGS[name]
    annotation = Annotated[kind, typer.Option(help=text, rich_help_panel="Model")]  # type: ignore[valid-type]
    default = Options.model_fields[name].default
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
