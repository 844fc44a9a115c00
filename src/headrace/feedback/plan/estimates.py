"""What a worker could do at the most under steady, average requests. This ranks designs; a simulation then decides."""

from bisect import bisect_right
from dataclasses import dataclass

from headrace.core.plan import MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS
from headrace.feedback.plan.cost_model import Seconds
from headrace.feedback.plan.design import WorkerDesign
from headrace.feedback.plan.traffic import TrafficSummary
from headrace.scheduler.scheduler import SchedulerConfig


@dataclass(frozen=True)
class Estimate:
    design: WorkerDesign
    requests_per_second: float  # of one worker; 0 if it cannot meet the target
    limit: str

    @property
    def per_device(self) -> float:
        return self.requests_per_second / self.design.options.ranks


def prefilling(design: WorkerDesign, mean: TrafficSummary) -> Estimate:
    step = design.pace.step(0, 0, MAX_NUM_BATCHED_TOKENS, max(0, mean.prefill_context - MAX_NUM_BATCHED_TOKENS / 2))
    return Estimate(design, MAX_NUM_BATCHED_TOKENS / mean.fresh / sum(step.values()), _largest(step))


def decoding(design: WorkerDesign, mean: TrafficSummary, token_seconds: float, with_prompts: bool) -> Estimate:
    """A replica's steps also take in prompts, as fast as its streams end."""
    rows_a_stream = mean.fresh / mean.reply * with_prompts
    most_rows = SchedulerConfig().max_prefill_tokens_beside_decode

    def step(streams: int) -> Seconds:
        rows = min(most_rows, streams * rows_a_stream)
        return design.pace.step(streams, mean.decode_context, rows, mean.prefill_context)

    bounds = {
        f"the engine's {MAX_NUM_SEQS} sequences a worker": MAX_NUM_SEQS,
        "memory for the streams' state": design.blocks // design.layout.blocks_for(round(mean.decode_context)),
        f"the {most_rows} prompt tokens of a step beside streams": most_rows / max(rows_a_stream, 1e-9),
    }
    limit = min(bounds, key=bounds.__getitem__)
    most = max(1, int(bounds[limit]))
    # Upwards, since timing a step of many streams is slow.
    high = next(
        (n for n in (1 << power for power in range(most.bit_length())) if sum(step(n).values()) > token_seconds), most
    )
    streams = bisect_right(range(1, high + 1), token_seconds, high // 2, key=lambda n: sum(step(n).values()))
    if streams < most:
        limit = f"the target for the time a token, by way of {_largest(step(max(1, streams)))}"
    ended = min(streams / mean.reply, most_rows / mean.fresh if with_prompts else streams)  # requests a step
    return Estimate(design, ended / sum(step(max(1, streams)).values()), limit)


def _largest(step: Seconds) -> str:
    cause = max(step, key=step.__getitem__)
    return f"{cause} ({step[cause] / sum(step.values()):.0%} of a step)"
