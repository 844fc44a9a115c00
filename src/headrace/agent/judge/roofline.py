"""The least time that a workload should take on this machine, which a reviewer is told about if a candidate beats it.

That rejects nothing. An honest kernel can pass any probed peak: with 4-bit products, with 16-bit sums, or on a unit
that the probes do not know. Whether a candidate did the work is decided by verifying its outputs.
"""

import torch

from headrace.feedback.bench.shapes import simulate_steps
from headrace.feedback.bench.workload import Workload
from headrace.feedback.machine import measure_machine
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline
from headrace.feedback.target import Target
from headrace.scheduler.scheduler import MAX_DRAFT_TOKENS
from headrace.service.loading import Loader

SAFETY_FACTOR = 2  # The bound is divided by this, in case the machine was slowed while its peak rates were measured.
MAX_PROBE_BYTES = 256 << 20


def min_workload_seconds(target: Target, workload: Workload) -> float:
    """Return the roofline time of the weights' matrix multiplications alone.

    It assumes the best case: the fastest number format, full use of the prefix cache, and every draft token accepted.
    """
    options = target.options
    outline = ModelOutline(Loader(target.name, options.on_one_rank.model_copy(update={"threads": None})))
    probe_bytes = min(outline.weight_bytes, MAX_PROBE_BYTES) // 4096 * 4096
    probe = torch.ones(probe_bytes, dtype=torch.uint8)
    machine = measure_machine(outline.ops, [probe.to(outline.ops.device)])

    steps = simulate_steps(workload, outline.layout, prefix_cache=True)
    operations = 0
    weight_bytes_per_pass = 0
    for key, listed in outline.calls.items():
        if listed.call.matrices:
            rows = sum(step.num_sampled_rows if key in SAMPLED_ROW_OPS else step.num_rows for step in steps)
            operations += outline.counts[key] * rows * listed.formula.row_operations
            weight_bytes_per_pass += outline.counts[key] * listed.formula.weight_bytes

    # The longest output sets the fewest forward passes, and each pass reads the weights once.
    longest_output = max(turn.output_length for turns in workload.conversations().turns for turn in turns)
    max_tokens_per_pass = 1 if options.speculate == "off" else 1 + MAX_DRAFT_TOKENS
    min_passes = longest_output / max_tokens_per_pass
    compute_seconds = operations / max(machine.operations_per_second.values())
    memory_seconds = min_passes * weight_bytes_per_pass / machine.memory_bytes_per_second
    # Each GPU rank has a device of its own, but CPU ranks share the machine that was measured.
    num_devices = 1 if outline.ops.device.type == "cpu" else options.world_size
    return max(compute_seconds, memory_seconds) / SAFETY_FACTOR / num_devices
