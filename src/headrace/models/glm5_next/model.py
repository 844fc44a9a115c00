"""The text model."""

from torch import Tensor

from headrace.layers.delta_attention import DeltaAttention
from headrace.layers.kit import Kit
from headrace.layers.latent_attention import Indexer, LatentAttention, Select
from headrace.layers.mlp import Experts, Mlp
from headrace.layers.streams import HyperConnection, Sublayer
from headrace.models.base import Family
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.glm5_next.tensors import TEXT, schema
from headrace.ops.batch import Batch
from headrace.ops.types import STREAMS


class Glm:
    def __init__(self, c: GlmConfig, kit: Kit) -> None:
        self.ops, text = kit.ops, kit.at(TEXT)
        self.embedding = text.weights.table("embed_tokens.weight")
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
        self.head = kit.weights.matrix("head", "lm_head.weight")

    def __call__(self, batch: Batch) -> Tensor:
        streams = self.ops.embed(self.embedding, batch, STREAMS)
        for connect, sublayer in self.sublayers:
            connect(streams, sublayer, batch)
        return self.ops.merge_streams(streams, self.norm)


def connection(c: GlmConfig, kit: Kit, site: str, norm: str) -> HyperConnection:
    return HyperConnection(kit, site, kit.norm(norm, c.rms_norm_eps), iterations=c.hc_sinkhorn_iters, eps=c.hc_eps)


def delta_attention(c: GlmConfig, kit: Kit) -> DeltaAttention:
    heads, dim = c.linear_num_heads, c.linear_head_dim
    return DeltaAttention(kit, heads=heads, dim=dim, lower_bound=c.linear_lower_bound, eps=c.rms_norm_eps)


def latent_attention(c: GlmConfig, kit: Kit, select: Select) -> LatentAttention:
    heads, key_dim = c.num_attention_heads, c.qk_nope_head_dim
    return LatentAttention(kit, select, heads=heads, key_dim=key_dim, value_dim=c.v_head_dim, eps=c.rms_norm_eps)


def experts(c: GlmConfig, kit: Kit) -> Experts:
    return Experts(
        kit,
        chosen=c.num_experts_per_tok,
        shared=c.n_shared_experts,
        normalized=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
        limit=c.swiglu_limit,
    )


FAMILY = Family(GlmConfig.parse, schema, Glm)
