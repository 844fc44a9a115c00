"""The model of every family that has one residual stream and rotary positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.mtp import MTPLayer
from headrace.layers.rotary import Rotary
from headrace.models.multimodal import VisionTower
from headrace.ops.batch import Batch
from headrace.ops.matrix import Matrix
from headrace.ops.reference import Ops
from headrace.ops.types import Norm


@dataclass(eq=False)
class Decoder:
    ops: Ops
    embed_tokens: Tensor
    rotary: Rotary
    blocks: Sequence[DecoderLayer]
    norm: Norm
    lm_head: Matrix
    vision_tower: VisionTower | None
    draft: MTPLayer | None = None

    def __call__(self, batch: Batch) -> Tensor:
        self.rotary.begin(batch)
        residual = self.ops.embed(self.embed_tokens, batch)
        first, *later = (block.attention_norm for block in self.blocks)
        x = self.ops.rms_norm(residual, first)
        for block, next_norm in zip(self.blocks, [*later, self.norm], strict=True):
            x = block(residual, x, next_norm, batch)
        if self.draft:
            self.draft.update_caches(x, batch)
        return x
