"""The least time in which this machine could honestly serve a workload."""

import torch

from headrace.core.costs import Machine
from headrace.feedback.bench.shapes import simulate_steps
from headrace.feedback.bench.workload import Workload
from headrace.feedback.machine import measure_machine
from headrace.feedback.outline import SAMPLED_ROW_OPS, ModelOutline
from headrace.feedback.target import Target
from headrace.scheduler.scheduler import MAX_DRAFT_TOKENS
from headrace.service.loading import Loader

HEADROOM = 2  # the machine may have been that much slower while it was measured
PROBE_BYTES = 256 << 20


def least_seconds(target: Target, workload: Workload) -> float:
    """Only the products with weights count: at the best rate of any format, with the cache and drafts at their best."""
    outline = ModelOutline(Loader(target.name, target.options.on_one_rank.model_copy(update={"threads": None})))
    probe = torch.ones(min(outline.weight_bytes, PROBE_BYTES) // 4096 * 4096, dtype=torch.uint8)
    machine: Machine = measure_machine(outline.ops, [probe.to(outline.ops.device)])
    steps, operations, weight_bytes = simulate_steps(workload, outline.layout, reuse=True), 0, 0
    for kind, listed in outline.calls.items():
        if listed.call.matrices:
            rows = sum(step.draws if kind in SAMPLED_ROW_OPS else step.rows for step in steps)
            operations += outline.counts[kind] * rows * listed.formula.row_operations
            weight_bytes += outline.counts[kind] * listed.formula.weight_bytes
    longest = max(turn.output_length for turns in workload.conversations().turns for turn in turns)
    passes = longest / (1 if target.options.speculate == "off" else 1 + MAX_DRAFT_TOKENS)
    arithmetic = operations / max(machine.operations_per_second.values())
    devices = target.options.ranks if outline.ops.device.type != "cpu" else 1
    return max(arithmetic, passes * weight_bytes / machine.memory_bytes_per_second) / HEADROOM / devices
