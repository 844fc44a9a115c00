"""Closed-form upper bounds on a worker's throughput under a steady flow of average requests.

They rank the candidate designs quickly. Only the best design is then simulated.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from headrace.feedback.plan.cost_model import SecondsByCause
from headrace.feedback.plan.design import WorkerDesign
from headrace.feedback.plan.traffic import TrafficSummary


@dataclass(frozen=True)
class ThroughputEstimate:
    design: WorkerDesign
    requests_per_second: float  # For one worker. It is 0 if even a single request misses the TPOT target.
    bottleneck: str  # What limits the throughput, in words for the report.

    @property
    def requests_per_device_second(self) -> float:
        return self.requests_per_second / self.design.options.ranks


@dataclass(frozen=True)
class SingleRequestEstimate:
    """What an average request gets from a worker that has nothing else to do."""

    long_prefill_tokens_per_second: float  # In steps that are full.
    ttft_seconds: float
    tpot_seconds: float
    seconds: float
    decode_bottleneck: str


def estimate_single_request(design: WorkerDesign, traffic: TrafficSummary) -> SingleRequestEstimate:
    ttft = sum(_prefill_one_prompt(design, traffic).values())
    decode_step = design.cost_model.step_seconds(1, traffic.decode_context, 0, 0)
    tpot = sum(decode_step.values())
    return SingleRequestEstimate(
        long_prefill_tokens_per_second=estimate_prefill(design, traffic).requests_per_second * traffic.uncached_tokens,
        ttft_seconds=ttft,
        tpot_seconds=tpot,
        seconds=ttft + (traffic.output_tokens - 1) * tpot,
        decode_bottleneck=describe_largest_cause(decode_step),
    )


def estimate_prefill(design: WorkerDesign, traffic: TrafficSummary) -> ThroughputEstimate:
    """Estimate a prefill worker, all of whose steps are full of prompt tokens."""
    step_tokens = design.placement.scheduler_config.max_num_batched_tokens
    prefill_start = max(0, traffic.prefill_context - step_tokens / 2)
    step = design.cost_model.step_seconds(
        num_decodes=0, decode_context=0, num_prefill_tokens=step_tokens, prefill_start=prefill_start
    )
    requests_per_step = step_tokens / traffic.uncached_tokens
    return ThroughputEstimate(design, requests_per_step / sum(step.values()), describe_largest_cause(step))


def estimate_decode(
    design: WorkerDesign, traffic: TrafficSummary, slo_tpot: float, with_prefill: bool
) -> ThroughputEstimate:
    """Estimate a worker at the largest decode batch that meets the TPOT target.

    With `with_prefill`, the worker is a replica: its steps also prefill new requests, as fast as others finish.
    """
    prefill_tokens_per_decode = traffic.uncached_tokens / traffic.output_tokens if with_prefill else 0.0
    max_prefill_tokens = design.placement.scheduler_config.max_prefill_tokens_beside_decode
    max_num_seqs = design.placement.scheduler_config.max_num_seqs

    def step(batch_size: int, num_prefilling: int) -> SecondsByCause:
        if with_prefill and design.is_streaming:
            # Such a worker does not spread a prompt over its decode steps, since each would then read most experts.
            seconds = dict(design.cost_model.step_seconds(batch_size, traffic.decode_context, 0, 0))
            for cause, prompt_seconds in _prefill_one_prompt(design, traffic).items():
                seconds[cause] = seconds.get(cause, 0) + num_prefilling * prompt_seconds / traffic.output_tokens
            return seconds
        return design.cost_model.step_seconds(
            num_decodes=batch_size,
            decode_context=traffic.decode_context,
            num_prefill_tokens=min(max_prefill_tokens, batch_size * prefill_tokens_per_decode),
            prefill_start=traffic.prefill_context,
        )

    def tpot(batch_size: int) -> float:
        return sum(step(batch_size, num_prefilling=batch_size - 1).values())  # Only others' prompts delay a reply.

    blocks_per_request = design.layout.blocks_for(round(traffic.decode_context))
    batch_size_for_prefill = max_prefill_tokens / max(prefill_tokens_per_decode, 1e-9)
    batch_size_limits = {
        f"the engine's {max_num_seqs} sequences a worker": max_num_seqs,
        "memory for the decoding requests' state": design.placement.num_blocks // blocks_per_request,
        f"the {max_prefill_tokens} prompt tokens of a step that also decodes": batch_size_for_prefill,
    }
    bottleneck = min(batch_size_limits, key=batch_size_limits.__getitem__)
    max_batch_size = max(1, int(batch_size_limits[bottleneck]))

    # Measuring the ops of a large batch is slow, so the search doubles upwards before it bisects.
    upper = 1
    while upper < max_batch_size and tpot(upper) <= slo_tpot:
        upper = min(2 * upper, max_batch_size)
    batch_size = bisect_right(range(1, upper + 1), slo_tpot, lo=upper // 2, key=tpot)
    chosen_step = step(max(1, batch_size), num_prefilling=max(1, batch_size))
    if batch_size < max_batch_size:
        bottleneck = f"the TPOT target, because of {describe_largest_cause(chosen_step)}"

    requests_per_step = batch_size / traffic.output_tokens
    if with_prefill:
        requests_per_step = min(requests_per_step, max_prefill_tokens / traffic.uncached_tokens)
    return ThroughputEstimate(design, requests_per_step / sum(chosen_step.values()), bottleneck)


def _prefill_one_prompt(design: WorkerDesign, traffic: TrafficSummary) -> SecondsByCause:
    """Return the time of the steps that prefill an average prompt's uncached tokens, and nothing else."""
    step_tokens = design.placement.scheduler_config.max_num_batched_tokens
    num_full_steps, last_tokens = divmod(round(traffic.uncached_tokens), step_tokens)
    total = defaultdict[str, float](float)
    for num_steps, num_tokens in ((num_full_steps, step_tokens), (1, last_tokens)):
        if num_steps and num_tokens:
            prefill_start = max(0, traffic.prefill_context - num_tokens / 2)
            for cause, seconds in design.cost_model.step_seconds(0, 0, num_tokens, prefill_start).items():
                total[cause] += num_steps * seconds
    return total


def describe_largest_cause(step: SecondsByCause) -> str:
    cause = max(step, key=step.__getitem__)
    return f"{cause} ({step[cause] / sum(step.values()):.0%} of a step)"
