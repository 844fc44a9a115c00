"""Compares the expert cache's eviction policy with LRU on a recorded trace of routing. It is a simulation.

The trace has a JSON object for each decoded token, whose `layers` lists the experts that each MoE layer chose.
"""

import argparse
import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.report import print_table
from headrace.offload.estimates import ExpertReads
from headrace.offload.policy import NO_SLOT, SlotTable

Trace = NDArray[np.int64]  # [tokens, layers, choices]
FRACTIONS = (0.03, 0.08, 0.125, 0.25, 0.5)
WARM_UP_TOKENS = 50


def policy_misses(trace: Trace, num_experts: int, num_slots: int) -> NDArray[np.int64]:
    """Returns each token's misses. As in the real cache, a layer's hits are pinned before its misses get slots."""
    table = SlotTable(num_slots, [num_slots] * trace.shape[1], num_experts)
    misses = np.zeros(len(trace), np.int64)
    for position, token in enumerate(trace):
        for layer, experts in enumerate(token):
            table.record_use(layer, np.bincount(experts, minlength=num_experts).astype(float))
            keys = (layer * num_experts + experts).tolist()
            for key in sorted(keys, key=lambda key: table.slot_of(key) == NO_SLOT):
                if table.slot_of(key) == NO_SLOT:
                    table.allocate(key)
                    misses[position] += 1
                table.pin(key)
            for key in keys:
                table.unpin(key)
    return misses


def lru_misses(trace: Trace, num_experts: int, num_slots: int) -> NDArray[np.int64]:
    cached: OrderedDict[int, None] = OrderedDict()
    misses = np.zeros(len(trace), np.int64)
    for position, token in enumerate(trace):
        for key in (np.arange(len(token))[:, None] * num_experts + token).ravel().tolist():
            if key in cached:
                cached.move_to_end(key)
                continue
            misses[position] += 1
            cached[key] = None
            if len(cached) > num_slots:
                cached.popitem(last=False)
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--experts", type=int, required=True, help="in each layer")
    arguments = parser.parse_args()
    trace = np.array([json.loads(line)["layers"] for line in arguments.trace.read_text().splitlines()])
    total_experts = trace.shape[1] * arguments.experts

    def misses(fraction: float) -> list[NDArray[np.int64]]:
        num_slots = int(fraction * total_experts)
        return [simulate(trace, arguments.experts, num_slots) for simulate in (lru_misses, policy_misses)]

    rows = []
    for fraction in FRACTIONS:
        hit_rates = [1 - each[WARM_UP_TOKENS:].mean() / trace[0].size for each in misses(fraction)]
        reads = ExpertReads(total_experts, trace.shape[2] / arguments.experts, fraction)
        hit_rates.append(1 - reads.decode_bytes() / trace[0].size)
        rows.append([f"{fraction:.1%}", *(f"{rate:.1%}" for rate in hit_rates)])
    print_table(["Cached", "Hits with LRU", "With our policy", "Start-up's prediction"], rows)

    ratios = {}
    for percent in range(1, 101):
        lru, ours = misses(percent / 100)
        ratios[percent] = ours.sum() / lru.sum()
    worst = max(ratios, key=ratios.__getitem__)
    print(f"\nFrom 1% to 100% cached, it reads {min(ratios.values()):.3f} to {ratios[worst]:.4f} times LRU's bytes.")
    print(f"It reads more than LRU at these percentages: {[each for each in ratios if ratios[each] > 1] or 'none'}")


if __name__ == "__main__":
    main()
