"""The expert cache's slot table and its eviction policy.

A token visits the layers in a cycle, so LRU gets no hits at all below one token's experts: each is evicted just before
its turn. This policy evicts the expert whose next use is expected latest. It estimates the probability that a token
uses each expert from two moving averages, a fast one for recency and a slow one for frequency.

A step counts as one token, whose use of an expert is the fraction of the step's rows that chose it. So a long prefill
step, which reads nearly every expert, gives each a low probability, and they evict one another and not the experts
that decoding uses.
"""

import numpy as np
from numpy.typing import NDArray

HALF_LIVES = (2, 32)  # In steps.
_DECAYS = 0.5 ** (1 / np.array(HALF_LIVES)[:, None])
_MIN_PROBABILITY = 1e-12
NO_SLOT = -1


class SlotTable:
    """Assigns experts to slots. An expert's key is `layer * num_experts + expert`. A pinned slot is never evicted."""

    def __init__(self, num_slots: int, num_layers: int, num_experts: int) -> None:
        self.num_slots = num_slots
        self.num_experts = num_experts
        self._num_layers = num_layers
        self._averages = np.zeros((num_layers, len(HALF_LIVES), num_experts))
        # For each key, the expected number of whole steps that will pass without a use.
        self._idle_steps = np.full(num_layers * num_experts, 1 / _MIN_PROBABILITY)
        self._current_layer = 0
        self._slot_of_key = [NO_SLOT] * (num_layers * num_experts)
        self._key_of_slot = np.zeros(num_slots, np.int64)
        self._pin_counts = np.zeros(num_slots, np.int64)
        self._free_slots = list(reversed(range(num_slots)))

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

    def slot_of(self, key: int) -> int:
        return self._slot_of_key[key]

    def allocate(self, key: int) -> int:
        """Gives the key a slot, by evicting another expert if necessary. Returns NO_SLOT if all are pinned."""
        slot = self._free_slots.pop() if self._free_slots else self._evict()
        if slot != NO_SLOT:
            self._slot_of_key[key] = slot
            self._key_of_slot[slot] = key
        return slot

    def discard(self, key: int) -> None:
        """Frees the unpinned slot of an expert that was not read completely."""
        self._free_slots.append(self._slot_of_key[key])
        self._slot_of_key[key] = NO_SLOT

    def pin(self, key: int) -> None:
        self._pin_counts[self._slot_of_key[key]] += 1

    def unpin(self, key: int) -> None:
        self._pin_counts[self._slot_of_key[key]] -= 1

    def _evict(self) -> int:
        layers_ahead = (self._key_of_slot // self.num_experts - self._current_layer - 1) % self._num_layers
        next_uses = self._idle_steps[self._key_of_slot] + layers_ahead / self._num_layers
        next_uses[self._pin_counts > 0] = -1
        slot = int(next_uses.argmax())
        if self._pin_counts[slot]:
            return NO_SLOT
        self._slot_of_key[self._key_of_slot[slot]] = NO_SLOT
        return slot
