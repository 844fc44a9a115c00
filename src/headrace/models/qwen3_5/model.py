"""Builds Qwen3.5 from the layers of `headrace.layers`. `DecoderModel` has its forward pass."""

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer, Sublayer
from headrace.layers.mlp import MLP
from headrace.layers.mtp import MTPLayer, PreNormMTPLayer
from headrace.layers.rotary import RotaryEmbedding
from headrace.models.base import ModelFamily
from headrace.models.decoder import DecoderModel
from headrace.models.qwen3_5.config import AnyQwenConfig, QwenDenseConfig, QwenMoeConfig
from headrace.models.qwen3_5.processor import QwenProcessor
from headrace.models.qwen3_5.sublayers import (
    build_attention,
    build_gated_delta_net,
    build_moe,
    build_rotary_emb,
    zero_centered_norm,
)
from headrace.models.qwen3_5.tensors import MTP_PREFIX, VISION_PREFIX, language_model_prefix, schema
from headrace.models.qwen3_5.vision import QwenVisionTower
from headrace.ops.matrix import Table


def build(config: AnyQwenConfig, ctx: BuildContext) -> DecoderModel:
    model_ctx = ctx.child(language_model_prefix(config))
    mtp_ctx = ctx.child(MTP_PREFIX)
    has_mtp_layer = ctx.load_mtp and mtp_ctx.weights.has_tensor("norm.weight")
    embed_tokens = model_ctx.embed_tokens(has_mtp_layer)
    rotary_emb = build_rotary_emb(config, model_ctx)
    layers = []
    for index in ctx.stage.layers(config.num_hidden_layers):
        layer_ctx = model_ctx.child(f"layers.{index}")
        self_attn: Sublayer
        if config.is_linear_attention(index):
            self_attn = build_gated_delta_net(config, layer_ctx.child("linear_attn"))
        else:
            self_attn = build_attention(config, layer_ctx.child("self_attn"), rotary_emb)
        layers.append(_decoder_layer(config, layer_ctx, index, self_attn))
    return DecoderModel(
        ops=ctx.ops,
        stage=ctx.stage,
        embed_tokens=embed_tokens,
        rotary_emb=rotary_emb,
        layers=layers,
        lm_head=ctx.lm_head(),
        draft=_mtp_layer(config, mtp_ctx, embed_tokens, rotary_emb) if has_mtp_layer else None,
        norm=zero_centered_norm(config, model_ctx, "norm"),
        vision_tower=build_vision_tower(config, ctx),
    )


def build_vision_tower(config: AnyQwenConfig, ctx: BuildContext) -> QwenVisionTower | None:
    """Returns None if the tower is not wanted, or if the checkpoint leaves it out."""
    vision_ctx = ctx.unquantized().child(VISION_PREFIX)
    if config.vision and ctx.load_vision_tower and vision_ctx.weights.has_tensor("merger.norm.weight"):
        return QwenVisionTower(config.vision, vision_ctx)
    return None


def _decoder_layer(config: AnyQwenConfig, ctx: BuildContext, index: int, self_attn: Sublayer) -> DecoderLayer:
    mlp_ctx = ctx.child("mlp")
    mlp: Sublayer
    if isinstance(config, QwenMoeConfig) and config.dense_mlp_size(index) is None:
        mlp = build_moe(config, mlp_ctx)
    else:
        mlp = MLP(mlp_ctx)
    return DecoderLayer(
        ctx.ops,
        input_layernorm=zero_centered_norm(config, ctx, "input_layernorm"),
        self_attn=self_attn,
        post_attention_layernorm=zero_centered_norm(config, ctx, "post_attention_layernorm"),
        mlp=mlp,
    )


def _mtp_layer(config: AnyQwenConfig, ctx: BuildContext, embed_tokens: Table, rotary_emb: RotaryEmbedding) -> MTPLayer:
    layer_ctx = ctx.child("layers.0")
    self_attn = build_attention(config, layer_ctx.child("self_attn"), rotary_emb, lag=1)
    return PreNormMTPLayer(
        ctx,
        embed_tokens=embed_tokens,
        enorm=zero_centered_norm(config, ctx, "pre_fc_norm_embedding"),
        hnorm=zero_centered_norm(config, ctx, "pre_fc_norm_hidden"),
        norm=zero_centered_norm(config, ctx, "norm"),
        eh_proj_name="fc.weight",
        mtp_block=_decoder_layer(config, layer_ctx, 0, self_attn),
        cache_writers=[self_attn.write_cache],
        rotary_emb=rotary_emb,
    )


DENSE: ModelFamily[QwenDenseConfig] = ModelFamily(
    QwenDenseConfig.parse, schema, build, QwenProcessor, build_vision_tower
)
MOE: ModelFamily[QwenMoeConfig] = ModelFamily(QwenMoeConfig.parse, schema, build, QwenProcessor, build_vision_tower)
DENSE_TEXT: ModelFamily[QwenDenseConfig] = ModelFamily(QwenDenseConfig.parse_text_only, schema, build)
MOE_TEXT: ModelFamily[QwenMoeConfig] = ModelFamily(QwenMoeConfig.parse_text_only, schema, build)
