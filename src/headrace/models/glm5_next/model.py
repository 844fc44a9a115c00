"""The model."""

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import Sublayer
from headrace.layers.hyper_connection import HyperConnection
from headrace.layers.latent_attention import Indexer
from headrace.layers.mlp import Mlp
from headrace.models.base import Family
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.glm5_next.processor import GlmSight
from headrace.models.glm5_next.sublayers import connection, delta_attention, draft_layer, experts, latent_attention
from headrace.models.glm5_next.tensors import TEXT, VISION, schema
from headrace.models.glm5_next.vision import GlmTower
from headrace.ops.batch import Batch
from headrace.ops.types import STREAMS


class GlmModel:
    def __init__(self, c: GlmConfig, kit: BuildContext) -> None:
        self.ops, text = kit.ops, kit.at(TEXT)
        self.embed_tokens = text.weights.table("embed_tokens.weight")
        self.sublayers: list[tuple[HyperConnection, Sublayer]] = []
        for index in range(c.num_hidden_layers):
            layer = text.at(f"layers.{index}")
            attention: Sublayer
            if c.is_linear(index):
                attention = delta_attention(c, layer.at("self_attn"))
            elif c.indexer_types[index] == "full":
                indexer = Indexer(layer.at("self_attn.indexer"), tokens=c.index_topk)
                attention = latent_attention(c, layer.at("self_attn"), indexer)
            else:
                attention = latent_attention(c, layer.at("self_attn"), indexer.reuse)
            is_dense = c.mlp_layer_types[index] == "dense"
            mlp = Mlp(layer.at("mlp"), c.swiglu_limit) if is_dense else experts(c, layer.at("mlp"))
            self.sublayers.append((connection(c, layer, "hc_attn", "input_layernorm"), attention))
            self.sublayers.append((connection(c, layer, "hc_ffn", "post_attention_layernorm"), mlp))
        self.norm = text.norm("norm", c.rms_norm_eps)
        self.lm_head = kit.head()
        self.draft = draft_layer(c, text.at(f"layers.{c.num_hidden_layers}"), self.embed_tokens)
        self.vision_tower = tower(c, kit)

    def __call__(self, batch: Batch) -> Tensor:
        streams = self.ops.embed(self.embed_tokens, batch, STREAMS)
        for connect, sublayer in self.sublayers:
            connect(streams, sublayer, batch)
        hidden = self.ops.merge_streams(streams, self.norm)
        if self.draft:
            self.draft.update_caches(hidden, batch)
        return hidden


def tower(c: GlmConfig, kit: BuildContext) -> GlmTower | None:
    own = kit.for_tower().at(VISION)
    return GlmTower(c.vision, own) if c.vision and kit.images and own.weights.holds("post_layernorm.weight") else None


FAMILY = Family(GlmConfig.parse, schema, GlmModel, GlmSight, tower)
