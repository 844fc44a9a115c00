"""The sizes of the expert cache's slots.

A GGUF file gives different layers different types, and its largest expert can be three times the size of most. So
there are slots of each size, in proportion to the experts of that size. An expert may use any slot that it fits.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence

from headrace.core.sizes import ceil_div
from headrace.weights.stores import ExpertSizes

MIN_SLOTS = 16  # Every layer can use at least this many. With fewer, reading and computing could hardly overlap.


def count_slots(layers: Sequence[ExpertSizes], num_slots: int) -> dict[int, int]:
    """Returns how many slots have each size in bytes, from the largest size to the smallest."""
    experts_by_size = Counter[int]()
    for layer in layers:
        experts_by_size[layer.record_bytes] += layer.num_routed
    *larger_sizes, smallest_size = sorted(experts_by_size, reverse=True)

    counts = Counter[int]()
    num_experts = 0  # Of this size or a larger one.
    for size in larger_sizes:
        num_experts += experts_by_size[size]
        share = ceil_div(num_slots * num_experts, experts_by_size.total())
        counts[size] = min(max(share, MIN_SLOTS), num_experts, num_slots) - counts.total()
    counts[smallest_size] = num_slots - counts.total()
    return dict(counts)


def cache_bytes(layers: Sequence[ExpertSizes], num_slots: int) -> int:
    return sum(size * count for size, count in count_slots(layers, num_slots).items())


def slots_within(layers: Sequence[ExpertSizes], num_bytes: int) -> int:
    """Returns the most slots that fit in these bytes, but at least MIN_SLOTS, and at most one for each expert."""
    num_experts = sum(layer.num_routed for layer in layers)
    num_slots = bisect_right(range(1, num_experts + 1), num_bytes, key=lambda count: cache_bytes(layers, count))
    return min(max(num_slots, MIN_SLOTS), num_experts)
