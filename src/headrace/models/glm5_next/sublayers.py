"""Builds the layers of `headrace.layers` with the sizes in GLM's configuration."""

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.delta_attention import KimiDeltaAttention
from headrace.layers.hyper_connection import HyperConnection
from headrace.layers.latent_attention import Indexer, MLAAttention, SelectTopK
from headrace.layers.mlp import FusedMoE
from headrace.layers.mtp import MTPLayer, PreNormMTPLayer
from headrace.models.glm5_next.config import GlmConfig
from headrace.ops.matrix import Table
from headrace.ops.types import Router


def build_hyper_connection(config: GlmConfig, ctx: BuildContext, name: str, norm_name: str) -> HyperConnection:
    norm = ctx.norm(norm_name, config.rms_norm_eps)
    return HyperConnection(ctx, name, norm, sinkhorn_iters=config.hc_sinkhorn_iters, eps=config.hc_eps)


def build_kda(config: GlmConfig, ctx: BuildContext) -> KimiDeltaAttention:
    return KimiDeltaAttention(
        ctx,
        num_heads=config.linear_num_heads,
        head_dim=config.linear_head_dim,
        lower_bound=config.linear_lower_bound,
        eps=config.rms_norm_eps,
    )


def build_mla(config: GlmConfig, ctx: BuildContext, select_topk: SelectTopK, lag: int = 0) -> MLAAttention:
    return MLAAttention(
        ctx,
        select_topk,
        num_heads=config.num_attention_heads,
        qk_head_dim=config.qk_nope_head_dim,
        v_head_dim=config.v_head_dim,
        pool_size=config.index_kpool,
        eps=config.rms_norm_eps,
        lag=lag,
    )


def build_moe(config: GlmConfig, ctx: BuildContext) -> FusedMoE:
    router = Router(
        bias=ctx.weights.floats("gate.e_score_correction_bias"),
        chosen=config.num_experts_per_tok,
        shared=config.n_shared_experts,
        normalized=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    return FusedMoE(ctx, router, shared_expert_name="shared_experts", swiglu_limit=config.swiglu_limit)


def build_mtp_layer(config: GlmConfig, ctx: BuildContext, embed_tokens: Table) -> MTPLayer:
    eps = config.rms_norm_eps
    indexer = Indexer(ctx.child("self_attn.indexer"), topk_tokens=config.index_topk, lag=1)
    self_attn = build_mla(config, ctx.child("self_attn"), indexer, lag=1)
    input_layernorm = ctx.norm("input_layernorm", eps)
    post_attention_layernorm = ctx.norm("post_attention_layernorm", eps)
    enorm = ctx.norm("enorm", eps)
    hnorm = ctx.norm("hnorm", eps)
    norm = ctx.norm("shared_head.norm", eps)
    mlp = build_moe(config, ctx.child("mlp"))
    return PreNormMTPLayer(
        ctx,
        embed_tokens=embed_tokens,
        enorm=enorm,
        hnorm=hnorm,
        eh_proj_name="eh_proj.weight",
        mtp_block=DecoderLayer(ctx.ops, input_layernorm, self_attn, post_attention_layernorm, mlp),
        norm=norm,
        cache_writers=[self_attn.write_cache, indexer.write_cache],
    )
