"""The `headrace` command. Each subcommand imports what it needs, so that --help and bad flags answer at once."""

import gc
import logging
import re
import socket
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from headrace.cli import copies
from headrace.cli.extras import require_for
from headrace.cli.flags import ApiKey, Model, ModelOrUrl, with_all_options, with_disagg_config, with_options
from headrace.cli.help import GroupedHelp
from headrace.core.disagg import DisaggConfig
from headrace.core.errors import HeadraceError, LoadError
from headrace.core.imports import gc_paused_for_imports
from headrace.core.model_names import is_server_url
from headrace.core.options import Options
from headrace.core.sampling import SamplingParams
from headrace.core.sizes import format_size
from headrace.core.text import without_control_characters
from headrace.text.conversation import Effort

log = logging.getLogger(__name__)


class _LazyCommands(TyperGroup):
    """Imports the commands of the instruments and the agent only when one is run, or when --help lists them.

    So `serve`, `chat` and `quantize` load nothing from `headrace.feedback` or `headrace.agent`.
    """

    def list_commands(self, ctx: Any) -> list[str]:
        self._load_other_commands()
        return super().list_commands(ctx)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            self._load_other_commands()
        return super().get_command(ctx, cmd_name)

    def _load_other_commands(self) -> None:
        from headrace.cli import agent, instruments

        for commands in (instruments.commands, agent.commands):
            self.commands.update(typer.main.get_group(commands).commands)


app = typer.Typer(
    cls=_LazyCommands,
    help="An inference service for GLM-5.3-Flash and other hybrid linear-attention models.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"headrace {metadata.version('headrace')}")
        raise typer.Exit


@app.callback()
def _main(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
    drill: Annotated[str | None, typer.Option(help="Inject a known fault, to practise finding it.")] = None,
) -> None:
    if not drill:
        return
    # `optimize` and `mcp` inject the fault into their copy of the source, and not into this process.
    if context.invoked_subcommand not in ("optimize", "mcp"):
        with gc_paused_for_imports():
            from headrace.feedback.drills import plant

        context.with_resource(plant(drill))
    context.obj = drill  # The subcommands read the drill's name from here.
    log.warning("The fault %s is planted", drill)


@app.command(cls=GroupedHelp)
@with_all_options
@with_disagg_config
def serve(
    context: typer.Context,
    model: Model,
    options: Options,
    disagg: DisaggConfig,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="The port to listen on. 0 takes any free port.")
    ] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="HEADRACE_API_KEY", metavar="KEY", help="Answer only requests that carry this key."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The model's name in the API. Repeat it to accept several. Default: MODEL."),
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="A host that images and videos may be fetched from. May be repeated."),
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN", help="A CORS origin that may call the server, beside local ones, or *. May be repeated."
        ),
    ] = None,
    max_queued_requests: Annotated[
        int, typer.Option(min=1, metavar="N", help="When this many requests are waiting, answer new ones with 429.")
    ] = 1024,
    shutdown_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long running requests get to finish after SIGTERM.")
    ] = 25,
    # This is the file descriptor of a bound socket. A sandbox passes one, because it gives this process no network.
    listener: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise LoadError("--api-key must not be empty, nor begin or end with white space")
    require_for(options, disagg)
    with gc_paused_for_imports():
        from headrace.api import server
        from headrace.api.admission import AdmissionControl
        from headrace.api.app import create_app
        from headrace.api.origins import parse_allowed_origins
        from headrace.cli.serving import open_service
        from headrace.cli.tracing import with_trace_routes

    origins = parse_allowed_origins(allowed_origins or ())
    media_hosts = allowed_media_domains or ()
    with (
        server.bind(host, port) if listener is None else socket.socket(fileno=listener) as bound_socket,
        open_service(model, options, disagg, served_model_name or (), media_hosts, drill=context.obj) as service,
    ):
        gc.freeze()  # Otherwise each full collection would stall the streams while it walks torch's objects.
        admission = AdmissionControl(service, api_key, max_queued_requests)
        asgi_app = with_trace_routes(create_app(service, admission, origins), service)
        server.ApiServer(asgi_app, service, admission, shutdown_timeout).listen(bound_socket)


@app.command(cls=GroupedHelp)
@with_all_options
def chat(
    model: ModelOrUrl,
    options: Options,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="The sampling temperature. 0 is greedy. Default: the model's own.")
    ] = None,
    reasoning_effort: Annotated[
        Effort | None, typer.Option(help="How much the model reasons before it answers. Default: its own choice.")
    ] = None,
    api_key: ApiKey = None,
    history: Annotated[bool, typer.Option(help="Save what you type, so that later chats can recall it.")] = True,
) -> None:
    """Chat in the terminal with a model, or with a server that is already running, such as http://127.0.0.1:8000."""
    params = SamplingParams(temperature=temperature)
    from headrace.cli.chat import ChatSession
    from headrace.cli.chat_models import LocalModel, RemoteModel

    if re.fullmatch(r"(localhost|[0-9.]+):[0-9]+(/v1)?/?", model):
        raise LoadError(f"a server's URL needs its scheme, as in http://{model}")
    if is_server_url(model):
        if options.model_fields_set:
            flag = min(options.model_fields_set).replace("_", "-")
            raise LoadError(f"--{flag} cannot change a server that is already running")
        ChatSession(RemoteModel(model, api_key, params, reasoning_effort), system).run(history)
        return
    require_for(options)
    with gc_paused_for_imports():
        from headrace.service.llm import LLM

    with LLM(model, **options.model_dump()) as llm:
        ChatSession(LocalModel(llm, model, params, reasoning_effort), system).run(history)


@app.command(cls=GroupedHelp)
@with_options("revision", "quantization", "dtype", "threads", "tensor_parallel_size")
def quantize(
    model: Model,
    options: Options,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder to write. Default: a cache where `serve MODEL` finds it."),
    ] = None,
) -> None:
    """Quantise a model and store it as a packed copy, which starts in seconds.

    A hub model is packed while it downloads, and an interrupted run resumes. Given a packed copy of version 1, it
    upgrades it.
    """
    with gc_paused_for_imports():
        from headrace.service.loading import Loader

    folder = Loader(model, options).store_packed(output)
    size = sum(path.stat().st_size for path in folder.iterdir())
    log.info("Packed into %s", format_size(size))
    print(folder)


app.add_typer(copies.commands, name="copies")


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("headrace").setLevel(logging.INFO)
    try:
        app()
    except HeadraceError as error:
        sys.exit(without_control_characters(f"error: {error}"))  # It may quote a server or a model's files.
