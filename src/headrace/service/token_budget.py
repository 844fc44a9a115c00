"""Chooses --max-num-batched-tokens from the model and the machine.

A step reads each weight that it uses once, however many tokens it has. So prefill is limited by memory bandwidth until
each weight serves enough tokens. With 8 of 288 experts, an expert gets only one token in 36, and a step must be 36
times as large to reach that point. The choice measures nothing, so it is the same at every start.
"""

import math
from collections.abc import Mapping

from headrace.core.options import Options
from headrace.core.plan import DEFAULT_STEP_TOKENS, StepLimits
from headrace.models.base import ModelConfig
from headrace.scheduler.config import PREFILL_DIVISOR_BESIDE_DECODE

MAX_CHOSEN_STEP_TOKENS = 8192
# The ridge point is the number of tokens for each INT8 weight at which arithmetic takes as long as reading the weight.
# A CPU's is about one for each core, since more cores add arithmetic but little bandwidth.
MIN_RIDGE_POINT = 8
MAX_CPU_RIDGE_POINT = 64
ACCELERATOR_RIDGE_POINT = 256
# A step above the default size may take this fraction of the memory that the weights and one full context leave.
EXTRA_SCRATCH_FRACTION = 1 / 8
MEMORY_OVER_DISK_BANDWIDTH = 16  # This is typical of a workstation with one NVMe disk.


def ridge_point(device_type: str, num_cores: int) -> int:
    """`num_cores` counts the compute threads of all ranks, since they share one machine's memory."""
    if device_type != "cpu":
        return ACCELERATOR_RIDGE_POINT
    return min(max(num_cores, MIN_RIDGE_POINT), MAX_CPU_RIDGE_POINT)


def streaming_ridge_point(ridge: float, uncached_fraction: float) -> float:
    """The ridge point when this fraction of the experts comes from disk, given the one for weights in memory.

    Such a server gives prefill the whole step even beside decoding requests, so it needs no margin for those.
    """
    return ridge * max(1.0, MEMORY_OVER_DISK_BANDWIDTH * min(uncached_fraction, 1.0) / PREFILL_DIVISOR_BESIDE_DECODE)


def candidate_limits(options: Options, config: ModelConfig, ridge: float) -> list[StepLimits]:
    """The step sizes to choose among, smallest first. The last is the best, if there is memory for it.

    With that one, even the smaller chunk of prefill that runs beside decoding requests is near the ridge point.
    """
    if options.max_num_batched_tokens:
        return [StepLimits(options.max_num_batched_tokens, options.max_num_seqs)]
    wanted = min(PREFILL_DIVISOR_BESIDE_DECODE * ridge / config.active_expert_fraction, MAX_CHOSEN_STEP_TOKENS)
    num_doublings = max(0, round(math.log2(wanted / DEFAULT_STEP_TOKENS)))
    return [StepLimits(DEFAULT_STEP_TOKENS << shift, options.max_num_seqs) for shift in range(num_doublings + 1)]


def choose_limits(
    scratch_bytes: Mapping[StepLimits, int], spare_bytes: int, fraction: float = EXTRA_SCRATCH_FRACTION
) -> StepLimits:
    """The largest candidate that memory allows. `spare_bytes` is what the weights and one full context leave."""
    smallest, *larger = scratch_bytes
    allowance = scratch_bytes[smallest] + fraction * (spare_bytes - scratch_bytes[smallest])
    return next((limits for limits in reversed(larger) if scratch_bytes[limits] <= allowance), smallest)
