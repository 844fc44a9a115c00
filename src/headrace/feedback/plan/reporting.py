"""A plan as a report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from headrace.core.disagg import MAX_WORKERS, DisaggConfig, Role
from headrace.core.sizes import format_size
from headrace.feedback import units
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.design import WorkerDesign
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.search import GOOD_SHARE, MOST_BUSY, Candidate, Trial
from headrace.feedback.plan.simulation import Deployment
from headrace.feedback.plan.traffic import TrafficSummary
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.target import Target

ENCODER_BUSY = 0.7  # that encode workers are sized for


def opening(
    target: Target, device: DeviceProfile, mean: TrafficSummary, workload: Workload, is_measured: bool
) -> Report:
    report = Report(command="plan", target=str(target))
    report.setup = dict(simulated=True, ops_are_timed_here=is_measured, device=device.name)
    shown = device.model_dump(exclude={"version", "name", "memory"}, exclude_none=True)
    report.setup |= dict(memory_bytes=device.memory) | {_with_unit(name): value for name, value in shown.items()}
    report.setup |= dict(prompt_tokens=mean.prompt, fresh_tokens=mean.fresh, reply_tokens=mean.reply)
    report.setup |= dict(slo_ttft_seconds=workload.slo_ttft, slo_tpot_seconds=workload.slo_tpot)
    return report


def prediction(report: Report, target: Target, cell: Deployment, trial: Trial) -> None:
    report.tables["pools"] = [_pool_row(role, design, size, trial) for role, (design, size) in cell.items()]
    report.tables["load"] = [{"variant": "simulated", **trial.figures}]
    rate, most = (
        units.cell("", trial.figures["tokens_per_second"]),
        max(int(r["peak_bytes"] or 0) for r in report.tables["pools"]),
    )
    title = f"Simulated: {rate} reply tokens a second, in at most {format_size(most)} a rank"
    report.findings.append(_finding(report, title, _latencies(trial), target.command("bench"), trial))


def sizing(
    report: Report, target: Target, device: DeviceProfile, ranked: Sequence[Candidate], trials: Sequence[Trial], mean: TrafficSummary,
    demand: float | None, image_seconds: float,
) -> None:  # fmt: skip
    best, tokens = ranked[0], mean.prompt + mean.reply
    report.tables["candidates"] = [_candidate_row(candidate, tokens) for candidate in ranked]
    report.tables["loads"] = [_load_row(trial, tokens) for trial in trials]
    if not (good := [trial for trial in trials if trial.holds]):
        evidence = _latencies(trials[0]) if trials else f"Even one stream misses {best.pools['decode'].limit}."
        finding = _finding(report, "No layout meets the targets on this device", evidence, "", None)
        looser = target.command("plan", "--slo-ttft", 60, "--slo-tpot", 1)
        report.findings.append(finding.model_copy(update=dict(severity="alarm", next=looser)))
        return
    trial, cell = good[-1], best.cell()
    cells = demand / (trial.requests_per_second * tokens) if demand else 1.0
    counts: dict[Role, int] = {role: math.ceil(cells * size) for role, (_, size) in cell.items()}
    rows = [_pool_row(r, d, counts[r], trial) | dict(limit=best.pools[r].limit) for r, (d, _) in cell.items()]
    if encoders := math.ceil(cells * trial.requests_per_second * image_seconds / ENCODER_BUSY):
        counts["encode"] = encoders
        rows.append(dict.fromkeys(rows[0]) | dict(role="encode", workers=encoders, devices=encoders, limit="compute"))
    devices, served = sum(int(row["devices"] or 0) for row in rows), cells * trial.requests_per_second * tokens
    cost = device.price_per_hour and device.price_per_hour * devices / (served * 3600) * 1e6
    binding = max(rows, key=lambda row: int(row["devices"] or 0))
    ratio = ":".join(f"{counts.get(role, 0) / counts['decode']:.2g}" for role in ("encode", "prefill", "decode"))
    totals: Row = dict(devices=devices, tokens_per_second=served, reply_tokens_per_second=served * mean.reply / tokens)
    report.tables = dict(plan=[totals | dict(ratio=ratio, cost_a_million_tokens=cost)], pools=rows) | report.tables
    title = f"Simulated: {devices:,} devices serve {units.number(served)} tokens a second, at E:P:D = {ratio}"
    evidence = f"The binding limit is the {binding['role']} workers' {binding['limit']}. "
    evidence += f"{' and '.join(f'{size} {role}' for role, (_, size) in cell.items())} workers were simulated at "
    evidence += f"{trial.requests_per_second:.3g} requests a second. {_latencies(trial)}"
    evidence += "".join(_why_no_higher(each) for each in trials[len(good) : len(good) + 1] if not each.holds)
    report.findings.append(_finding(report, title, evidence, _serve_command(target, cell, counts), trial))


def _finding(report: Report, title: str, evidence: str, command: str, trial: Trial | None) -> Finding:
    source = (
        "were timed here on made-up values"
        if report.setup["ops_are_timed_here"]
        else "reach the profile's efficiencies"
    )
    limits = f"This is a simulation: the real router, schedulers and caches over a cost model, whose ops {source}. "
    limits += (
        "It has no drafts, no failures and no spare capacity, and its load is steady. Tokens are those of prompts, "
    )
    limits += "cached or not, and of replies. A service larger than what was simulated is taken to be copies of it."
    if trial and trial.outcome.stride > 1:
        limits += f" One simulated step stands for {trial.outcome.stride}, which makes first tokens a little late."
    return Finding(severity="note", kind="plan", title=title, evidence=evidence, limits=limits, next=command)


def _latencies(trial: Trial) -> str:
    ttft, worst, tpot = (
        units.cell(name, trial.figures[name]) for name in ("ttft_seconds", "ttft_p99_seconds", "tpot_seconds")
    )
    pace = f", and then {tpot} a token" * bool(tpot)
    return (
        f"The median request waits {ttft} for its first token (99th percentile {worst}){pace}. {trial.good_share:.0%} "
        f"meet both targets, and {trial.figures['cached_share']:.0%} of prompt tokens come from caches."
    )


def _why_no_higher(trial: Trial) -> str:
    if trial.good_share < GOOD_SHARE:
        return f" At {trial.requests_per_second:.3g}, only {trial.good_share:.0%} meet them."
    return f" At {trial.requests_per_second:.3g}, prefill workers are over {MOST_BUSY:.0%} busy."


def _ranks(design: WorkerDesign) -> str:
    own = design.options
    context = f" x {own.context_parallel_size} context" * (own.context_parallel_size > 1)
    return f"{own.tensor_parallel_size} tensor{context}{', Layer Split' * own.layer_split}"


def _pool_row(role: Role, design: WorkerDesign, workers: int, trial: Trial) -> Row:
    row: Row = dict(role=role, workers=workers, ranks=_ranks(design), devices=workers * design.options.ranks)
    row |= dict(runtime_bytes=design.runtime_bytes, weight_bytes=design.weight_bytes)
    row |= dict(scratch_bytes=design.scratch_bytes + design.reserved_bytes)
    row |= dict(state_bytes=design.blocks * design.layout.block_bytes)
    return row | dict(peak_bytes=design.bytes_with(trial.outcome.most_blocks[role]), busy_share=trial.busy[role])


def _candidate_row(candidate: Candidate, tokens: float) -> Row:
    prefill, decode = candidate.pools.get("prefill"), candidate.pools["decode"]
    cache = decode.design.options.kv_cache_dtype
    row: Row = dict(prefill=_ranks(prefill.design) if prefill else "in decode", decode=_ranks(decode.design))
    row |= dict(cache=decode.design.options.dtype if cache == "auto" else cache)
    return row | dict(device_tokens_per_second=tokens / candidate.devices_a_request, decode_limit=decode.limit)


def _load_row(trial: Trial, tokens: float) -> Row:
    row: Row = dict(requests_per_second=trial.requests_per_second, tokens_per_second=trial.requests_per_second * tokens)
    row |= {
        name: trial.figures[name] for name in ("ttft_seconds", "ttft_p99_seconds", "tpot_seconds", "tpot_p99_seconds")
    }
    return row | dict(good_share=trial.good_share, holds=trial.holds)


def _serve_command(target: Target, cell: Deployment, counts: Mapping[Role, int]) -> str:
    """For one of as many services as it takes."""
    services = math.ceil(max(counts.values()) / MAX_WORKERS)
    options, decode = cell.get("prefill", cell["decode"])[0].options, cell["decode"][0].options.tensor_parallel_size
    sizes = {str(role): math.ceil(count / services) for role, count in counts.items()}
    own = {"decode_tensor_parallel_size": decode} if decode != options.tensor_parallel_size else {}
    command = replace(target, options=options, disagg=DisaggConfig.model_validate(sizes | own)).command(
        "serve", "--ray-address", "auto"
    )
    return command + f"  # on each of {services} clusters" * (services > 1)


def _with_unit(name: str) -> str:
    return name.replace("bandwidth", "bytes_per_second")
