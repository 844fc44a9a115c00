"""Divides a model's layers among pipeline stages, by each stage's memory and speed. It needs only sizes.

A full pipeline runs at the pace of its slowest stage. So among the divisions that fit, it takes the one whose slowest
stage is fastest. If none holds every weight in memory, each stage gets layers in proportion to its memory, and so all
stages keep about the same fraction of their experts cached.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from headrace.core.stage import BlockCounts, PipelineStage
from headrace.core.state import StateLayout


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers that must be in one stage. It is usually a single layer. Sizes are for one rank.

    The first group includes the embedding table, and the last the LM head and the MTP layer.
    """

    start_layer: int
    weight_bytes: int
    work: float  # An estimate of a token's time: the bytes of weights that it reads, plus attention's products.
    page_bytes: int
    slot_bytes: int


@dataclass(frozen=True)
class StageCapacity:
    memory_bytes: int  # What one rank has for weights and state, after its scratch memory.
    speed: float = 1.0  # Only the ratios between stages matter.


def partition_layers(
    groups: Sequence[LayerGroup], capacities: Sequence[StageCapacity], layout: StateLayout, contexts: Sequence[int]
) -> list[PipelineStage]:
    """`layout` is the whole model's, for one rank. There must be at least as many groups as stages.

    It leaves room for one request of the first length in `contexts` with which every weight fits.
    """
    weights, work, pages, slots = (
        list(accumulate((getattr(group, name) for group in groups), initial=0))
        for name in ("weight_bytes", "work", "page_bytes", "slot_bytes")
    )

    def memory_fraction(context: int, stage: int, start: int, end: int) -> float:
        block_bytes = max(pages[end] - pages[start], (slots[end] - slots[start]) / max(1, layout.slot_blocks))
        needed: float = weights[end] - weights[start] + block_bytes * layout.blocks_for(context)
        return needed / max(1, capacities[stage].memory_bytes)

    def seconds(context: int, stage: int, start: int, end: int) -> float:
        if memory_fraction(context, stage, start, end) > 1:
            return math.inf
        return float(work[end] - work[start]) / capacities[stage].speed

    for cost in [*(partial(seconds, context) for context in contexts), partial(memory_fraction, contexts[-1])]:
        starts = _minimize_largest_cost(cost, len(groups), len(capacities))
        if starts:
            break
    assert starts
    start_layers = [groups[start].start_layer for start in starts]
    counts = BlockCounts(layout.snapshot_blocks, layout.slot_blocks)
    return [
        PipelineStage(index, len(capacities), start, end, counts)
        for index, (start, end) in enumerate(zip(start_layers, [*start_layers[1:], None], strict=True))
    ]


def _minimize_largest_cost(
    cost: Callable[[int, int, int], float], num_groups: int, num_stages: int
) -> tuple[int, ...] | None:
    """Returns each stage's first group, or None if every division has an infinite cost.

    `cost` takes a stage and its range of groups. Ties go to the more even division.
    """
    # For each number of groups that the stages so far may cover: the largest cost, the sum of squares, and the starts.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, ())}
    for stage in range(num_stages):
        extended: dict[int, tuple[float, float, tuple[int, ...]]] = {}
        for start, (largest, squares, starts) in best.items():
            for end in range(start + 1, num_groups + 1):
                own = cost(stage, start, end)
                if own == math.inf:
                    break
                candidate = (max(largest, own), squares + own * own, (*starts, start))
                extended[end] = min(candidate, extended.get(end, candidate))
        best = extended
    return best[num_groups][2] if num_groups in best else None
