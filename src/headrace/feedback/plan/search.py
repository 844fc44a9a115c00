"""The planner's search.

It ranks layouts by estimate: the KV cache format, each role's parallelism, and whether to disaggregate prefill from
decode. Only if no layout holds all the weights in memory does it try experts on disk, and 4-bit weights. It then
simulates the best layout, to find the highest request rate that meets the latency targets.
"""

import logging
import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product

from headrace.core.disagg import Role
from headrace.core.errors import LoadError
from headrace.core.options import MAX_CONTEXT_RANKS, Options
from headrace.feedback.bench.load import RoundMetrics, summarize_timings
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.design import WorkerDesign, WorkerDesigner
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.estimates import (
    ThroughputEstimate,
    estimate_decode,
    estimate_prefill,
    estimate_single_request,
)
from headrace.feedback.plan.simulation import Deployment, Simulation, SimulationResult, WorkerGroup
from headrace.feedback.plan.traffic import Traffic, TrafficSummary

log = logging.getLogger(__name__)

MIN_SLO_ATTAINMENT = 0.9  # The fraction of requests that must meet both latency targets.
MAX_PREFILL_UTILIZATION = 0.9  # Busier prefill workers may have a queue that grows too slowly for a short run to show.
COMPLEXITY_PENALTY = 1.05  # An 8-bit KV cache, or disaggregation, must gain this factor to be chosen.
MAX_SIMULATED_WORKERS = 12
NUM_TRIALS = 4
FIRST_TRIAL_LOAD = 0.7  # The first trial's request rate, as a fraction of the estimated maximum.
BACKOFF_FACTOR = 1.6  # Until a trial meets the targets, the rate is divided by growing powers of this.


@dataclass(frozen=True)
class CandidateLayout:
    # One estimate for each role. Without "prefill", the decode workers are replicas that also do their own prefill.
    estimates: dict[Role, ThroughputEstimate]
    max_devices: float = math.inf  # The most that its deployment may use.

    @property
    def min_devices(self) -> int:
        return sum(estimate.design.options.ranks for estimate in self.estimates.values())

    @property
    def device_seconds_per_request(self) -> float:
        rates = [estimate.requests_per_device_second for estimate in self.estimates.values()]
        return sum(1 / rate if rate else math.inf for rate in rates)

    @property
    def cost(self) -> float:
        """The figure that layouts are ranked by. It is infinite if the layout cannot meet the TPOT target."""
        return self.device_seconds_per_request * self.complexity_penalty

    @property
    def complexity_penalty(self) -> float:
        penalty = 1.0
        if self.estimates["decode"].design.options.kv_cache_dtype == "int8":
            penalty *= COMPLEXITY_PENALTY
        if "prefill" in self.estimates:
            penalty *= COMPLEXITY_PENALTY
        return penalty

    def deployment(self) -> Deployment:
        """Return a small deployment to simulate, in which prefill and decode have about the same capacity."""
        decode = self.estimates["decode"]
        prefill = self.estimates.get("prefill")
        if prefill is None:
            num_replicas = 2 if self.max_devices == math.inf else int(self.max_devices) // self.min_devices
            return {"decode": WorkerGroup(decode.design, num_workers=min(num_replicas, MAX_SIMULATED_WORKERS))}

        def count_devices(worker_counts: tuple[int, int]) -> int:
            num_prefill, num_decode = worker_counts
            return num_prefill * prefill.design.options.ranks + num_decode * decode.design.options.ranks

        def cost(worker_counts: tuple[int, int]) -> float:
            num_prefill, num_decode = worker_counts
            prefill_rate = num_prefill * prefill.requests_per_second * MAX_PREFILL_UTILIZATION
            decode_rate = num_decode * decode.requests_per_second
            size_penalty = 1 + (num_prefill + num_decode) / 200  # Fewer workers are quicker to simulate.
            return count_devices(worker_counts) / min(prefill_rate, decode_rate) * size_penalty

        sizes = range(1, MAX_SIMULATED_WORKERS)
        allowed_counts = [
            counts
            for counts in product(sizes, sizes)
            if sum(counts) <= MAX_SIMULATED_WORKERS and count_devices(counts) <= self.max_devices
        ]
        num_prefill, num_decode = min(allowed_counts, key=cost)
        return {"prefill": WorkerGroup(prefill.design, num_prefill), "decode": WorkerGroup(decode.design, num_decode)}


@dataclass(frozen=True)
class LoadTrial:
    """One simulation of a deployment at one request rate."""

    requests_per_second: float
    result: SimulationResult
    metrics: RoundMetrics
    slo_attainment: float  # The fraction of requests that met both latency targets.
    utilization: dict[Role, float]  # The fraction of the time for which a role's average worker was busy.

    @property
    def meets_targets(self) -> bool:
        prefill_keeps_up = self.utilization.get("prefill", 0) <= MAX_PREFILL_UTILIZATION
        return self.slo_attainment >= MIN_SLO_ATTAINMENT and prefill_keeps_up


def rank_candidates(
    designer: WorkerDesigner,
    options: Options,
    fixed_options: Set[str],
    device: DeviceProfile,
    traffic: TrafficSummary,
    workload: Workload,
    max_devices: float,
) -> list[CandidateLayout]:
    """Return the layouts that fit the device, the best first. The options named in `fixed_options` are not varied."""
    kv_cache_dtypes = [options.kv_cache_dtype]
    if "kv_cache_dtype" not in fixed_options and designer.config.supports_int8_kv_cache:
        kv_cache_dtypes.append("int8")
    errors = [LoadError(f"a node of {device.per_node} devices cannot hold so many ranks")]

    def candidates_for(quantization: str, may_stream: bool) -> list[CandidateLayout]:
        candidates = []
        for kv_cache_dtype in kv_cache_dtypes:
            with_formats = options.model_copy(update=dict(quantization=quantization, kv_cache_dtype=kv_cache_dtype))
            designs = []
            for each in _parallel_configs(designer, with_formats, fixed_options, device):
                # A service puts as many workers on a node as it has room for.
                ranks_per_disk = device.per_node // each.ranks * each.ranks if may_stream else None
                try:
                    designs.append(
                        designer.design(each, traffic.max_length, transfers_kv=True, ranks_per_disk=ranks_per_disk)
                    )
                except LoadError as error:
                    errors.append(error)
            candidates += _candidates_from_designs(designs, traffic, workload.slo_tpot)
        return [replace(each, max_devices=max_devices) for each in candidates if each.min_devices <= max_devices]

    def cost_then_latency(candidate: CandidateLayout) -> tuple[float, float]:
        """Among layouts that miss the TPOT target, the best is the one that serves a single request soonest."""
        seconds = estimate_single_request(candidate.estimates["decode"].design, traffic).seconds
        return candidate.cost, seconds * candidate.complexity_penalty

    resident = candidates_for(options.quantization, may_stream=False)
    if resident:
        return sorted(resident, key=lambda candidate: candidate.cost)
    if not designer.can_stream:
        raise errors[-1]

    candidates = candidates_for(options.quantization, may_stream=True)
    if "quantization" not in fixed_options and options.quantization != "w4a8" and not designer.is_gguf:
        candidates += candidates_for("w4a8", may_stream=True)
    if not candidates:
        raise errors[-1]
    return sorted(candidates, key=cost_then_latency)


def _candidates_from_designs(
    designs: list[WorkerDesign], traffic: TrafficSummary, slo_tpot: float
) -> list[CandidateLayout]:
    """Return each design as a replica, and each as a prefill worker paired with the best decode worker."""
    # Context parallelism speeds up only prefill, so a worker that decodes uses it only if it has to.
    decode_designs = [design for design in designs if design.options.context_parallel_size == 1] or designs
    candidates = [
        CandidateLayout({"decode": estimate_decode(design, traffic, slo_tpot, with_prefill=True)})
        for design in decode_designs
    ]
    if designs and traffic.output_tokens > 1:
        decode_estimates = [estimate_decode(design, traffic, slo_tpot, with_prefill=False) for design in decode_designs]
        best_decode = max(decode_estimates, key=lambda estimate: estimate.requests_per_device_second)
        for design in designs:
            candidates.append(CandidateLayout({"prefill": estimate_prefill(design, traffic), "decode": best_decode}))
    return candidates


def _parallel_configs(
    designer: WorkerDesigner, options: Options, fixed_options: Set[str], device: DeviceProfile
) -> Iterator[Options]:
    """Yield the three smallest tensor-parallel sizes that could hold the weights, each with 1 and 2 context ranks."""
    min_ranks = Fraction(designer.outline(options.on_one_rank).weight_bytes, options.memory or device.memory)
    if "tensor_parallel_size" in fixed_options:
        tensor_sizes = [options.tensor_parallel_size]
    else:
        divisors = [size for size in range(1, device.per_node + 1) if device.per_node % size == 0]
        tensor_sizes = [size for size in divisors if size >= min_ranks][:3] or [device.per_node]
    context_sizes = [options.context_parallel_size] if "context_parallel_size" in fixed_options else [1, 2]

    for tensor_size, context_size in product(tensor_sizes, context_sizes):
        num_ranks = tensor_size * context_size
        if num_ranks > device.per_node or context_size > MAX_CONTEXT_RANKS:
            continue
        layer_split = options.layer_split if "layer_split" in fixed_options else context_size > 1
        yield options.model_copy(
            update=dict(
                tensor_parallel_size=tensor_size,
                context_parallel_size=context_size,
                layer_split=layer_split and num_ranks > 1,
            )
        )


def search_request_rate(
    candidate: CandidateLayout, device: DeviceProfile, traffic: Traffic, workload: Workload
) -> list[LoadTrial]:
    """Bisect for the highest request rate that meets the targets, and return the trials in order of their rates."""
    deployment = candidate.deployment()
    estimated_max_rate = min(
        group.num_workers * candidate.estimates[role].requests_per_second for role, group in deployment.items()
    )
    turns_per_conversation = traffic.num_requests / len(traffic.turns)
    rate = FIRST_TRIAL_LOAD * estimated_max_rate
    trials: list[LoadTrial] = []
    for _ in range(NUM_TRIALS):
        log.info("Simulating %.3g requests a second", rate)
        # A workload's `request_rate` counts conversations.
        open_loop = workload.model_copy(update=dict(request_rate=rate / turns_per_conversation, concurrency=None))
        result = Simulation(deployment, device, traffic, open_loop).run()
        trials.append(summarize_trial(result, open_loop, rate))

        passed = [trial.requests_per_second for trial in trials if trial.meets_targets]
        failed = [trial.requests_per_second for trial in trials if not trial.meets_targets]
        upper = min(failed, default=estimated_max_rate)
        rate = math.sqrt(max(passed) * upper) if passed else upper / BACKOFF_FACTOR ** len(trials)
    return sorted(trials, key=lambda trial: trial.requests_per_second)


def summarize_trial(result: SimulationResult, workload: Workload, rate: float | None = None) -> LoadTrial:
    """With a request `rate`, utilisation is over the period in which the requests arrived, and not the whole run."""
    num_requests = len(result.timings)
    metrics = summarize_timings(result.timings, workload)
    seconds = float(metrics["seconds"] or 0)
    period = num_requests / rate if rate else seconds
    return LoadTrial(
        requests_per_second=rate or num_requests / seconds,
        result=result,
        metrics=metrics,
        slo_attainment=float(metrics["goodput_per_second"] or 0) * seconds / num_requests,
        utilization={role: min(1.0, busy_seconds / period) for role, busy_seconds in result.busy_seconds.items()},
    )
