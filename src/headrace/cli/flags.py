"""The flags that say how a model is run and what requests it gets, written once for all the commands."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import BaseModel, ValidationError

from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.options import CacheDtype, Dtype, Options, Quantization, Speculation
from headrace.feedback.bench.workload import Workload

Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.", show_default=False)]
Command = Callable[..., None]

Flags = dict[str, tuple[Any, str]]  # each one's type and help

_OPTIONS: Flags = {
    "max_model_len": (int | None, "The most tokens of prompt and reply together. Default: the model's, or what fits."),
    "memory": (
        str | None,
        "All the memory for a rank, such as 8GB. Default: the model, and about half of what is then free.",
    ),
    "threads": (int | None, "For each rank. Default: its share of the physical cores that this process may use."),
    "quantization": (
        Quantization,
        "w8a8 is INT8 weights and activations, made while loading. w4a8 has 4-bit MLPs and experts.",
    ),
    "dtype": (Dtype, "The format of what is not quantised."),
    "kv_cache_dtype": (CacheDtype, "The format of cached keys, values and latents. auto follows --dtype."),
    "prefix_cache": (bool, "Reuse the state of earlier prompts."),
    "cache_dir": (Path | None, "A folder for cached state that leaves memory. It survives a restart."),
    "cache_dir_size": (str, "The most to keep in --cache-dir."),
    "speculate": (Speculation, "Guess tokens with the draft layer or by lookup; auto uses whichever pays."),
    "backend": (str, "native, torch, triton or an installed one. auto is native on a CPU and torch elsewhere."),
    "device": (str, "A torch device. With several ranks, the first of as many."),
    "tensor_parallel_size": (int, "Ranks that share out the weights."),
    "context_parallel_size": (int, "Ranks that share out a prompt's tokens. Each holds the weights again."),
    "layer_split": (bool, "Each rank keeps only some layers' cache."),
}
_POOLS: Flags = {
    "encode": (str, "Workers that encode pictures: a number, or a range such as 1-4 that follows the load."),
    "prefill": (str, "Workers that compute prompts, likewise."),
    "decode": (str, "Workers that write replies. Alone, they are plain replicas. Default: the model runs here."),
    "decode_tensor_parallel_size": (int | None, "For decode workers. Default: --tensor-parallel-size."),
    "ray_address": (str | None, "A Ray cluster's HOST:PORT, or auto. Default: a private Ray on this machine."),
}
_WORKLOAD: Flags = {
    "trace": (Path | None, "Recorded requests in Mooncake's format. Default: requests of one size."),
    "block_size": (int | None, "The tokens that one of its ids stands for. Default: worked out from the trace."),
    "requests": (int | None, "Default: the whole trace, or twice the concurrency."),
    "input_len": (int, "Tokens of each prompt."),
    "output_len": (int, "Tokens of each reply."),
    "concurrency": (int | None, "Requests at once. Default: 4, or a trace's own times."),
    "request_rate": (float | None, "Arrivals a second, at random, whether or not the server keeps up."),
    "slo_ttft": (float, "Seconds to the first token, for a request to count as goodput."),
    "slo_tpot": (float, "Seconds a token after that, likewise."),
}


def with_options(*names: str) -> Callable[[Command], Command]:
    """Replaces a command's `options` parameter with these flags, or with all of them."""
    return functools.partial(
        _with_flags, "options", Options, {name: _OPTIONS[name] for name in names or _OPTIONS}, "Model"
    )


def with_disagg_config(command: Command) -> Command:
    return _with_flags("pools", DisaggConfig, _POOLS, "Workers", command)


def with_workload(command: Command) -> Command:
    return _with_flags("workload", Workload, _WORKLOAD, "Workload", command)


def _with_flags(parameter: str, kind: type[BaseModel], flags: Flags, panel: str, command: Command) -> Command:
    defaults = {name: kind.model_fields[name].default for name in flags}

    @functools.wraps(command)
    def run(**values: Any) -> None:
        try:
            given = kind(**{name: value for name in flags if (value := values.pop(name)) != defaults[name]})
        except ValidationError as error:
            raise LoadError("--" + describe_validation_error(error, most=1).replace("_", "-")) from error
        command(**{parameter: given}, **values)

    parameters = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
    for name, (hint, text) in flags.items():
        annotation = Annotated[hint, typer.Option(help=text, rich_help_panel=panel)]  # type: ignore[valid-type]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
        )
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
