"""The model of every family that has one residual stream and rotary positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.layers.block import Block
from headrace.layers.draft import DraftLayer
from headrace.layers.rotary import Rotary
from headrace.models.sight import Tower
from headrace.ops.batch import Batch
from headrace.ops.matrix import Matrix
from headrace.ops.reference import Ops
from headrace.ops.types import Norm


@dataclass(eq=False)
class Decoder:
    ops: Ops
    embedding: Tensor
    rotary: Rotary
    blocks: Sequence[Block]
    norm: Norm
    head: Matrix
    tower: Tower | None
    draft: DraftLayer | None = None

    def __call__(self, batch: Batch) -> Tensor:
        self.rotary.begin(batch)
        residual = self.ops.embed(self.embedding, batch)
        first, *later = (block.attention_norm for block in self.blocks)
        x = self.ops.rms_norm(residual, first)
        for block, next_norm in zip(self.blocks, [*later, self.norm], strict=True):
            x = block(residual, x, next_norm, batch)
        if self.draft:
            self.draft.follow(x, batch)
        return x
