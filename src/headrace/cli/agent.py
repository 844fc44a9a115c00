"""The Infra Agent's commands: `optimize`, and `mcp` for a coding agent of the user's own."""

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.agent.change import BudgetExhaustedError
from headrace.agent.objective import Objective
from headrace.cli.extras import require, require_for
from headrace.cli.flags import ENGINE_OPTIONS, Model, with_options
from headrace.cli.help import GroupedHelp
from headrace.cli.instruments import JsonFlag, run_and_report
from headrace.core.errors import LoadError
from headrace.core.imports import gc_paused_for_imports
from headrace.core.options import Options
from headrace.feedback.report import Report
from headrace.feedback.target import Target

if TYPE_CHECKING:
    from headrace.agent.optimization import RunContext

log = logging.getLogger(__name__)

commands = typer.Typer()

PANEL = "Improve Headrace itself"

ObjectiveFile = Annotated[Path | None, typer.Option(help="A TOML file with the goal, the limits and the budget.")]
OutputFolder = Annotated[
    Path, typer.Option("--output", "-o", help="The folder for the run. If it holds a run already, that is resumed.")
]
DEFAULT_OUTPUT = Path("headrace-optimize")
# The disk cache's flags are left out, because no candidate change may write there.
with_baseline_options = with_options(*(name for name in ENGINE_OPTIONS if not name.startswith("cache_dir")))


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
@with_baseline_options
def optimize(
    context: typer.Context,
    model: Model,
    options: Options,
    objective: ObjectiveFile = None,
    output: OutputFolder = DEFAULT_OUTPUT,
    endpoint: Annotated[
        str | None,
        typer.Option(
            help="The OpenAI-compatible URL of an LLM that proposes changes. Its key is read from "
            "HEADRACE_ENDPOINT_KEY. Default: search the skeletons without an LLM."
        ),
    ] = None,
    endpoint_model: Annotated[
        str | None, typer.Option(help="The model to use at --endpoint. Default: the first that it lists.")
    ] = None,
    ablate: Annotated[
        str | None, typer.Option(help="Change nothing, and measure again what the skeleton of this name gains.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Speed Headrace up or fix a fault: try changes one at a time, and keep those that tests and benchmarks verify."""
    if endpoint_model and not endpoint:
        raise LoadError("--endpoint-model needs --endpoint")
    if endpoint is not None and not endpoint.startswith(("http://", "https://")):
        raise LoadError("--endpoint takes a URL such as http://127.0.0.1:8000/v1")
    require("agent", "optimize")
    require_for(options)
    goal = Objective.read(objective) if objective else Objective()
    run_context = _run_context(output)
    target = Target(model, options, drill=context.obj)
    if target.is_url:
        raise LoadError("optimize needs a model's name or folder, and cannot change a running server")
    with gc_paused_for_imports():
        from headrace.agent import ablation
        from headrace.agent.optimization import OptimizationRun
        from headrace.agent.proposers import llm, skeleton_search

    def run_optimization() -> Report:
        if ablate:
            return ablation.ablate(target, ablate, goal, run_context)
        with OptimizationRun.open(target, goal, run_context) as run:
            try:
                if endpoint:
                    api_key = os.environ.get("HEADRACE_ENDPOINT_KEY")
                    llm.run(run, llm.Endpoint(endpoint, endpoint_model, api_key))
                else:
                    skeleton_search.run(run)
            except BudgetExhaustedError as error:
                log.info("Stopping: %s", error)
            return run.finish()

    run_and_report(run_optimization, as_json, html=None)


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
@with_baseline_options
def mcp(
    context: typer.Context,
    options: Options,
    model: Annotated[
        str | None, typer.Argument(help="A folder, GGUF file or hub name. Default: the agent names it.")
    ] = None,
    objective: ObjectiveFile = None,
    output: OutputFolder = DEFAULT_OUTPUT,
) -> None:
    """Run an MCP server on stdio, through which a coding agent can profile, edit and benchmark Headrace."""
    require("agent", "mcp")
    require_for(options)
    goal = Objective.read(objective) if objective else Objective()
    with gc_paused_for_imports():
        from headrace.agent import mcp_server
        from headrace.agent.optimization import OptimizationRun

    run_context = _run_context(output)

    def open_run(model_name: str) -> contextlib.AbstractContextManager[OptimizationRun]:
        return OptimizationRun.open(Target(model_name, options, drill=context.obj), goal, run_context)

    mcp_server.serve(open_run, model)


def _run_context(output: Path) -> "RunContext":
    from headrace.agent.optimization import RunContext
    from headrace.agent.sandbox.repository import find_checkout

    return RunContext(output, find_checkout(), os.environ)
