"""The expert cache's slot table and its eviction policy.

A token visits the layers in a cycle, so LRU gets no hits at all below one token's experts: each is evicted just before
its turn. This policy evicts the expert whose next use is expected latest. It estimates the probability that a token
uses each expert from two moving averages, a fast one for recency and a slow one for frequency.

A step counts as one token, whose use of an expert is the fraction of the step's rows that chose it. So a long prefill
step, which reads nearly every expert, gives each a low probability, and they evict one another and not the experts
that decoding uses.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

HALF_LIVES = (2, 32)  # In steps.
_DECAYS = 0.5 ** (1 / np.array(HALF_LIVES)[:, None])
# Uses that are older than this many steps say little about the next. Such experts leave first, in LRU order.
HORIZON_STEPS = 4 * max(HALF_LIVES)
_MIN_PROBABILITY = 1e-12
NO_SLOT = -1


class SlotTable:
    """Assigns experts to slots. An expert's key is `layer * num_experts + expert`. A pinned slot is never evicted.

    Slots are numbered from the largest to the smallest, and a layer's experts fit the first `num_fitting[layer]`.
    """

    def __init__(self, num_slots: int, num_fitting: Sequence[int], num_experts: int) -> None:
        num_layers = len(num_fitting)
        self.num_slots = num_slots
        self.num_fitting = num_fitting
        self.num_experts = num_experts
        self._num_layers = num_layers
        self._averages = np.zeros((num_layers, len(HALF_LIVES), num_experts))
        # For each key, the expected number of whole steps that will pass without a use.
        self._idle_steps = np.full(num_layers * num_experts, 1 / _MIN_PROBABILITY)
        self._current_layer = 0
        self._clock = 0  # It counts visits to layers.
        self._last_uses = np.zeros(num_layers * num_experts, np.int64)
        self._slot_of_key = [NO_SLOT] * (num_layers * num_experts)
        self._key_of_slot = np.zeros(num_slots, np.int64)
        self._pin_counts = np.zeros(num_slots, np.int64)
        self._free_slots = list(range(num_slots))  # In ascending order.

    @property
    def num_pinned(self) -> int:
        return int(np.count_nonzero(self._pin_counts))

    def record_use(self, layer: int, use: NDArray[np.float64]) -> None:
        """A step has reached this layer. `use` has the fraction of its rows that chose each expert."""
        self._current_layer = layer
        averages = self._averages[layer]
        averages *= _DECAYS
        averages += (1 - _DECAYS) * use
        probabilities = np.maximum(averages.mean(0), _MIN_PROBABILITY)
        first_key = layer * self.num_experts
        self._idle_steps[first_key : first_key + self.num_experts] = 1 / probabilities - 1
        self._clock += 1
        self._last_uses[first_key + np.flatnonzero(use)] = self._clock

    def slot_of(self, key: int) -> int:
        return self._slot_of_key[key]

    def allocate(self, key: int) -> int:
        """Gives the key the smallest free slot that it fits, or else evicts. Returns NO_SLOT if all are pinned."""
        num_fitting = self.num_fitting[key // self.num_experts]
        num_free = bisect_left(self._free_slots, num_fitting)
        slot = self._free_slots.pop(num_free - 1) if num_free else self._evict(num_fitting)
        if slot != NO_SLOT:
            self._slot_of_key[key] = slot
            self._key_of_slot[slot] = key
        return slot

    def discard(self, key: int) -> None:
        """Frees the unpinned slot of an expert that was not read completely."""
        insort(self._free_slots, self._slot_of_key[key])
        self._slot_of_key[key] = NO_SLOT

    def pin(self, key: int) -> None:
        self._pin_counts[self._slot_of_key[key]] += 1

    def unpin(self, key: int) -> None:
        self._pin_counts[self._slot_of_key[key]] -= 1

    def _evict(self, num_fitting: int) -> int:
        candidates = np.flatnonzero(self._pin_counts[:num_fitting] == 0)
        if not len(candidates):
            return NO_SLOT
        keys = self._key_of_slot[candidates]
        last_uses = self._last_uses[keys]
        victim = last_uses.argmin()
        if self._clock - last_uses[victim] <= HORIZON_STEPS * self._num_layers:
            layers_ahead = (keys // self.num_experts - self._current_layer - 1) % self._num_layers
            victim = (self._idle_steps[keys] + layers_ahead / self._num_layers).argmax()
        self._slot_of_key[keys[victim]] = NO_SLOT
        return int(candidates[victim])
