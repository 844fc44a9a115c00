"""The commands that measure a model: `check`, `trace`, `bench` and `plan`, and `report` to make a page of results."""

import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from headrace.cli.extras import require_for
from headrace.cli.flags import ApiKey, Model, ModelOrUrl, with_disagg_config, with_flags, with_options
from headrace.cli.help import WORKLOAD, GroupedHelp
from headrace.core.disagg import DisaggConfig
from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.imports import gc_paused_for_imports
from headrace.core.model_names import is_server_url
from headrace.core.options import Options
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.bench.workload import Workload
from headrace.feedback.report import ALARM_STATUS, Report
from headrace.feedback.target import Target

commands = typer.Typer()

PANEL = "Measure and plan"

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the whole report as JSON.")]
HtmlFile = Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report as a page with plots.")]
with_workload = with_flags("workload", Workload, panel=WORKLOAD)


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
@with_options()
def check(
    context: typer.Context,
    model: Model,
    options: Options,
    only: Annotated[
        list[str] | None,
        typer.Option(
            help="Run only this stage: ops, weights, oracle, splits, ranks, pipeline, scratch, quality or layers. "
            "May be repeated."
        ),
    ] = None,
    op: Annotated[str | None, typer.Option(help="Check this one op against its reference, and nothing else.")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="The length of the long input, in tokens. Default: chosen for the model.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="A text file to use as input. Default: Python's manual and library.")
    ] = None,
    text_length: Annotated[
        int, typer.Option(min=2, help="The length of each text that quality is measured on, in tokens.")
    ] = 96,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
) -> None:
    """Check correctness: compare every op, weight and way of batching with a reference.

    MODEL may also be a saved .case file.
    """
    require_for(options)
    with gc_paused_for_imports():
        from headrace.feedback.check import run

    stages = [stage for value in only or () for stage in value.split(",")]
    check_options = run.CheckOptions(stages, op, length, text, text_length)
    run_and_report(lambda: run.check(Target(model, options, drill=context.obj), check_options), as_json, html)


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
@with_options()
@with_disagg_config
@with_workload
def trace(
    context: typer.Context,
    model: ModelOrUrl,
    options: Options,
    disagg: DisaggConfig,
    workload: Workload,
    seconds: Annotated[float, typer.Option(min=0.1, max=60, help="How long to profile a running server.")] = 5,
    timeline: Annotated[
        Path, typer.Option(dir_okay=False, help="The timeline file to write, which Perfetto opens.")
    ] = Path("headrace-trace.json.gz"),
    api_key: ApiKey = None,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
) -> None:
    """Profile a model: record a timeline, and compare each op with this machine's roofline."""
    target = Target(model, options, drill=context.obj, api_key=api_key, disagg=disagg)
    require_for(options, disagg)
    from headrace.feedback.trace import run

    run_and_report(lambda: run.trace(target, workload, seconds, timeline), as_json, html)


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
@with_options()
@with_disagg_config
@with_workload
def bench(
    context: typer.Context,
    model: ModelOrUrl,
    options: Options,
    disagg: DisaggConfig,
    workload: Workload,
    against: Annotated[
        list[str] | None,
        typer.Option(help="Compare with a variant B: a URL, or a setting such as speculate=off. May be repeated."),
    ] = None,
    op: Annotated[
        str | None, typer.Option(help="Time ops alone: all, an op, or an op and a layer (linear:qkv).")
    ] = None,
    scenario: Annotated[Path | None, typer.Option(help="A TOML file with a workload, variants and budgets.")] = None,
    rounds: Annotated[
        int | None, typer.Option(help="How many times to repeat the measurement. Default: 6 for a comparison.")
    ] = None,
    api_key: ApiKey = None,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
) -> None:
    """Benchmark a server under load, or single ops, alone or against a variant."""
    target = Target(model, options, drill=context.obj, api_key=api_key, disagg=disagg)
    merged = _merge_scenario(scenario, workload, against or (), rounds)
    if op and merged.budgets:
        raise LoadError("budgets are judged end to end, so they do not go with --op")
    if op and disagg.is_enabled:
        raise LoadError("--op times ops in this process, so it does not go with --decode")
    if op and disagg.ray_address:
        raise LoadError("--op times ops in this process, so it does not go with --ray-address")
    variant_a = target.with_settings(merged.a)
    variant_b = variant_a.with_settings(merged.b or {})
    for variant in (variant_a, variant_b):
        require_for(variant.options, variant.disagg)
        if merged.b is not None and variant.disagg.ray_address and not variant.disagg.is_enabled:
            _require_room_for_several_pipelines(variant)
    if op:
        with gc_paused_for_imports():
            from headrace.feedback.bench.ops import bench_ops

        run_and_report(lambda: bench_ops(target, merged, op), as_json, html)
    else:
        from headrace.feedback.bench.serving import bench_serving

        run_and_report(lambda: bench_serving(target, merged, _command_line()), as_json, html)


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
@with_options()
@with_disagg_config
@with_workload
def plan(
    model: Model,
    options: Options,
    disagg: DisaggConfig,
    workload: Workload,
    machines: Annotated[
        Path | None,
        typer.Option(help="A TOML file that describes your machines. It then says how to place the model on them."),
    ] = None,
    profile: Annotated[
        Path | None, typer.Option(help="A device profile, in TOML. Default: measure this machine.")
    ] = None,
    demand: Annotated[
        str | None, typer.Option(help="The traffic to size for, as tokens over a time, such as 62T/6d.")
    ] = None,
    image_tokens: Annotated[
        int,
        typer.Option(
            "--picture-tokens", min=0, max=10**6, help="Image tokens in the average request, to size encode workers."
        ),
    ] = 0,
    as_given: Annotated[
        bool, typer.Option("--as-given", help="Search nothing, and predict what bench would measure with these flags.")
    ] = False,
    as_json: JsonFlag = False,
    html: HtmlFile = None,
) -> None:
    """Say whether a model fits this machine or your --machines, with which flags and how fast. Or size a service."""
    target = Target(model, options, disagg=disagg)
    # The planner leaves alone every option that the user gave, even at its default value, and a packed copy's flags.
    fixed_options = options.model_fields_set
    sizes_a_service = profile or demand or image_tokens or as_given
    if machines and sizes_a_service:
        raise LoadError("--machines does not go with --profile, --demand, --picture-tokens or --as-given")
    with gc_paused_for_imports():
        from headrace.feedback.plan.machines.run import is_one_plain_server, plan_machines, plan_this_machine

    if machines:
        run_and_report(lambda: plan_machines(target, workload, machines, fixed_options), as_json, html)
    elif not sizes_a_service and is_one_plain_server(target, workload):
        run_and_report(lambda: plan_this_machine(target, workload, fixed_options), as_json, html)
    else:
        from headrace.feedback.plan import run

        request = run.PlanRequest(profile, demand, image_tokens, as_given, fixed_options)
        run_and_report(lambda: run.plan(target, workload, request), as_json, html)


@commands.command(cls=GroupedHelp, rich_help_panel=PANEL)
def report(
    reports: Annotated[list[Path], typer.Argument(help="Files with what other commands printed with --json.")],
    html: Annotated[Path, typer.Option(dir_okay=False, help="The page to write.")] = Path("headrace-report.html"),
) -> None:
    """Combine saved reports into one HTML page."""
    _write_page([Report.read(path) for path in reports], html)
    print(html)


def run_and_report(measure: Callable[[], Report], as_json: bool, html: Path | None) -> None:
    """Runs a measurement, prints its report and exits. The status is ALARM_STATUS if the report has an alarm."""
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


def _merge_scenario(path: Path | None, workload: Workload, against: Sequence[str], rounds: int | None) -> Scenario:
    """Returns the scenario in the file, if there is one, with the command line's flags overriding it."""
    stored = Scenario.read(path) if path else Scenario()
    fields = stored.model_dump(exclude_unset=True)
    if rounds is not None:
        fields["rounds"] = rounds
    fields["workload"] = fields.get("workload", {}) | workload.model_dump(exclude_unset=True)
    if against:
        fields["b"] = (stored.b or {}) | dict(map(_parse_setting, against))
    try:
        return Scenario.model_validate(fields)
    except ValidationError as error:
        raise LoadError(describe_validation_error(error)) from error


def _require_room_for_several_pipelines(variant: Target) -> None:
    if not (variant.options.threads and variant.options.memory):
        raise LoadError(
            "a comparison runs three servers at once, and a pipeline takes its Ray nodes whole; give --threads and "
            "--memory that leave room for three, or bench each variant alone"
        )


def _parse_setting(text: str) -> tuple[str, Any]:
    """Parses one value of --against into a setting's name and value."""
    if text.startswith(("http://", "https://")):
        return "url" if is_server_url(text) else "model", text
    name, equals, value = text.partition("=")
    if not equals:
        raise LoadError(f"--against takes a URL or a setting such as speculate=off, not {text!r}")
    return name, value


def _command_line() -> str:
    """Returns this process's command line without its API key, because a report may be passed on."""
    kept = ["headrace"]
    arguments = iter(sys.argv[1:])
    for argument in arguments:
        if argument == "--api-key":
            next(arguments, None)
        elif not argument.startswith("--api-key="):
            kept.append(argument)
    return shlex.join(kept)


def _write_page(reports: list[Report], path: Path) -> None:
    from headrace.feedback.page import render

    try:
        path.write_text(render(reports), encoding="utf-8")
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from error
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise LoadError(f"a report's tables are not as its command writes them: {error!r}") from error
