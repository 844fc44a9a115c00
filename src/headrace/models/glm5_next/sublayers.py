"""The shared layers, sized from GLM's configuration."""

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.delta_attention import DeltaAttention
from headrace.layers.hyper_connection import HyperConnection
from headrace.layers.latent_attention import Indexer, LatentAttention, Select
from headrace.layers.mlp import Experts
from headrace.layers.mtp import MTPLayer
from headrace.models.glm5_next.config import GlmConfig
from headrace.ops.types import Router


def connection(c: GlmConfig, kit: BuildContext, site: str, norm: str) -> HyperConnection:
    return HyperConnection(kit, site, kit.norm(norm, c.rms_norm_eps), iterations=c.hc_sinkhorn_iters, eps=c.hc_eps)


def delta_attention(c: GlmConfig, kit: BuildContext) -> DeltaAttention:
    heads, dim = c.linear_num_heads, c.linear_head_dim
    return DeltaAttention(kit, heads=heads, dim=dim, lower_bound=c.linear_lower_bound, eps=c.rms_norm_eps)


def latent_attention(c: GlmConfig, kit: BuildContext, select: Select, lag: int = 0) -> LatentAttention:
    sizes = dict(heads=c.num_attention_heads, key_dim=c.qk_nope_head_dim, value_dim=c.v_head_dim)
    return LatentAttention(kit, select, **sizes, pool_size=c.index_kpool, eps=c.rms_norm_eps, lag=lag)


def experts(c: GlmConfig, kit: BuildContext) -> Experts:
    bias = kit.weights.floats("gate.e_score_correction_bias")
    router = Router(bias, c.num_experts_per_tok, c.n_shared_experts, c.norm_topk_prob, c.routed_scaling_factor)
    return Experts(kit, router, "shared_experts", limit=c.swiglu_limit)


def draft_layer(c: GlmConfig, kit: BuildContext, embedding: Tensor) -> MTPLayer | None:
    if not (kit.drafts and kit.weights.holds("enorm.weight")):
        return None
    indexer = Indexer(kit.at("self_attn.indexer"), tokens=c.index_topk, lag=1)
    attention = latent_attention(c, kit.at("self_attn"), indexer, lag=1)
    names = "input_layernorm", "post_attention_layernorm", "enorm", "hnorm", "shared_head.norm"
    attention_norm, mlp_norm, *norms = (kit.norm(name, c.rms_norm_eps) for name in names)
    block = DecoderLayer(kit.ops, attention_norm, attention, mlp_norm, experts(c, kit.at("mlp")))
    return MTPLayer(kit, embedding, "eh_proj.weight", norms, block, [attention.store, indexer.store])
