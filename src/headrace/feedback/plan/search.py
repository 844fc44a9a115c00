"""Chooses the formats, the ranks of each role and their ratio, and finds the load at which the targets still hold."""

import logging
import math
from collections.abc import Iterator, Set
from dataclasses import dataclass
from fractions import Fraction
from itertools import product

from headrace.core.disagg import Role
from headrace.core.errors import LoadError
from headrace.core.options import MAX_CONTEXT_RANKS, Options
from headrace.feedback.bench.load import summarize_timings
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.design import WorkerDesigner
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.estimates import Estimate, decoding, prefilling
from headrace.feedback.plan.simulation import Deployment, Simulation, SimulationResult
from headrace.feedback.plan.traffic import Traffic, TrafficSummary

log = logging.getLogger(__name__)

GOOD_SHARE = 0.9  # of requests, that must meet both targets
MOST_BUSY = 0.9  # for prefill workers: a short run hides a queue that grows slowly
WORTH_IT = 1.05  # what an 8-bit cache, or a split, must gain
MOST_WORKERS = 12  # in the cell that is simulated
TRIALS, FIRST_LOAD, WIDEST_JUMP = 4, 0.7, 1.6  # the second is a share of the estimate


@dataclass(frozen=True)
class Candidate:
    pools: dict[Role, Estimate]  # without prefill workers, replicas

    @property
    def devices_a_request(self) -> float:
        """For each request a second."""
        return sum(1 / own.per_device if own.per_device else math.inf for own in self.pools.values())

    @property
    def score(self) -> float:
        is_narrow = self.pools["decode"].design.options.kv_cache_dtype == "int8"
        return self.devices_a_request * WORTH_IT ** (is_narrow + ("prefill" in self.pools))

    def cell(self) -> Deployment:
        """The fewest workers in about the right ratio."""
        decode = self.pools["decode"]
        if not (prefill := self.pools.get("prefill")):
            return {"decode": (decode.design, 2)}

        def waste(sizes: tuple[int, int]) -> float:
            served = min(sizes[0] * prefill.requests_per_second * MOST_BUSY, sizes[1] * decode.requests_per_second)
            devices = sizes[0] * prefill.design.options.ranks + sizes[1] * decode.design.options.ranks
            return devices / served * (1 + sum(sizes) / 200)

        sizes = min(((p, d) for p in range(1, MOST_WORKERS) for d in range(1, MOST_WORKERS - p + 1)), key=waste)
        return {"prefill": (prefill.design, sizes[0]), "decode": (decode.design, sizes[1])}


@dataclass(frozen=True)
class Trial:
    requests_per_second: float
    outcome: SimulationResult
    figures: dict[str, float | None]
    good_share: float
    busy: dict[Role, float]

    @property
    def holds(self) -> bool:
        return self.good_share >= GOOD_SHARE and self.busy.get("prefill", 0) <= MOST_BUSY


def candidates(
    designer: WorkerDesigner,
    options: Options,
    given: Set[str],
    device: DeviceProfile,
    mean: TrafficSummary,
    workload: Workload,
) -> list[Candidate]:
    """The best first. The fields of `options` that are `given` are kept."""
    found, refusal = [], LoadError(f"a node of {device.per_node} devices cannot hold so many ranks")
    may_narrow = "kv_cache_dtype" not in given and designer.config.supports_int8_kv_cache
    for formats in [options.kv_cache_dtype, "int8"] if may_narrow else [options.kv_cache_dtype]:
        designs = []
        for each in _layouts(designer, options.model_copy(update={"kv_cache_dtype": formats}), given, device):
            try:
                designs.append(designer.design(each, mean.longest, hands_over=True))
            except LoadError as error:
                refusal = error
        plain = [design for design in designs if design.options.context_parallel_size == 1] or designs
        found += [Candidate({"decode": decoding(own, mean, workload.slo_tpot, with_prompts=True)}) for own in plain]
        streams = [decoding(own, mean, workload.slo_tpot, with_prompts=False) for own in plain]
        for own in designs if mean.reply > 1 else ():
            best = max(streams, key=lambda estimate: estimate.per_device)
            found.append(Candidate({"prefill": prefilling(own, mean), "decode": best}))
    if not found:
        raise refusal
    return sorted(found, key=lambda candidate: candidate.score)


def trials(candidate: Candidate, device: DeviceProfile, traffic: Traffic, workload: Workload) -> list[Trial]:
    """At a few loads, which close in on the highest that holds."""
    cell, done = candidate.cell(), list[Trial]()
    rate = FIRST_LOAD * min(size * candidate.pools[role].requests_per_second for role, (_, size) in cell.items())
    most, turns = rate / FIRST_LOAD, sum(map(len, traffic.turns)) / len(traffic.turns)
    for _ in range(TRIALS):
        log.info("Simulating %.3g requests a second", rate)
        paced = workload.model_copy(update=dict(request_rate=rate / turns, concurrency=None))
        done.append(judge(Simulation(cell, device, traffic, paced).run(), paced, rate))
        low = max((trial.requests_per_second for trial in done if trial.holds), default=0)
        high = min((trial.requests_per_second for trial in done if not trial.holds), default=most)
        rate = math.sqrt(low * high) if low else high / WIDEST_JUMP ** len(done)
    return sorted(done, key=lambda trial: trial.requests_per_second)


def judge(outcome: SimulationResult, workload: Workload, rate: float | None = None) -> Trial:
    """With a `rate`, busy time is set against the time in which the requests arrived."""
    timings, figures = outcome.timings, summarize_timings(outcome.timings, workload)
    seconds = float(figures["seconds"] or 0)
    good = float(figures["goodput_per_second"] or 0) * seconds / len(timings)
    span = len(timings) / rate if rate else seconds
    busy = {role: min(1.0, own / span) for role, own in outcome.busy_seconds.items()}
    return Trial(rate or len(timings) / seconds, outcome, figures, good, busy)


def _layouts(designer: WorkerDesigner, options: Options, given: Set[str], device: DeviceProfile) -> Iterator[Options]:
    """The three smallest tensor sizes that could hold the weights; and for prompts, twice as many ranks."""
    least = Fraction(designer.outline(options.on_one_rank).weight_bytes, options.memory or device.memory)
    sizes = [size for size in range(1, device.per_node + 1) if device.per_node % size == 0]
    tensors = [size for size in sizes if size >= least][:3] or sizes[-1:]
    tensors = [options.tensor_parallel_size] if "tensor_parallel_size" in given else tensors
    contexts = [options.context_parallel_size] if "context_parallel_size" in given else [1, 2]
    for tensor, context in product(tensors, contexts):
        split = options.layer_split if "layer_split" in given else context > 1
        if tensor * context <= device.per_node and context <= MAX_CONTEXT_RANKS:
            ranks = dict(tensor_parallel_size=tensor, context_parallel_size=context)
            yield options.model_copy(update=ranks | dict(layer_split=split and tensor * context > 1))
