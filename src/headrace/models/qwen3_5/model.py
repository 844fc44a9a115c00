"""Builds Qwen3.5 from the layers of `headrace.layers`. `DecoderModel` has its forward pass."""

from dataclasses import replace

import torch

from headrace.layers.attention import Attention
from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer, Sublayer
from headrace.layers.gated_delta_net import GatedDeltaNet
from headrace.layers.mlp import MLP, FusedMoE
from headrace.layers.mtp import MTPLayer
from headrace.layers.rotary import MRotaryEmbedding, RotaryEmbedding
from headrace.models.base import ModelFamily
from headrace.models.decoder import DecoderModel
from headrace.models.qwen3_5.config import AnyQwenConfig, QwenDenseConfig, QwenMoeConfig
from headrace.models.qwen3_5.processor import QwenProcessor
from headrace.models.qwen3_5.tensors import MTP_PREFIX, VISION_PREFIX, language_model_prefix, schema
from headrace.models.qwen3_5.vision import QwenVisionTower
from headrace.ops.matrix import Table
from headrace.ops.types import Norm, Router


def build(config: AnyQwenConfig, ctx: BuildContext) -> DecoderModel:
    model_ctx = ctx.child(language_model_prefix(config))
    mtp_ctx = ctx.child(MTP_PREFIX)
    has_mtp_layer = ctx.load_mtp and mtp_ctx.weights.has_tensor("norm.weight")
    embed_tokens = model_ctx.embed_tokens(has_mtp_layer)
    inv_freq, attention_factor = config.rope_frequencies()
    rotary_emb = MRotaryEmbedding(model_ctx, inv_freq, attention_factor, config.mrope_axes())
    layers = []
    for index in ctx.stage.layers(config.num_hidden_layers):
        layer_ctx = model_ctx.child(f"layers.{index}")
        self_attn: Sublayer
        if config.is_linear_attention(index):
            self_attn = _gated_delta_net(config, layer_ctx.child("linear_attn"))
        else:
            self_attn = _attention(config, layer_ctx.child("self_attn"), rotary_emb)
        layers.append(_decoder_layer(config, layer_ctx, self_attn))
    return DecoderModel(
        ops=ctx.ops,
        stage=ctx.stage,
        embed_tokens=embed_tokens,
        rotary_emb=rotary_emb,
        layers=layers,
        lm_head=ctx.lm_head(),
        draft=_mtp_layer(config, mtp_ctx, embed_tokens, rotary_emb) if has_mtp_layer else None,
        norm=_norm(config, model_ctx, "norm"),
        vision_tower=build_vision_tower(config, ctx),
    )


def build_vision_tower(config: AnyQwenConfig, ctx: BuildContext) -> QwenVisionTower | None:
    """Returns None if the tower is not wanted, or if the checkpoint leaves it out."""
    vision_ctx = ctx.unquantized().child(VISION_PREFIX)
    if config.vision and ctx.load_vision_tower and vision_ctx.weights.has_tensor("merger.norm.weight"):
        return QwenVisionTower(config.vision, vision_ctx)
    return None


def _norm(config: AnyQwenConfig, ctx: BuildContext, name: str) -> Norm:
    """Loads a zero-centred RMSNorm, which multiplies by 1 + weight."""
    stored = ctx.norm(name, config.rms_norm_eps)
    return replace(stored, weight=1 + stored.weight)


def _decoder_layer(config: AnyQwenConfig, ctx: BuildContext, self_attn: Sublayer) -> DecoderLayer:
    mlp_ctx = ctx.child("mlp")
    mlp = _moe(config, mlp_ctx) if isinstance(config, QwenMoeConfig) else MLP(mlp_ctx)
    return DecoderLayer(
        ctx.ops,
        input_layernorm=_norm(config, ctx, "input_layernorm"),
        self_attn=self_attn,
        post_attention_layernorm=_norm(config, ctx, "post_attention_layernorm"),
        mlp=mlp,
    )


def _gated_delta_net(config: AnyQwenConfig, ctx: BuildContext) -> GatedDeltaNet:
    return GatedDeltaNet(
        ctx,
        num_v_heads=config.linear_num_value_heads,
        num_k_heads=config.linear_num_key_heads,
        head_dim=config.linear_key_head_dim,
        eps=config.rms_norm_eps,
    )


def _attention(config: AnyQwenConfig, ctx: BuildContext, rotary_emb: RotaryEmbedding, lag: int = 0) -> Attention:
    return Attention(
        ctx,
        rotary_emb,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        q_norm=_norm(config, ctx, "q_norm"),
        k_norm=_norm(config, ctx, "k_norm"),
        output_gate=True,
        lag=lag,
    )


def _moe(config: QwenMoeConfig, ctx: BuildContext) -> FusedMoE:
    router = Router(
        bias=torch.zeros(config.num_experts, device=ctx.ops.device),
        chosen=config.num_experts_per_tok,
        shared=config.shared_expert_intermediate_size // config.moe_intermediate_size,
        normalized=True,
        scale=1.0,
        softmax=True,
    )
    return FusedMoE(
        ctx, router, shared_expert_name="shared_expert", gate_names=["gate.weight", "shared_expert_gate.weight"]
    )


def _mtp_layer(config: AnyQwenConfig, ctx: BuildContext, embed_tokens: Table, rotary_emb: RotaryEmbedding) -> MTPLayer:
    layer_ctx = ctx.child("layers.0")
    self_attn = _attention(config, layer_ctx.child("self_attn"), rotary_emb, lag=1)
    return MTPLayer(
        ctx,
        embed_tokens=embed_tokens,
        enorm=_norm(config, ctx, "pre_fc_norm_embedding"),
        hnorm=_norm(config, ctx, "pre_fc_norm_hidden"),
        norm=_norm(config, ctx, "norm"),
        eh_proj_name="fc.weight",
        mtp_block=_decoder_layer(config, layer_ctx, self_attn),
        cache_writers=[self_attn.write_cache],
        rotary_emb=rotary_emb,
    )


DENSE: ModelFamily[QwenDenseConfig] = ModelFamily(
    QwenDenseConfig.parse, schema, build, QwenProcessor, build_vision_tower
)
MOE: ModelFamily[QwenMoeConfig] = ModelFamily(QwenMoeConfig.parse, schema, build, QwenProcessor, build_vision_tower)
DENSE_TEXT: ModelFamily[QwenDenseConfig] = ModelFamily(QwenDenseConfig.parse_text_only, schema, build)
MOE_TEXT: ModelFamily[QwenMoeConfig] = ModelFamily(QwenMoeConfig.parse_text_only, schema, build)
