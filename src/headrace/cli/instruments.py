"""The commands that ask questions of a model: check, trace, bench and plan, and report to put answers on a page."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from headrace.cli.extras import require_for
from headrace.cli.flags import Model, with_disagg_config, with_options, with_workload
from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.options import Options
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import ALARM_STATUS, Report
from headrace.feedback.target import Target

ModelOrUrl = Annotated[str, typer.Argument(metavar="MODEL|URL", help="A hub name, a folder, or a running server.")]
Json = Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")]
Html = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write it as a page with plots.")]
ApiKey = Annotated[str | None, typer.Option(envvar="HEADRACE_API_KEY", help="For a running server that wants one.")]


@with_options()
def check(
    context: typer.Context,
    model: Model,
    options: Options,
    only: Annotated[
        list[str] | None,
        typer.Option(help="A stage: ops, weights, oracle, splits, ranks, scratch, quality or layers. May be repeated."),
    ] = None,
    op: Annotated[str | None, typer.Option(help="Check this one op against its reference, and nothing else.")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="Tokens of the long input. Default: from the model.")
    ] = None,
    text: Annotated[Path | None, typer.Option(help="A text to check on. Default: Python's manual and library.")] = None,
    text_length: Annotated[int, typer.Option(min=2, help="Tokens of each text that quality is measured on.")] = 96,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Is it right? Compare every op, split and weight with a reference. MODEL may also be a saved .case file."""
    require_for(options)
    from headrace.feedback.check import run

    stages = [stage for each in only or () for stage in each.split(",")]
    scope = run.CheckOptions(stages, op, length, text, text_length)
    deliver(lambda: run.check(Target(model, options, context.obj), scope), as_json, html)


@with_options()
@with_disagg_config
@with_workload
def trace(
    context: typer.Context,
    model: ModelOrUrl,
    options: Options,
    pools: DisaggConfig,
    workload: Workload,
    seconds: Annotated[float, typer.Option(min=0.1, max=60, help="How long to watch a running server.")] = 5,
    timeline: Annotated[Path, typer.Option(dir_okay=False, help="For Perfetto.")] = Path("headrace-trace.json.gz"),
    api_key: ApiKey = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Where does the time go? Record a timeline, and set each op against this machine's roofline."""
    target = Target(model, options, context.obj, api_key, pools)
    require_for(options, pools)
    from headrace.feedback.trace import run

    deliver(lambda: run.trace(target, workload, seconds, timeline), as_json, html)


@with_options()
@with_disagg_config
@with_workload
def bench(
    context: typer.Context,
    model: ModelOrUrl,
    options: Options,
    pools: DisaggConfig,
    workload: Workload,
    against: Annotated[
        list[str] | None,
        typer.Option(help="Compare with a variant B: a URL, or a change such as speculate=off. May be repeated."),
    ] = None,
    op: Annotated[
        str | None, typer.Option(help="Time ops alone: all, an op, or an op and a layer (linear:qkv).")
    ] = None,
    scenario: Annotated[Path | None, typer.Option(help="A TOML file with a workload, variants and budgets.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Default: 6 for a comparison.")] = None,
    api_key: ApiKey = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Which way is better, and when? Put a server under load or time single ops, alone or against a variant."""
    target = Target(model, options, context.obj, api_key, pools)
    stored = Scenario.read(scenario) if scenario else Scenario()
    fields: dict[str, Any] = stored.model_dump(exclude_unset=True) | ({"rounds": rounds} if rounds is not None else {})
    fields["workload"] = fields.get("workload", {}) | workload.model_dump(exclude_unset=True)
    if against:
        fields["b"] = (stored.b or {}) | dict(map(_setting, against))
    try:
        wanted = Scenario.model_validate(fields)
    except ValidationError as error:
        raise LoadError(describe_validation_error(error)) from error
    if op and wanted.budgets:
        raise LoadError("budgets are judged end to end, so they do not go with --op")
    if op and pools.is_enabled:
        raise LoadError("--op times ops in this process, so it does not go with --decode")
    first = target.with_settings(wanted.a)
    for variant in (first, first.with_settings(wanted.b or {})):
        require_for(variant.options, variant.disagg)
    if op:
        from headrace.feedback.bench.ops import bench_ops

        deliver(lambda: bench_ops(target, wanted, op), as_json, html)
    else:
        from headrace.feedback.bench.serving import bench_serving

        deliver(lambda: bench_serving(target, wanted, _this_command(api_key)), as_json, html)


@with_options()
@with_disagg_config
@with_workload
def plan(
    context: typer.Context,
    model: Model,
    options: Options,
    pools: DisaggConfig,
    workload: Workload,
    profile: Annotated[Path | None, typer.Option(help="A device, in TOML. Default: this machine, measured.")] = None,
    demand: Annotated[str | None, typer.Option(help="Tokens over a time to size for, such as 62T/6d.")] = None,
    image_tokens: Annotated[
        int, typer.Option("--picture-tokens", min=0, max=10**6, help="Of the average request, to size encoders.")
    ] = 0,
    as_given: Annotated[
        bool, typer.Option("--as-given", help="Choose nothing: predict what bench would measure.")
    ] = False,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """What should I buy? Simulate a service from config.json alone, and choose its layout, formats and ratio."""
    from headrace.feedback.plan import run

    sources = {name: context.get_parameter_source(name) for name in Options.model_fields}
    given = {name for name, source in sources.items() if source and source.name != "DEFAULT"}
    brief = run.PlanRequest(profile, demand, image_tokens, as_given, given)
    deliver(lambda: run.plan(Target(model, options, disagg=pools), workload, brief), as_json, html)


def report(
    reports: Annotated[list[Path], typer.Argument(help="What other commands printed with --json.")],
    html: Annotated[Path, typer.Option(dir_okay=False, help="The page to write.")] = Path("headrace-report.html"),
) -> None:
    """Put saved reports on one page."""
    _write_page([Report.read(path) for path in reports], html)
    print(html)


def _setting(text: str) -> tuple[str, Any]:
    if text.startswith(("http://", "https://")):
        return "url", text
    name, equals, value = text.partition("=")
    if not equals:
        raise LoadError(f"--against takes a URL or a setting such as speculate=off, not {text!r}")
    return name, value


def _this_command(secret: str | None) -> str:
    """For a report that may be passed on, so without the key."""
    words = [word.replace(secret, "KEY") if secret else word for word in sys.argv[1:]]
    return shlex.join(["headrace", *words])


def deliver(measure: Callable[[], Report], as_json: bool, html: Path | None) -> None:
    from rich.console import Console

    from headrace.feedback.summary import show

    if html and not html.parent.is_dir():
        raise LoadError(f"there is no folder {html.parent} for the page")
    result = measure()
    if html:
        _write_page([result], html)
        result.files["a page"] = str(html)
    if as_json:
        print(result.model_dump_json(indent=1))
    else:
        show(result, Console(highlight=False, width=None if sys.stdout.isatty() else 120))
    raise typer.Exit(ALARM_STATUS if result.alarms else 0)


def _write_page(reports: list[Report], path: Path) -> None:
    from headrace.feedback.page import render

    try:
        path.write_text(render(reports), encoding="utf-8")
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from error
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise LoadError(f"a report's tables are not as its command writes them: {error!r}") from error
