"""The decoder-only transformer of every family that has one residual stream and rotary positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.core.stage import PipelineStage
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.mlp import link_look_ahead
from headrace.layers.mtp import MTPLayer
from headrace.layers.rotary import RotaryEmbedding
from headrace.layers.stage_input import read_stage_input
from headrace.models.multimodal import VisionTower
from headrace.ops.batch import Batch
from headrace.ops.matrix import Matrix, Table
from headrace.ops.reference import Ops
from headrace.ops.types import Norm


@dataclass(eq=False, kw_only=True)
class DecoderModel:
    ops: Ops
    stage: PipelineStage
    embed_tokens: Table
    rotary_emb: RotaryEmbedding
    layers: Sequence[DecoderLayer]
    norm: Norm
    lm_head: Matrix
    vision_tower: VisionTower | None
    draft: MTPLayer | None = None
    embedding_multiplier: float = 1.0

    def __post_init__(self) -> None:
        link_look_ahead(layer.mlp for layer in self.layers)

    @property
    def residual_width(self) -> int:
        return self.lm_head.shape.columns

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the hidden states after the final norm, or before the last stage the residual: [tokens, hidden]."""
        self.rotary_emb.update(batch)
        residual = self._embed(batch) if self.stage.is_first else read_stage_input(self.ops, batch)
        x = self.ops.rms_norm(residual, self.layers[0].input_layernorm)
        # Each layer ends by applying the norm that follows it. A stage before the last has no use for that last `x`.
        next_norms = [layer.input_layernorm for layer in self.layers[1:]] + [self.norm]
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            x = layer(residual, x, next_norm, batch)
        if not self.stage.is_last:
            return residual
        if self.draft:
            self.draft.update_caches(x, batch)
        return x

    def _embed(self, batch: Batch) -> Tensor:
        embeddings = self.ops.embed(self.embed_tokens, batch)
        if self.embedding_multiplier == 1:
            return embeddings
        return self.ops.scale(embeddings, self.embedding_multiplier)
