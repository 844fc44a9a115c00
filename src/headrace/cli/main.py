"""The `headrace` command. Each command imports what it needs, so that --help and bad flags answer at once."""

import gc
import logging
import socket
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli import agent, instruments
from headrace.cli.config import apply_config
from headrace.cli.extras import require_for
from headrace.cli.flags import Model, with_disagg_config, with_options
from headrace.core.disagg import DisaggConfig
from headrace.core.errors import HeadraceError, LoadError
from headrace.core.options import Options
from headrace.core.sampling import SamplingParams
from headrace.core.sizes import format_size

app = typer.Typer(
    help="An inference service for GLM-5.3-Flash and other hybrid linear-attention models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"headrace {metadata.version('headrace')}")
        raise typer.Exit


@app.callback()
def _main(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    drill: Annotated[str | None, typer.Option(help="Plant a known fault, to practise finding it.")] = None,
) -> None:
    if drill:
        if context.invoked_subcommand not in ("optimize", "mcp"):  # these plant it in their copy of the source
            from headrace.feedback.drills import plant

            context.with_resource(plant(drill))
        context.obj = drill
        logging.getLogger(__name__).warning("The fault %s is planted", drill)


@app.command()
@with_options()
@with_disagg_config
def serve(
    context: typer.Context,
    model: Model,
    options: Options,
    pools: DisaggConfig,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[str | None, typer.Option(help="The model's name in the API. Default: MODEL.")] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="HEADRACE_API_KEY", help="Answer only requests that carry this key.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(help="A host that pictures and videos may be fetched from. May be repeated.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(help="An origin whose web pages may call the server, beside local ones, or *. May be repeated."),
    ] = None,
    max_queued_requests: Annotated[int, typer.Option(min=1, help="With this many waiting, answer 429.")] = 1024,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests get to end after SIGTERM.")
    ] = 25,
    config: Annotated[
        Path | None, typer.Option(is_eager=True, callback=apply_config, help="A TOML file with MODEL and any flags.")
    ] = None,
    # A bound socket's descriptor, from a parent that has given this process no network of its own.
    listener: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise LoadError("--api-key must not be empty, nor begin or end with white space")
    require_for(options, pools)
    from headrace.api import server
    from headrace.api.admission import AdmissionControl
    from headrace.api.app import create_app
    from headrace.api.origins import parse_allowed_origins
    from headrace.cli.serving import open_service
    from headrace.feedback.trace.routes import Traceable

    origins = parse_allowed_origins(allowed_origins or ())
    with (
        server.bind(host, port) if listener is None else socket.socket(fileno=listener) as bound,
        open_service(model, options, pools, served_model_name, allowed_media_domains or (), context.obj) as service,
    ):
        gc.freeze()  # or each full collection would stall the streams while it walks torch's objects
        gate = AdmissionControl(service, api_key, max_queued_requests)
        app = Traceable(create_app(service, gate, origins), service)
        server.ApiServer(app, service, gate, shutdown_timeout).listen(bound)


@app.command()
@with_options()
def chat(
    model: Model,
    options: Options,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
) -> None:
    """Chat with a model in the terminal."""
    require_for(options)
    from headrace.cli.chat import converse
    from headrace.service.llm import LLM

    params = SamplingParams(temperature=temperature)
    with LLM(model, **options.model_dump()) as llm:
        converse(llm, system, params)


@app.command()
@with_options("quantization", "dtype", "threads", "tensor_parallel_size")
def quantize(
    model: Model,
    options: Options,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder to serve from. Default: a cache where `serve MODEL` finds it."),
    ] = None,
) -> None:
    """Store a packed copy of a model, which starts in seconds."""
    from headrace.service.loading import Loader

    folder = Loader(model, options).store_packed(output)
    logging.getLogger(__name__).info("Packed into %s", format_size(sum(p.stat().st_size for p in folder.iterdir())))
    print(folder)


for command in (instruments.check, instruments.trace, instruments.bench, instruments.plan, instruments.report):
    app.command()(command)
for command in (agent.optimize, agent.mcp):
    app.command()(command)


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(logging.INFO)
    try:
        app()
    except HeadraceError as error:
        sys.exit(f"error: {error}")
