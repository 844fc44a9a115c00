"""Turns the ranked choices into a report. docs/formats.md has the columns."""

import shlex
from collections.abc import Iterator

from headrace.core.sizes import format_size
from headrace.feedback import units
from headrace.feedback.plan.estimates import describe_largest_cause
from headrace.feedback.plan.machines.arrangement import Arrangement, PlacedStage
from headrace.feedback.plan.machines.commands import all_commands, serve_command
from headrace.feedback.plan.machines.description import MachinesFile, OwnedMachine
from headrace.feedback.plan.machines.search import Choice, SearchResult, describe_machines
from headrace.feedback.plan.machines.speeds import PlannedRequest, Speeds
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.target import Target
from headrace.service.placement import bytes_in_memory


def request_seconds(speeds: Speeds, request: PlannedRequest) -> float:
    """Returns the time of one request that runs alone."""
    return speeds.ttft_seconds + (request.output_tokens - 1) * speeds.tpot_seconds


def make_report(target: Target, owned: MachinesFile, request: PlannedRequest, result: SearchResult) -> Report:
    """Returns the report for the machines of a file."""
    best = result.choices[0]
    limits = [
        "Every speed is an estimate from a cost model, without drafts, and nothing was measured on these machines."
    ]
    limits += _describe_limits(best, target)
    defaults = _keys_left_out(best.arrangement, owned)
    if defaults:
        limits.append(f"The file leaves {', '.join(defaults)} to a default.")
    # Every machine must find the model, whatever its working directory.
    report = _report_choices(target, target.absolute_name, request, result, limits)
    report.setup |= dict(
        network_bytes_per_second=owned.network.bandwidth,
        network_latency_seconds=owned.network.latency_milliseconds / 1e3,
    )
    return report


def make_local_report(
    target: Target, machine: OwnedMachine, request: PlannedRequest, result: SearchResult, context_length: int
) -> Report:
    """Returns the report for this machine. `context_length` is the model's own."""
    best = result.choices[0]
    limits = [
        "Every speed is an estimate from a cost model, without drafts. Its ops were timed here on dummy inputs, and "
        "`headrace bench` measures the real thing."
    ]
    limits += _describe_limits(best, target)
    if best.arrangement.is_on_gpu:
        limits.append("The GPU's bandwidth is assumed; --machines FILE takes the true one.")
    report = _report_choices(target, target.name, request, result, limits)
    report.setup |= dict(
        ops_are_timed_here=True,
        cores=machine.cores,
        memory_bytes=machine.memory,
        free_memory_bytes=machine.free_bytes,
        memory_bytes_per_second=machine.memory_bandwidth,
        int8_tops=machine.int8_tops,
    )
    cores = "1 core" if machine.cores == 1 else f"{machine.cores} cores"
    hardware = f"Planned for {cores} and the {format_size(machine.free_bytes)} of memory that is free here now"
    if machine.gpu:
        report.setup["free_gpu_memory_bytes"] = machine.gpu.free_bytes
        hardware += f", and a GPU with {format_size(machine.gpu.free_bytes)} free"
    if "disk_bandwidth" in machine.model_fields_set:
        report.setup["disk_bytes_per_second"] = machine.disk_bandwidth
        hardware += f". The disk reads {format_size(machine.disk_bandwidth)}/s"
    state = format_size(int(report.tables["memories"][0]["state_bytes"] or 0))
    growth = f"The KV cache may grow to {state}, and --memory limits the total."
    report.summary = [_describe_fit(best, target, context_length), f"{hardware}. {growth}"]
    return report


def _describe_fit(choice: Choice, target: Target, context_length: int) -> str:
    arrangement = choice.arrangement
    added = Target(target.name, arrangement.options).flags_beyond(target)
    flags = f"with {shlex.join(added)}" if added else "with no further flags"
    size = format_size(arrangement.stages[0].placement.weights.total_bytes)
    text = f"Serve it {flags}. Its {choice.weight_format} weights take {size}. {_describe_placement(choice)[1]}"
    if arrangement.max_model_len < (target.options.max_model_len or context_length):
        return f"{text} Memory cuts its context from {context_length:,} to {arrangement.max_model_len:,} tokens."
    return f"{text} There is room for a full context of {arrangement.max_model_len:,} tokens."


def _report_choices(
    target: Target, model: str, request: PlannedRequest, result: SearchResult, limits: list[str]
) -> Report:
    best = result.choices[0]
    arrangement = best.arrangement
    report = Report(command="plan", target=str(target), skipped=result.refusals)
    report.setup = dict(
        estimated=True,
        prompt_tokens=request.prompt_tokens,
        reply_tokens=request.output_tokens,
        streams=request.num_streams,
    )
    rows = [_choice_row(choice, request, model) for choice in result.choices]
    report.tables = dict(
        memories=[row for stage in arrangement.stages for row in _memory_rows(stage, arrangement.is_on_gpu)],
        choices=rows,
        commands=[dict(machine=each.machine, command=each.text) for each in all_commands(model, arrangement)],
    )
    speeds = best.speeds
    finding = Finding(
        severity="note",
        kind="plan",
        title=f"Estimated: on {rows[0]['machines']}, one stream decodes {units.number(1 / speeds.tpot_seconds)} tokens "
        f"a second, and a prompt prefills at {units.number(request.prompt_tokens / speeds.ttft_seconds)}",
        evidence=" ".join(_describe_evidence(best, request)),
        limits=" ".join(limits),
        next=serve_command(model, arrangement),
    )
    report.findings.append(finding)
    return report


def _disk_bytes(stage: PlacedStage) -> int:
    placement = stage.placement
    return 0 if placement.num_expert_slots is None else placement.streamable_weights.record_bytes


def _describe_placement(choice: Choice) -> tuple[str, str]:
    """Says where the weights are, in a few words for a table and in a sentence."""
    arrangement = choice.arrangement
    if arrangement.is_streaming:
        share = f"{max(0.01, arrangement.uncached_fraction):.0%}"
        return f"{share} from disk", f"{share} of the routed experts do not fit in memory, and are read from disk."
    without_mtp = ", no MTP" if choice.drops_mtp_layer else ""
    if any(stage.placement.host for stage in arrangement.stages):
        return f"GPU and CPU{without_mtp}", "The routed experts that do not fit on a GPU are in its CPU's memory."
    if arrangement.is_on_gpu:
        return f"all on GPU{without_mtp}", "All of them are in GPU memory."
    return f"in memory{without_mtp}", "All of them are in memory."


def _choice_row(choice: Choice, request: PlannedRequest, model: str) -> Row:
    arrangement = choice.arrangement
    speeds = choice.speeds
    return dict(
        machines=describe_machines([stage.machine for stage in arrangement.stages], arrangement.is_on_gpu),
        weights=choice.weight_format,
        placement=_describe_placement(choice)[0],
        context_tokens=arrangement.max_model_len,
        step_tokens=arrangement.stages[0].placement.step_limits.max_num_batched_tokens,
        prefill_per_second=request.prompt_tokens / speeds.ttft_seconds,
        one_stream_per_second=1 / speeds.tpot_seconds,
        streams=speeds.num_streams,
        all_streams_per_second=speeds.num_streams / speeds.streams_step_seconds,
        request_seconds=request_seconds(speeds, request),
        command=serve_command(model, arrangement),
    )


def _memory_rows(stage: PlacedStage, is_on_gpu: bool) -> Iterator[Row]:
    """Yields the row of the stage's own device, and beside a GPU, a row for the CPU if that runs experts."""
    placement = stage.placement
    host = placement.host
    num_slots = placement.num_expert_slots
    offloadable = placement.streamable_weights
    resident_bytes = bytes_in_memory(offloadable, None if num_slots is None else 0)
    expert_columns: Row = dict(
        weight_bytes=resident_bytes,
        expert_cache_bytes=bytes_in_memory(offloadable, num_slots) - resident_bytes,
        on_disk_bytes=_disk_bytes(stage),
    )
    device_columns: Row = dict(weight_bytes=placement.weight_bytes, expert_cache_bytes=0, on_disk_bytes=0)
    yield dict(
        machine=stage.machine.name,
        device="GPU" if is_on_gpu else "CPU",
        holds=f"layers {stage.layers[0]}-{stage.layers[-1]}",
        **(device_columns if host else expert_columns),
        state_bytes=placement.num_blocks * stage.layout.block_bytes,
        scratch_bytes=placement.scratch_bytes + placement.reserved_bytes,
        limit_bytes=stage.memory_bytes,
    )
    if host:
        yield dict(
            machine=stage.machine.name,
            device="CPU",
            holds=f"experts of {len(host.weights.moe_layers)} of {len(placement.weights.moe_layers)} MoE layers",
            **expert_columns,
            state_bytes=0,
            scratch_bytes=host.scratch_bytes,
            limit_bytes=stage.host_memory_bytes,
        )


def _describe_evidence(choice: Choice, request: PlannedRequest) -> Iterator[str]:
    arrangement = choice.arrangement
    speeds = choice.speeds
    pipeline = f", in a pipeline of {len(arrangement.stages)} stages" if len(arrangement.stages) > 1 else ""
    yield f"The weights are {choice.weight_format}{pipeline}."
    yield _describe_placement(choice)[1]
    yield f"The context is {arrangement.max_model_len:,} tokens."
    yield (
        f"A request with {request.prompt_tokens:,} prompt tokens and {request.output_tokens:,} reply tokens has its "
        f"first token after {units.seconds(speeds.ttft_seconds)}, and takes "
        f"{units.seconds(request_seconds(speeds, request))}."
    )
    if speeds.num_streams > 1:
        rate = units.number(speeds.num_streams / speeds.streams_step_seconds)
        yield f"{speeds.num_streams} streams decode {rate} tokens a second together."
    if speeds.num_streams < request.num_streams:
        yield f"Only {speeds.num_streams} of {request.num_streams} such requests can run at once."
    yield f"One stream is limited by {describe_largest_cause(speeds.one_stream_step)}."


def _describe_limits(choice: Choice, target: Target) -> Iterator[str]:
    arrangement = choice.arrangement
    machines = [stage.machine for stage in arrangement.stages]
    if arrangement.is_on_gpu:
        yield "Headrace has never been timed on a GPU, so those figures are the least certain."
    if arrangement.options.quantization != target.options.quantization:
        yield f"w4a8 is less accurate than {target.options.quantization}; give --quantization to choose."
    if choice.drops_mtp_layer:
        yield "The weights fit only without the MTP layer, whose drafts might have made one stream faster."
    if arrangement.is_streaming:
        yield "It assumes a warm expert cache, and a trained router, which often repeats its recent choices."
        if choice.weight_format != "GGUF":
            size = format_size(sum(stage.placement.weights.packed_copy_bytes for stage in arrangement.stages))
            yield f"A machine that reads experts from disk needs about {size} there for a packed copy."
    table_bytes = sum(stage.placement.weights.ngram_table_bytes for stage in arrangement.stages)
    if table_bytes:
        yield f"The n-gram table of {format_size(table_bytes)} stays on disk, and its reads are not counted."
    if len(machines) > 1:
        yield "Start-up measures each machine's memory and speed, and may then move a layer to another stage."
        if not arrangement.is_on_gpu and not all(machine.instruction_set for machine in machines):
            yield "The CPUs are taken to have the same instruction set."


def _keys_left_out(arrangement: Arrangement, owned: MachinesFile) -> list[str]:
    """Returns those that matter to this arrangement's speed."""
    keys = []
    for stage in arrangement.stages:
        machine = stage.machine
        used = ["cores", "memory_bandwidth"] if stage.placement.host or not arrangement.is_on_gpu else []
        if _disk_bytes(stage):
            used.append("disk_bandwidth")
        keys += [key for key in used if key not in machine.model_fields_set]
        if arrangement.is_on_gpu and machine.gpu and "bandwidth" not in machine.gpu.model_fields_set:
            keys.append("gpu.bandwidth")
    if len(arrangement.stages) > 1 and "bandwidth" not in owned.network.model_fields_set:
        keys.append("network.bandwidth")
    return list(dict.fromkeys(keys))
