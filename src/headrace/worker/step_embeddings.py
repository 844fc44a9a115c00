"""Chooses the image embeddings to send to runners that have no vision tower: follower ranks and pipeline stages."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.plan import StepPlan

# The embeddings of one step's images, by image key. None stands for embeddings that the receiver has already.
StepEmbeddings = dict[bytes, NDArray[np.float32] | None]


class EmbeddingSender:
    """A receiver keeps only the embeddings that the current step needs."""

    def __init__(self, embeddings: Mapping[bytes, Tensor]) -> None:
        self._embeddings = embeddings
        self._sent_keys: set[bytes] = set()

    def changes_for(self, plan: StepPlan) -> StepEmbeddings | None:
        """Returns the embeddings that the receivers should now hold, or None if those stay as they are."""
        keys = {key for span in plan.spans for _, key in span.images}
        if plan.drafting or keys == self._sent_keys:
            return None
        embeddings: StepEmbeddings = dict.fromkeys(keys)
        for key in keys - self._sent_keys:
            embeddings[key] = self._embeddings[key].cpu().numpy()
        self._sent_keys = keys
        return embeddings
