"""The entry points of `headrace plan` for this machine, and for those of `--machines`."""

from collections.abc import Set
from functools import partial
from pathlib import Path

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.core.system import resident_memory
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.disk import free_bytes_for_packed_copies, measure_bandwidth_for
from headrace.feedback.plan.machines import reporting
from headrace.feedback.plan.machines.arrangement import ProcessSizes
from headrace.feedback.plan.machines.description import MachinesFile, OwnedMachine
from headrace.feedback.plan.machines.search import SearchResult, search
from headrace.feedback.plan.machines.speeds import PlannedRequest, Speeds
from headrace.feedback.plan.machines.this_machine import measure_this_machine, time_ops_here
from headrace.feedback.plan.runtime import measure_runtime_bytes
from headrace.feedback.plan.traffic import Traffic
from headrace.feedback.report import Report
from headrace.feedback.target import Target
from headrace.models.registry import Architecture
from headrace.service.model_files import find_model
from headrace.weights.folder import ModelFolder
from headrace.weights.manifest import is_packed

DEFAULT_REQUEST = PlannedRequest(prompt_tokens=4096, output_tokens=256, num_streams=16)
SERVICE_FIELDS = {"request_rate", "slo_ttft", "slo_tpot"}  # These workload flags matter only to a simulated service.


def plan_machines(
    target: Target, workload: Workload, path: Path, fixed_options: Set[str], processes: ProcessSizes | None = None
) -> Report:
    """`fixed_options` names the options that the user set. By default, `processes` is measured in this process."""
    options = target.options
    owned = MachinesFile.read(path)
    _check_flags(target, workload, owned, path)
    folder = find_model(target.name, target.options.revision)
    request = _planned_request(workload, options, Architecture.read(folder.path).config.max_position_embeddings)
    processes = processes or _measure_processes(folder)
    result = search(folder, options, fixed_options, owned, request, processes, partial(_seconds, workload, request))
    if not result.choices:
        reason = f"for {result.last_refusal}: {result.refusals[result.last_refusal]}"
        raise LoadError(f"no choice of the machines in {path} can run it; {reason}")
    return reporting.make_report(target, owned, request, result)


def is_one_plain_server(target: Target, workload: Workload) -> bool:
    """Returns whether these flags are within what `plan_this_machine` plans: one rank, and no latency targets."""
    options = target.options
    backends = {"cpu": ("auto", "native"), "cuda": ("auto", "triton", "torch")}.get(
        options.device.partition(":")[0], ()
    )
    has_workers = target.disagg.is_enabled or target.disagg.ray_address
    sizes_a_service = workload.model_fields_set & SERVICE_FIELDS
    return options.backend in backends and options.world_size == 1 and not has_workers and not sizes_a_service


def plan_this_machine(target: Target, workload: Workload, fixed_options: Set[str]) -> Report:
    """Plans as `plan_machines` does, for one machine whose description is measured here."""
    options = target.options
    folder = find_model(target.name, target.options.revision)
    context_length = Architecture.read(folder.path).config.max_position_embeddings
    request = _planned_request(workload, options, context_length)
    processes = _measure_processes(folder)
    machine = measure_this_machine(options, processes.server_bytes)
    if (options.device != "cpu" or options.host_memory) and not machine.gpu:
        raise LoadError("these flags need a GPU, and PyTorch finds none here; --machines FILE plans for other machines")
    local_ops = time_ops_here(machine, request.prompt_tokens)
    seconds_of = partial(_seconds, workload, request)

    def search_on(machine: OwnedMachine) -> SearchResult:
        owned = MachinesFile(machines=[machine])
        return search(folder, options, fixed_options, owned, request, processes, seconds_of, local_ops)

    result = search_on(machine)
    if not result.choices:
        raise LoadError(
            f"on {result.last_refusal}, {result.refusals[result.last_refusal]}. {format_size(machine.free_bytes)} of "
            f"its {format_size(machine.memory)} is free now; --machines FILE plans for other machines"
        )
    if any(choice.arrangement.is_streaming for choice in result.choices):  # Only now is the disk worth measuring.
        machine = machine.model_copy(update=dict(disk_bandwidth=round(measure_bandwidth_for(folder))))
        result = search_on(machine)
    report = reporting.make_local_report(target, machine, request, result, context_length)
    best = result.choices[0].arrangement
    if best.is_streaming and not folder.gguf and not is_packed(folder.path):
        size = format_size(best.stages[0].placement.weights.packed_copy_bytes)
        free = format_size(free_bytes_for_packed_copies())
        report.summary.append(f"The first start writes a packed copy of about {size}, to a disk that has {free} free.")
    return report


def _measure_processes(folder: ModelFolder) -> ProcessSizes:
    stage_bytes = resident_memory()
    return ProcessSizes(server_bytes=measure_runtime_bytes(folder), stage_bytes=stage_bytes)


def _seconds(workload: Workload, request: PlannedRequest, speeds: Speeds) -> float:
    """With --concurrency, it is the time for each of many requests, and otherwise the time of one alone."""
    if workload.concurrency is None:
        return reporting.request_seconds(speeds, request)
    return speeds.ttft_seconds + request.output_tokens * speeds.streams_step_seconds / speeds.num_streams


def _check_flags(target: Target, workload: Workload, owned: MachinesFile, path: Path) -> None:
    options = target.options
    if target.disagg.is_enabled or target.disagg.ray_address:
        raise LoadError(
            "--machines plans one server and writes its Ray commands, so leave out --decode and --ray-address"
        )
    if options.ranks > 1:
        raise LoadError(
            "--machines plans one rank on each machine; for --tensor-parallel-size or --context-parallel-size, use "
            "--profile"
        )
    if options.pipeline_parallel_size > len(owned.machines):
        raise LoadError(
            f"--machines plans one stage on each machine, and {path} has {len(owned.machines)} for "
            f"--pipeline-parallel-size {options.pipeline_parallel_size}"
        )
    unused = sorted(workload.model_fields_set & SERVICE_FIELDS)
    if unused:
        raise LoadError(f"--{unused[0].replace('_', '-')} sizes a service, so it does not go with --machines")


def _planned_request(workload: Workload, options: Options, context_length: int) -> PlannedRequest:
    """A trace gives its average request. The default request is shortened to fit a model with a short context."""
    max_length = min(options.max_model_len or context_length, context_length)
    given = workload.model_fields_set
    output_tokens = (
        workload.output_len if "output_len" in given else min(DEFAULT_REQUEST.output_tokens, max_length // 2)
    )
    prompt_tokens = max(1, min(DEFAULT_REQUEST.prompt_tokens, max_length - output_tokens))
    if "input_len" in given:
        prompt_tokens = workload.input_len
    if workload.trace:
        summary = Traffic(workload.conversations()).summarize(options.prefix_cache)
        prompt_tokens = round(summary.prompt_tokens)
        output_tokens = round(summary.output_tokens)
    if prompt_tokens + output_tokens > max_length:
        raise LoadError(f"the request has {prompt_tokens + output_tokens:,} tokens, and the context is {max_length:,}")
    return PlannedRequest(prompt_tokens, output_tokens, workload.concurrency or DEFAULT_REQUEST.num_streams)
