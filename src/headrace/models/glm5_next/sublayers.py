"""The shared layers, sized from GLM's configuration."""

from headrace.layers.delta_attention import DeltaAttention
from headrace.layers.kit import Kit
from headrace.layers.latent_attention import LatentAttention, Select
from headrace.layers.mlp import Experts
from headrace.layers.streams import HyperConnection
from headrace.models.glm5_next.config import GlmConfig


def connection(c: GlmConfig, kit: Kit, site: str, norm: str) -> HyperConnection:
    return HyperConnection(kit, site, kit.norm(norm, c.rms_norm_eps), iterations=c.hc_sinkhorn_iters, eps=c.hc_eps)


def delta_attention(c: GlmConfig, kit: Kit) -> DeltaAttention:
    heads, dim = c.linear_num_heads, c.linear_head_dim
    return DeltaAttention(kit, heads=heads, dim=dim, lower_bound=c.linear_lower_bound, eps=c.rms_norm_eps)


def latent_attention(c: GlmConfig, kit: Kit, select: Select, lag: int = 0) -> LatentAttention:
    sizes = dict(heads=c.num_attention_heads, key_dim=c.qk_nope_head_dim, value_dim=c.v_head_dim)
    return LatentAttention(kit, select, **sizes, pool_size=c.index_kpool, eps=c.rms_norm_eps, lag=lag)


def experts(c: GlmConfig, kit: Kit) -> Experts:
    return Experts(
        kit,
        chosen=c.num_experts_per_tok,
        shared=c.n_shared_experts,
        normalized=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
        limit=c.swiglu_limit,
    )
