"""GLM-5.3-Flash's forward pass."""

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import Sublayer
from headrace.layers.hyper_connection import HyperConnection
from headrace.layers.latent_attention import Indexer
from headrace.layers.mlp import MLP, link_look_ahead
from headrace.layers.stage_input import read_stage_input
from headrace.models.base import ModelFamily
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.glm5_next.processor import GlmProcessor
from headrace.models.glm5_next.sublayers import build_hyper_connection, build_kda, build_mla, build_moe, build_mtp_layer
from headrace.models.glm5_next.tensors import LANGUAGE_MODEL_PREFIX, VISION_PREFIX, schema
from headrace.models.glm5_next.vision import GlmVisionTower
from headrace.ops.batch import Batch
from headrace.ops.types import STREAMS


class GlmModel:
    """Each decoder layer is two sublayers, attention and an MLP, each with its hyper-connection to four streams."""

    def __init__(self, config: GlmConfig, ctx: BuildContext) -> None:
        self.ops = ctx.ops
        self.stage = ctx.stage
        self.residual_width = STREAMS * config.hidden_size
        model_ctx = ctx.child(LANGUAGE_MODEL_PREFIX)
        mtp_ctx = model_ctx.child(f"layers.{config.num_hidden_layers}")
        has_mtp_layer = ctx.load_mtp and mtp_ctx.weights.has_tensor("enorm.weight")
        self.embed_tokens = model_ctx.embed_tokens(has_mtp_layer)
        self.sublayers: list[tuple[HyperConnection, Sublayer]] = []
        for index in ctx.stage.layers(config.num_hidden_layers):
            layer_ctx = model_ctx.child(f"layers.{index}")

            self_attn: Sublayer
            if config.is_linear_attention(index):
                self_attn = build_kda(config, layer_ctx.child("self_attn"))
            elif config.indexer_types[index] == "full":
                indexer = Indexer(layer_ctx.child("self_attn.indexer"), topk_tokens=config.index_topk)
                self_attn = build_mla(config, layer_ctx.child("self_attn"), indexer)
            else:
                self_attn = build_mla(config, layer_ctx.child("self_attn"), indexer.reuse_selection)

            mlp: Sublayer
            if config.mlp_layer_types[index] == "dense":
                mlp = MLP(layer_ctx.child("mlp"), config.swiglu_limit)
            else:
                mlp = build_moe(config, layer_ctx.child("mlp"))

            attn_hc = build_hyper_connection(config, layer_ctx, "hc_attn", "input_layernorm")
            ffn_hc = build_hyper_connection(config, layer_ctx, "hc_ffn", "post_attention_layernorm")
            self.sublayers += [(attn_hc, self_attn), (ffn_hc, mlp)]
        link_look_ahead(sublayer for _, sublayer in self.sublayers)
        self.norm = model_ctx.norm("norm", config.rms_norm_eps)
        self.lm_head = ctx.lm_head()
        self.draft = build_mtp_layer(config, mtp_ctx, self.embed_tokens) if has_mtp_layer else None
        self.vision_tower = build_vision_tower(config, ctx)

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the hidden states after the final norm, [tokens, hidden], or before the last stage the streams."""
        if self.stage.is_first:
            streams = self.ops.embed(self.embed_tokens, batch, STREAMS)  # [tokens, 4 * hidden]
        else:
            streams = read_stage_input(self.ops, batch)
        for hyper_connection, sublayer in self.sublayers:
            hyper_connection(streams, sublayer, batch)
        if not self.stage.is_last:
            return streams
        hidden = self.ops.merge_streams(streams, self.norm)
        if self.draft:
            self.draft.update_caches(hidden, batch)
        return hidden


def build_vision_tower(config: GlmConfig, ctx: BuildContext) -> GlmVisionTower | None:
    """Returns None if the tower is not wanted, or if the checkpoint leaves it out."""
    vision_ctx = ctx.unquantized().child(VISION_PREFIX)
    if config.vision and ctx.load_vision_tower and vision_ctx.weights.has_tensor("post_layernorm.weight"):
        return GlmVisionTower(config.vision, vision_ctx)
    return None


FAMILY = ModelFamily(GlmConfig.parse, schema, GlmModel, GlmProcessor, build_vision_tower)
