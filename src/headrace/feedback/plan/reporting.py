"""Turns the planner's results into a report's tables and findings. docs/formats.md has the columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.core.disagg import MAX_WORKERS, DisaggConfig, Role
from headrace.core.sizes import format_size
from headrace.feedback import units
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.design import WorkerDesign
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.estimates import estimate_single_request
from headrace.feedback.plan.search import MAX_PREFILL_UTILIZATION, MIN_SLO_ATTAINMENT, CandidateLayout, LoadTrial
from headrace.feedback.plan.simulation import Deployment
from headrace.feedback.plan.traffic import TrafficSummary
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.target import Target
from headrace.service.placement import bytes_in_memory

ENCODER_UTILIZATION = 0.7  # There are enough encode workers for each to be busy for this fraction of the time.


def new_report(
    target: Target, device: DeviceProfile, traffic: TrafficSummary, workload: Workload, ops_are_measured: bool
) -> Report:
    """Return a report that so far describes only the device, the traffic and the latency targets."""
    setup: Row = dict(
        simulated=True, ops_are_timed_here=ops_are_measured, device=device.name, memory_bytes=device.memory
    )
    for name, value in device.model_dump(exclude={"version", "name", "memory"}, exclude_none=True).items():
        setup[name.replace("bandwidth", "bytes_per_second")] = value  # A column's name must end in its unit.
    setup |= dict(
        prompt_tokens=traffic.prompt_tokens,
        fresh_tokens=traffic.uncached_tokens,
        reply_tokens=traffic.output_tokens,
        slo_ttft_seconds=workload.slo_ttft,
        slo_tpot_seconds=workload.slo_tpot,
    )
    report = Report(command="plan", target=str(target))
    report.setup = setup
    return report


def add_prediction(report: Report, target: Target, deployment: Deployment, trial: LoadTrial) -> None:
    """Add the result of `--as-given`, which predicts what `bench` would measure."""
    rows = [_worker_group_row(role, group.design, group.num_workers, trial) for role, group in deployment.items()]
    report.tables["pools"] = rows
    report.tables["load"] = [{"variant": "simulated", **trial.metrics}]
    throughput = units.cell("", trial.metrics["tokens_per_second"])
    peak_bytes = max(int(row["peak_bytes"] or 0) for row in rows)
    report.findings.append(
        Finding(
            severity="note",
            kind="plan",
            title=f"Simulated: {throughput} reply tokens a second, in at most {format_size(peak_bytes)} a rank",
            evidence=_describe_latencies(trial),
            limits=_describe_limits(report, trial.result.stride),
            next=target.command("bench"),
        )
    )


def add_sizing(
    report: Report,
    *,
    target: Target,
    device: DeviceProfile,
    candidates: Sequence[CandidateLayout],
    trials: Sequence[LoadTrial],
    traffic: TrafficSummary,
    demand: float | None,
    encode_seconds: float,
    targets_are_required: bool,
) -> None:
    """Add the result of a search: the best of `candidates`, scaled up to serve `demand` tokens a second.

    `trials` are that layout's simulations, in order of rate. `encode_seconds` is one request's time in the encoder.
    Without `targets_are_required`, it is only a note that no layout meets them.
    """
    best = candidates[0]
    tokens_per_request = traffic.prompt_tokens + traffic.output_tokens
    report.tables["candidates"] = [_candidate_row(candidate, tokens_per_request) for candidate in candidates]
    report.tables["loads"] = [_trial_row(trial, tokens_per_request) for trial in trials]
    passed = [trial for trial in trials if trial.meets_targets]
    if not passed:
        finding = _no_layout_alarm(report, target, best, trials)
        if not targets_are_required:
            title = "No layout meets the default latency targets, so no service was sized"
            finding = finding.model_copy(update=dict(severity="note", title=title))
        report.findings.append(finding)
        return

    # The service is counted as copies of the simulated deployment, each at the highest rate that met the targets.
    trial = passed[-1]
    deployment = best.deployment()
    num_copies = demand / (trial.requests_per_second * tokens_per_request) if demand else 1.0
    worker_counts: dict[Role, int] = {}
    rows = []
    for role, group in deployment.items():
        worker_counts[role] = math.ceil(num_copies * group.num_workers)
        row = _worker_group_row(role, group.design, worker_counts[role], trial)
        rows.append(row | dict(limit=best.estimates[role].bottleneck))
    num_encoders = math.ceil(num_copies * trial.requests_per_second * encode_seconds / ENCODER_UTILIZATION)
    if num_encoders:
        worker_counts["encode"] = num_encoders
        empty_row: Row = dict.fromkeys(rows[0])
        rows.append(empty_row | dict(role="encode", workers=num_encoders, devices=num_encoders, limit="compute"))

    num_devices = sum(int(row["devices"] or 0) for row in rows)
    tokens_per_second = num_copies * trial.requests_per_second * tokens_per_request
    cost_per_million_tokens = None
    if device.price_per_hour:
        cost_per_million_tokens = device.price_per_hour * num_devices / (tokens_per_second * 3600) * 1e6
    ratio = ":".join(
        f"{worker_counts.get(role, 0) / worker_counts['decode']:.2g}" for role in ("encode", "prefill", "decode")
    )
    totals: Row = dict(
        devices=num_devices,
        tokens_per_second=tokens_per_second,
        reply_tokens_per_second=tokens_per_second * traffic.output_tokens / tokens_per_request,
        ratio=ratio,
        cost_a_million_tokens=cost_per_million_tokens,
    )
    report.tables = dict(plan=[totals], pools=rows) | report.tables

    largest_group = max(rows, key=lambda row: int(row["devices"] or 0))
    simulated_workers = " and ".join(f"{group.num_workers} {role}" for role, group in deployment.items())
    evidence = (
        f"The binding limit, for the {largest_group['role']} workers, is {largest_group['limit']}. "
        f"{simulated_workers} workers were simulated at {trial.requests_per_second:.3g} requests a second. "
        f"{_describe_latencies(trial)}"
    )
    if len(trials) > len(passed) and not trials[len(passed)].meets_targets:
        evidence += f" {_describe_failure(trials[len(passed)])}"
    if demand:
        num_clusters = _count_clusters(worker_counts)
        where = "a Ray cluster" if num_clusters == 1 else f"each of {num_clusters:,} Ray clusters"
        evidence += f" Start {where} first, and run the next command there."
    devices = "1 device serves" if num_devices == 1 else f"{num_devices:,} devices serve"
    title = f"Simulated: {devices} {units.number(tokens_per_second)} tokens a second"
    report.findings.append(
        Finding(
            severity="note",
            kind="plan",
            title=f"{title}, at E:P:D = {ratio}" if len(worker_counts) > 1 else title,
            evidence=evidence,
            limits=_describe_limits(report, trial.result.stride),
            next=_serve_command(target, deployment, worker_counts, is_one_node=not demand),
        )
    )


def add_single_request(report: Report, target: Target, design: WorkerDesign, traffic: TrafficSummary) -> None:
    """Add where one worker keeps its weights, and the speeds that a request gets from it alone."""
    placement = design.placement
    weights = placement.weights
    streaming = design.cost_model.streaming
    estimate = estimate_single_request(design, traffic)
    step_tokens = placement.step_limits.max_num_batched_tokens
    resident_bytes = bytes_in_memory(weights, 0) if streaming else weights.total_bytes
    cache_bytes = placement.weight_bytes - resident_bytes
    placement_row: Row = dict(
        weights=design.weight_format,
        resident_bytes=resident_bytes,
        on_disk_bytes=weights.record_bytes if streaming else 0,  # As they are read, in whole disk blocks.
        expert_cache_bytes=cache_bytes,
        cached_experts_share=placement.cached_fraction,
        context_tokens=placement.max_model_len,
        step_tokens=step_tokens,
        disk_bytes_per_second=streaming.disk_bandwidth if streaming else None,
    )
    speed_row: Row = dict(
        prefill_tokens_per_second=estimate.long_prefill_tokens_per_second,
        decode_tokens_per_second=1 / estimate.tpot_seconds,
        ttft_seconds=estimate.ttft_seconds,
        seconds=estimate.seconds,
        decode_limit=estimate.decode_bottleneck,
    )
    report.tables = dict(single_request=[speed_row], placement=[placement_row]) | report.tables

    evidence = f"A rank keeps {format_size(resident_bytes)} of {design.weight_format} weights in memory"
    limits = "This is a prediction from a cost model, for a request that runs alone and without drafts."
    if streaming:
        evidence += (
            f". It reads {format_size(weights.record_bytes)} of routed experts from disk at "
            f"{format_size(round(streaming.disk_bandwidth))}/s, and caches {placement.cached_fraction:.0%} of them "
            f"in {format_size(cache_bytes)}"
        )
        limits += " It assumes a warm expert cache, and a trained router, which often repeats its recent choices."
    else:
        evidence += ", which is all of them"
    evidence += (
        f". The context is {placement.max_model_len:,} tokens, and a step has up to {step_tokens:,}. "
        f"A request with {traffic.uncached_tokens:,.0f} new prompt tokens and {traffic.output_tokens:,.0f} reply "
        f"tokens takes {units.seconds(estimate.seconds)}, and has its first token after "
        f"{units.seconds(estimate.ttft_seconds)}."
    )
    if design.options.quantization != target.options.quantization:
        limits += f" It chose w4a8 for speed, which is less accurate than --quantization {target.options.quantization}."
    finding = Finding(
        severity="note",
        kind="plan",
        title=f"Predicted: one request decodes {units.number(1 / estimate.tpot_seconds)} tokens a second, "
        f"and a long prompt prefills at {units.number(estimate.long_prefill_tokens_per_second)}",
        evidence=evidence,
        limits=limits,
        next=replace(target.single_process, options=design.options).command("serve"),
    )
    report.findings.insert(0, finding)
    report.sort_findings()


def _no_layout_alarm(report: Report, target: Target, best: CandidateLayout, trials: Sequence[LoadTrial]) -> Finding:
    if trials:
        evidence = _describe_latencies(trials[0])
    else:
        evidence = f"Even a single request misses {best.estimates['decode'].bottleneck}."
    # The next command tries looser targets, however loose these were.
    looser_ttft = max(60, 10 * float(report.setup["slo_ttft_seconds"] or 0))
    looser_tpot = max(1, 10 * float(report.setup["slo_tpot_seconds"] or 0))
    return Finding(
        severity="alarm",
        kind="plan",
        title="No layout meets the targets on this device",
        evidence=evidence,
        limits=_describe_limits(report, stride=1),
        next=target.command("plan", "--slo-ttft", f"{looser_ttft:g}", "--slo-tpot", f"{looser_tpot:g}"),
    )


def _describe_limits(report: Report, stride: int) -> str:
    if report.setup["ops_are_timed_here"]:
        op_times = "were timed here on dummy inputs"
    else:
        op_times = "reach the profile's efficiencies"
    text = (
        f"This is a simulation: the real router, schedulers and caches over a cost model, whose ops {op_times}. "
        "It has no speculative decoding, no failures and no spare capacity, and its load is steady. "
        "Token counts include prompts, cached or not, and replies. "
        "A service larger than what was simulated is taken to be copies of it."
    )
    if stride > 1:
        text += f" One simulated step stands for {stride}, which makes first tokens a little late."
    return text


def _describe_latencies(trial: LoadTrial) -> str:
    metrics = trial.metrics
    ttft = units.cell("ttft_seconds", metrics["ttft_seconds"])
    ttft_p99 = units.cell("ttft_p99_seconds", metrics["ttft_p99_seconds"])
    text = f"The median request waits {ttft} for its first token (99th percentile {ttft_p99})"
    if metrics["tpot_seconds"] is not None:
        text += f", and then {units.seconds(metrics['tpot_seconds'])} a token"
    return (
        f"{text}. {trial.slo_attainment:.0%} meet both targets, "
        f"and {metrics['cached_share']:.0%} of prompt tokens come from caches."
    )


def _describe_failure(trial: LoadTrial) -> str:
    if trial.slo_attainment < MIN_SLO_ATTAINMENT:
        return f"At {trial.requests_per_second:.3g}, only {trial.slo_attainment:.0%} meet them."
    return f"At {trial.requests_per_second:.3g}, prefill workers are over {MAX_PREFILL_UTILIZATION:.0%} busy."


def _describe_parallelism(design: WorkerDesign) -> str:
    options = design.options
    text = f"{options.tensor_parallel_size} tensor"
    if options.context_parallel_size > 1:
        text += f" x {options.context_parallel_size} context"
    if options.layer_split:
        text += ", Layer Split"
    return text


def _worker_group_row(role: Role, design: WorkerDesign, num_workers: int, trial: LoadTrial) -> Row:
    return dict(
        role=role,
        workers=num_workers,
        ranks=_describe_parallelism(design),
        devices=num_workers * design.options.ranks,
        runtime_bytes=design.runtime_bytes,
        weight_bytes=design.placement.weight_bytes,
        scratch_bytes=design.placement.scratch_bytes + design.placement.reserved_bytes,
        state_bytes=design.placement.num_blocks * design.layout.block_bytes,
        peak_bytes=design.peak_bytes(trial.result.max_touched_blocks[role]),
        busy_share=trial.utilization[role],
    )


def _candidate_row(candidate: CandidateLayout, tokens_per_request: float) -> Row:
    prefill = candidate.estimates.get("prefill")
    decode = candidate.estimates["decode"]
    options = decode.design.options
    return dict(
        prefill=_describe_parallelism(prefill.design) if prefill else "in decode",
        decode=_describe_parallelism(decode.design),
        weights=decode.design.weight_format,
        cache=options.dtype if options.kv_cache_dtype == "auto" else options.kv_cache_dtype,
        device_tokens_per_second=tokens_per_request / candidate.device_seconds_per_request,
        decode_limit=decode.bottleneck,
    )


def _trial_row(trial: LoadTrial, tokens_per_request: float) -> Row:
    row: Row = dict(
        requests_per_second=trial.requests_per_second,
        tokens_per_second=trial.requests_per_second * tokens_per_request,
    )
    for column in ("ttft_seconds", "ttft_p99_seconds", "tpot_seconds", "tpot_p99_seconds"):
        row[column] = trial.metrics[column]
    return row | dict(good_share=trial.slo_attainment, holds=trial.meets_targets)


def _count_clusters(worker_counts: Mapping[Role, int]) -> int:
    """A service with more workers than one cluster allows is divided among several."""
    return math.ceil(max(worker_counts.values()) / MAX_WORKERS)


def _serve_command(target: Target, deployment: Deployment, worker_counts: Mapping[Role, int], is_one_node: bool) -> str:
    num_clusters = _count_clusters(worker_counts)
    disagg_flags = {str(role): math.ceil(count / num_clusters) for role, count in worker_counts.items()}
    # The model flags describe the prefill workers, if there are any. Decode workers can override only their TP size.
    options = deployment.get("prefill", deployment["decode"]).design.options
    decode_tensor_size = deployment["decode"].design.options.tensor_parallel_size
    if decode_tensor_size != options.tensor_parallel_size:
        disagg_flags["decode_tensor_parallel_size"] = decode_tensor_size
    if is_one_node and disagg_flags == {"decode": 1}:
        disagg_flags = {}  # The server's own process is that worker.
    service = replace(target, options=options, disagg=DisaggConfig.model_validate(disagg_flags))
    return service.command("serve") if is_one_node else service.command("serve", "--ray-address", "auto")
