"""The part of a model that one pipeline stage runs."""

from dataclasses import dataclass
from typing import NamedTuple


class BlockCounts(NamedTuple):
    snapshot_blocks: int
    slot_blocks: int


@dataclass(frozen=True)
class PipelineStage:
    """The first stage also looks up the embeddings. The last has the final norm, the LM head and the MTP layer."""

    index: int = 0
    num_stages: int = 1
    start_layer: int = 0
    end_layer: int | None = None  # This layer is the next stage's first. None means the end of the model.
    block_counts: BlockCounts | None = None  # The whole model's, which all stages use, since they share one allocator.

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.num_stages - 1

    def layers(self, num_hidden_layers: int) -> range:
        return range(num_hidden_layers)[self.start_layer : self.end_layer]


WHOLE_MODEL = PipelineStage()
