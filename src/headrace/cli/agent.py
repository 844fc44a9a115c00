"""The commands that change things: optimize, and mcp for an agent of the user's own."""

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.agent.change import BudgetExhaustedError
from headrace.agent.objective import Objective
from headrace.cli.extras import require, require_for
from headrace.cli.flags import Model, with_options
from headrace.cli.instruments import Json, deliver
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.feedback.report import Report
from headrace.feedback.target import Target

if TYPE_CHECKING:
    from headrace.agent.optimization import RunContext

ObjectiveFile = Annotated[Path | None, typer.Option(help="A TOML file with the goal, the limits and the budget.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The run's folder. One that holds a run resumes it.")]
OUTPUT = Path("headrace-optimize")
# Not the disk cache: no candidate may write there.
with_start = with_options(*(name for name in Options.model_fields if not name.startswith("cache_dir")))


@with_start
def optimize(
    context: typer.Context,
    model: Model,
    options: Options,
    objective: ObjectiveFile = None,
    output: Output = OUTPUT,
    endpoint: Annotated[
        str | None,
        typer.Option(help="A model's OpenAI-compatible URL; its key is HEADRACE_ENDPOINT_KEY. Default: none."),
    ] = None,
    endpoint_model: Annotated[str | None, typer.Option(help="Default: the first that the endpoint lists.")] = None,
    ablate: Annotated[str | None, typer.Option(help="Change nothing: measure again what this skeleton gains.")] = None,
    as_json: Json = False,
) -> None:
    """Make it faster, or mend it: try changes one at a time, and keep those that a judge verifies."""
    if endpoint_model and not endpoint:
        raise LoadError("--endpoint-model needs --endpoint")
    if endpoint is not None and not endpoint.startswith(("http://", "https://")):
        raise LoadError("--endpoint takes a URL such as http://127.0.0.1:8000/v1")
    require("agent", "optimize")
    require_for(options)
    wanted, premises = Objective.read(objective) if objective else Objective(), _premises(output)
    target = Target(model, options, context.obj)
    if target.is_url:
        raise LoadError("optimize needs a model's name or folder, and cannot change a running server")
    from headrace.agent import ablation
    from headrace.agent.optimization import OptimizationRun
    from headrace.agent.proposers import llm as driven
    from headrace.agent.proposers import skeleton_search

    def run() -> Report:
        if ablate:
            return ablation.ablate(target, ablate, wanted, premises)
        with OptimizationRun.open(target, wanted, premises) as lab:
            try:
                if endpoint:
                    driven.run(lab, driven.Endpoint(endpoint, endpoint_model, os.environ.get("HEADRACE_ENDPOINT_KEY")))
                else:
                    skeleton_search.run(lab)
            except BudgetExhaustedError as error:
                logging.getLogger(__name__).info("Stopping: %s", error)
            return lab.finish()

    deliver(run, as_json, None)


@with_start
def mcp(
    context: typer.Context,
    options: Options,
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder. Default: the agent names it.")] = None,
    objective: ObjectiveFile = None,
    output: Output = OUTPUT,
) -> None:
    """Offer the instruments, the judge and the skeletons to a coding agent, by MCP on standard input and output."""
    require("agent", "mcp")
    require_for(options)
    wanted, premises = Objective.read(objective) if objective else Objective(), _premises(output)
    from headrace.agent import mcp_server
    from headrace.agent.optimization import OptimizationRun

    def opener(name: str) -> contextlib.AbstractContextManager[OptimizationRun]:
        return OptimizationRun.open(Target(name, options, context.obj), wanted, premises)

    mcp_server.serve(opener, model)


def _premises(output: Path) -> "RunContext":
    from headrace.agent.optimization import RunContext
    from headrace.agent.sandbox.repository import find_checkout

    return RunContext(output, find_checkout(), os.environ)
