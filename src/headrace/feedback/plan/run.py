"""The entry point of `headrace plan`, which either searches for a layout or simulates the given flags."""

import contextlib
import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from headrace.core.disagg import Role
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan import reporting, search
from headrace.feedback.plan.design import WorkerDesigner
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.disk import measure_bandwidth_for
from headrace.feedback.plan.runtime import measure_runtime_bytes
from headrace.feedback.plan.simulation import Deployment, Simulation, WorkerGroup
from headrace.feedback.plan.timings import MeasuredOps
from headrace.feedback.plan.traffic import Traffic, parse_demand
from headrace.feedback.report import Report
from headrace.feedback.target import Target
from headrace.ops.backends import can_stream_experts, open_backend
from headrace.service.model_files import find_model
from headrace.weights.folder import ModelFolder

DEFAULT_SEARCH_REQUESTS = 400  # The requests in each simulation of a search, unless --requests is given.


@dataclass(frozen=True)
class PlanRequest:
    """The flags that only `plan` has."""

    profile: Path | None = None
    demand: str | None = None
    image_tokens: int = 0  # The mean number of image tokens in a request.
    as_given: bool = False
    fixed_options: Set[str] = frozenset()  # The names of the options that the user set, which a search must keep.


def plan(target: Target, workload: Workload, request: PlanRequest) -> Report:
    options = target.options
    target = target.with_workload(workload).repeating(
        "plan", profile=request.profile, demand=request.demand, picture_tokens=request.image_tokens or None
    )
    if options.pipeline_parallel_size > 1:
        raise LoadError(
            "plan estimates a pipeline only with --machines FILE, which says what each stage's machine has; it cannot "
            "simulate one under load or as a worker"
        )
    target.disagg.check_with(options)
    demand = parse_demand(request.demand) if request.demand else None
    as_given = request.as_given or target.disagg.is_enabled
    if as_given and (demand or request.image_tokens):
        raise LoadError("--demand and --picture-tokens size a service, so they do not go with --as-given or --decode")
    profile = DeviceProfile.read(request.profile) if request.profile else None
    folder = find_model(target.name, target.options.revision)
    min_requests = None if as_given else workload.requests or DEFAULT_SEARCH_REQUESTS
    traffic = Traffic(workload.conversations(), min_requests)
    summary = traffic.summarize(options.prefix_cache)

    measured_ops = None
    runtime_bytes = 0
    if profile:
        device = profile
    else:
        runtime_bytes = measure_runtime_bytes(folder)
        rank_options = options.model_copy(update={"threads": _threads_per_rank(target)})
        device = DeviceProfile.measure(rank_options)
        measured_ops = MeasuredOps(open_backend(rank_options, 0), device.machine, round(summary.decode_context))
    designer = WorkerDesigner(folder, device, measured_ops, runtime_bytes, _disk_bandwidth(options, profile, folder))
    report = reporting.new_report(target, device, summary, workload, ops_are_measured=measured_ops is not None)

    if as_given:
        # Without a profile, all the workers run on this machine.
        ranks_per_disk = _total_ranks(target)
        if profile:
            ranks_per_disk = min(ranks_per_disk, max(profile.per_node, options.ranks))
        with _hint_at_disk(profile, options, designer):
            deployment = _given_deployment(target, designer, summary.max_length, ranks_per_disk)
        result = Simulation(deployment, device, traffic, workload).run()
        reporting.add_prediction(report, target, deployment, search.summarize_trial(result, workload))
        design = deployment["decode"].design
        if not target.disagg.is_enabled and (design.is_streaming or device.disk_bandwidth):
            reporting.add_single_request(report, target, design, summary)
        return report

    encode_seconds = request.image_tokens * (designer.seconds_per_image_token(options) or 0)
    if request.image_tokens and not encode_seconds:
        raise LoadError("--picture-tokens needs a model that takes images")
    max_devices = math.inf if demand else device.per_node  # Only a demand asks for more machines than one.
    with _hint_at_disk(profile, options, designer):
        candidates = search.rank_candidates(
            designer, options, request.fixed_options, device, summary, workload, max_devices
        )
    best = candidates[0].estimates["decode"].design
    # The owner of a workstation may only want to know its speed, which is often far from the default targets.
    is_workstation = best.is_streaming or best.options.quantization != options.quantization or device.disk_bandwidth
    has_own_targets = bool(demand or {"slo_ttft", "slo_tpot"} & workload.model_fields_set)
    trials = []
    if candidates[0].cost < math.inf:
        trials = search.search_request_rate(candidates[0], device, traffic, workload)
    reporting.add_sizing(
        report,
        target=target,
        device=device,
        candidates=candidates,
        trials=trials,
        traffic=summary,
        demand=demand,
        encode_seconds=encode_seconds,
        targets_are_required=has_own_targets or not is_workstation,
    )
    if is_workstation:
        alone = designer.design(best.options, summary.max_length, transfers_kv=False, ranks_per_disk=best.options.ranks)
        reporting.add_single_request(report, target, alone, summary)
    return report


def _disk_bandwidth(options: Options, profile: DeviceProfile | None, folder: ModelFolder) -> Callable[[], float] | None:
    """Return a function that gives the disk's bandwidth, or None if experts cannot be streamed on this device."""
    if options.device != "cpu" or (profile and not profile.disk_bandwidth):
        return None
    if not can_stream_experts(open_backend(options.on_one_rank.model_copy(update=dict(threads=1)), 0)):
        return None
    if profile and profile.disk_bandwidth:
        return partial(float, profile.disk_bandwidth)
    return cache(partial(measure_bandwidth_for, folder))


@contextlib.contextmanager
def _hint_at_disk(profile: DeviceProfile | None, options: Options, designer: WorkerDesigner) -> Iterator[None]:
    """Tell the user of a profile without a disk that a mixture of experts which does not fit could be streamed."""
    try:
        yield
    except LoadError as error:
        lacks_disk = profile and not profile.disk_bandwidth and options.device == "cpu"
        if lacks_disk and "does not fit" in str(error) and designer.config.active_expert_fraction < 1:
            hint = "If the device is a CPU, add disk_bandwidth to its profile, and experts are read from disk"
            raise LoadError(f"{error}. {hint}") from error
        raise


def _total_ranks(target: Target) -> int:
    options = target.options
    disagg = target.disagg
    num_ranks = sum(disagg.count(role).minimum * disagg.ranks_for_role(role, options) for role in ("prefill", "decode"))
    return max(num_ranks, options.ranks)


def _threads_per_rank(target: Target) -> int:
    """Return the threads that each rank would get if the whole deployment ran on this machine."""
    return target.options.threads or max(1, usable_threads() // _total_ranks(target))


def _given_deployment(
    target: Target, designer: WorkerDesigner, max_request_length: int, ranks_per_disk: int
) -> Deployment:
    """Return the workers that `serve` would start for the target's flags."""
    disagg = target.disagg
    roles: list[Role] = ["prefill", "decode"] if disagg.prefill.minimum else ["decode"]
    deployment = {}
    for role in roles:
        options = disagg.options_for_role(role, target.options)
        design = designer.design(options, max_request_length, disagg.is_enabled, ranks_per_disk)
        deployment[role] = WorkerGroup(design, num_workers=disagg.count(role).minimum or 1)
    return deployment
