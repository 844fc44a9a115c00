"""Decides which of the experts that the next layer's router predicts are worth prefetching."""

import numpy as np
from numpy.typing import NDArray

# A wrong prefetch wastes disk time and evicts another expert, so an expert must be at least this likely to be needed.
MIN_PROBABILITY = 0.6
WINDOW = 32  # A layer's precisions are averages over about this many steps.
PRIOR_PRECISION = 0.5


class LookAhead:
    """Measures, for each layer, how often the predicted first choice is really chosen, the second, and so on.

    Where the prediction is poor, such as in a model's first layers, nothing is prefetched for a small step. A large
    step needs nearly every expert, which its many rows predict even if each alone is unreliable.
    """

    def __init__(self, num_layers: int, num_experts: int) -> None:
        self._num_experts = num_experts
        self._precisions: list[NDArray[np.float64] | None] = [None] * num_layers
        self._num_observations = [0] * num_layers
        self._pending: tuple[int, NDArray[np.int32]] | None = None  # The last prediction, with its layer.

    def likely_experts(self, layer: int, predicted: NDArray[np.int32]) -> list[int]:
        """Takes a layer's predicted routed experts, [rows, choices], and returns those to prefetch, in that order."""
        self._pending = layer, predicted.copy()
        precisions = self._precisions[layer]
        if precisions is None:
            precisions = np.full(predicted.shape[1], PRIOR_PRECISION)
        log_misses = np.broadcast_to(np.log(np.maximum(1 - precisions, 1e-3)), predicted.shape)
        probabilities = 1 - np.exp(np.bincount(predicted.ravel(), log_misses.ravel(), self._num_experts))
        # Experts that are about equally likely go in the order of their numbers, which is the order of their use.
        order = np.argsort(-probabilities.round(1), kind="stable")
        experts: list[int] = order[probabilities[order] >= MIN_PROBABILITY].tolist()
        return experts

    def observe(self, layer: int, chosen: NDArray[np.int32]) -> None:
        """Scores the last prediction, if it was for this layer and these rows."""
        pending = self._pending
        self._pending = None
        if pending is None or pending[0] != layer or pending[1].shape != chosen.shape or not len(chosen):
            return
        was_chosen = (pending[1][:, :, None] == chosen[:, None, :]).any(2)
        self._num_observations[layer] += len(chosen)
        weight = min(1.0, len(chosen) / min(self._num_observations[layer] + 1, WINDOW))
        previous = self._precisions[layer]
        if previous is None:
            previous = np.full(chosen.shape[1], PRIOR_PRECISION)
        self._precisions[layer] = previous + weight * (was_chosen.mean(0) - previous)
