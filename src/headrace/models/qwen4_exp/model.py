"""Qwen3.8-Flash-Next's forward pass."""

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import Sublayer
from headrace.layers.gated_residual import GatedResidual, GatedResidualLayer
from headrace.layers.mlp import link_look_ahead
from headrace.layers.mtp import GatedResidualMTPLayer
from headrace.layers.per_layer_embedding import NGramEmbedding, PerLayerEmbedding
from headrace.layers.qsa_indexer import QSAIndexer
from headrace.layers.rotary import RotaryEmbedding
from headrace.layers.stage_input import read_stage_input
from headrace.models.base import ModelFamily
from headrace.models.qwen3_5.model import build_vision_tower
from headrace.models.qwen3_5.processor import QwenProcessor
from headrace.models.qwen3_5.sublayers import (
    build_attention,
    build_gated_delta_net,
    build_moe,
    build_rotary_emb,
    zero_centered_norm,
)
from headrace.models.qwen3_5.tensors import MTP_PREFIX, language_model_prefix
from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from headrace.models.qwen4_exp.tensors import MIXER, ngram_shards, schema
from headrace.ops.batch import Batch
from headrace.ops.matrix import Table


class Qwen4ExpModel:
    """Gated DeltaNet and sparse attention on gated residual streams. Some layers first add an n-gram embedding."""

    def __init__(self, config: Qwen4ExpConfig, ctx: BuildContext) -> None:
        self.ops = ctx.ops
        self.stage = ctx.stage
        self.num_streams = config.hc_count
        self.residual_width = config.residual_width
        model_ctx = ctx.child(language_model_prefix(config))
        mtp_ctx = ctx.child(MTP_PREFIX)
        has_mtp_layer = ctx.load_mtp and mtp_ctx.weights.has_tensor("pre_fc_norm_hidden.weight")
        self.embed_tokens = model_ctx.embed_tokens(has_mtp_layer)
        self.rotary_emb = build_rotary_emb(config, model_ctx)
        self.layers: dict[int, GatedResidualLayer] = {}
        self.per_layer_embeddings: dict[int, PerLayerEmbedding] = {}
        for index in ctx.stage.layers(config.num_hidden_layers):
            layer_ctx = model_ctx.child(f"layers.{index}")
            if index in config.ple_layers:
                self.per_layer_embeddings[index] = _per_layer_embedding(config, layer_ctx.child("ple"), index)
            self_attn: Sublayer
            if config.is_linear_attention(index):
                self_attn = build_gated_delta_net(config, layer_ctx.child("linear_attn"))
            else:
                self_attn, _ = _sparse_attention(config, layer_ctx.child("self_attn"), self.rotary_emb)
            self.layers[index] = _decoder_layer(config, layer_ctx, self_attn)
        link_look_ahead(layer.mlp for layer in self.layers.values())
        self.mixer = _gated_residual(config, model_ctx.child(MIXER), has_inject=False) if ctx.stage.is_last else None
        self.lm_head = ctx.lm_head()
        self.draft = _mtp_layer(config, mtp_ctx, self.embed_tokens, self.rotary_emb) if has_mtp_layer else None
        self.vision_tower = build_vision_tower(config, ctx)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the mixed streams, [tokens, hidden], or before the last stage the streams themselves."""
        for ple in self.per_layer_embeddings.values():
            ple.embedding.prefetch(batch)
        self.rotary_emb.update(batch)
        if self.stage.is_first:
            streams = self.ops.embed(self.embed_tokens, batch, self.num_streams)  # [tokens, streams * hidden]
        else:
            streams = read_stage_input(self.ops, batch)
        for index, layer in self.layers.items():
            if index in self.per_layer_embeddings:
                self.per_layer_embeddings[index](streams, batch)
            layer(streams, batch)
        if self.mixer is None:
            return streams
        hidden, _ = self.mixer.read(streams)
        if self.draft:
            self.draft.update_caches(streams, batch)
        return hidden


def _gated_residual(config: Qwen4ExpConfig, ctx: BuildContext, has_inject: bool = True) -> GatedResidual:
    return GatedResidual(ctx, zero_centered_norm(config, ctx, "hc_norm"), config.hc_count, has_inject=has_inject)


def _decoder_layer(config: Qwen4ExpConfig, ctx: BuildContext, self_attn: Sublayer) -> GatedResidualLayer:
    return GatedResidualLayer(
        attn_hyper_connection=_gated_residual(config, ctx.child("attn_hyper_connection")),
        self_attn=self_attn,
        mlp_hyper_connection=_gated_residual(config, ctx.child("mlp_hyper_connection")),
        mlp=build_moe(config, ctx.child("mlp")),
    )


def _sparse_attention(
    config: Qwen4ExpConfig, ctx: BuildContext, rotary_emb: RotaryEmbedding, lag: int = 0
) -> tuple[Attention, QSAIndexer]:
    indexer_ctx = ctx.child("indexer")
    indexer = QSAIndexer(
        indexer_ctx,
        rotary_emb,
        q_norm=zero_centered_norm(config, indexer_ctx, "q_layernorm"),
        k_norm=zero_centered_norm(config, indexer_ctx, "k_layernorm"),
        topk_tokens=config.indexer_budget,
        pool_size=config.indexer_compress_ratio,
        lag=lag,
    )
    return build_attention(config, ctx, rotary_emb, lag, select_topk=indexer), indexer


def _per_layer_embedding(config: Qwen4ExpConfig, ctx: BuildContext, layer: int) -> PerLayerEmbedding:
    embedding = NGramEmbedding(
        ctx.child("ple_embedding"),
        shard_names=[f"ngram_embedding.{name}" for name in ngram_shards(config, layer)],
        eos_token_id=config.ngram_eos_token_id,
    )
    return PerLayerEmbedding(
        ctx,
        embedding,
        norm_key=zero_centered_norm(config, ctx, "norm_key"),
        norm_query=zero_centered_norm(config, ctx, "norm_query"),
        norm_conv=zero_centered_norm(config, ctx, "norm_conv"),
        num_streams=config.hc_count,
        dilation=config.ngram_size,
    )


def _mtp_layer(
    config: Qwen4ExpConfig, ctx: BuildContext, embed_tokens: Table, rotary_emb: RotaryEmbedding
) -> GatedResidualMTPLayer:
    layer_ctx = ctx.child("layers.0")
    self_attn, indexer = _sparse_attention(config, layer_ctx.child("self_attn"), rotary_emb, lag=1)
    return GatedResidualMTPLayer(
        ctx,
        embed_tokens=embed_tokens,
        enorm=zero_centered_norm(config, ctx, "pre_fc_norm_embedding"),
        hnorm=zero_centered_norm(config, ctx, "pre_fc_norm_hidden"),
        mtp_block=_decoder_layer(config, layer_ctx, self_attn),
        mixer=_gated_residual(config, ctx.child(MIXER), has_inject=False),
        cache_writers=[self_attn.write_cache, indexer.write_cache],
        rotary_emb=rotary_emb,
    )


FAMILY: ModelFamily[Qwen4ExpConfig] = ModelFamily(
    Qwen4ExpConfig.parse, schema, Qwen4ExpModel, QwenProcessor, build_vision_tower
)
TEXT: ModelFamily[Qwen4ExpConfig] = ModelFamily(Qwen4ExpConfig.parse_text_only, schema, Qwen4ExpModel)
