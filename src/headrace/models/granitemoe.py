"""Granite MoE: Llama's attention, routed experts without a shared one, and four constant multipliers.

transformers multiplies each sublayer's output by `residual_multiplier` before it adds that to the residual stream.
Here the stream is kept divided by that multiplier instead, which saves two op calls a layer. Only RMS norms read the
stream, and they give the same result if their epsilon is divided by the multiplier's square.
"""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from headrace.layers.attention import Attention
from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer
from headrace.layers.mlp import FusedMoE, softmax_router
from headrace.layers.rotary import RotaryEmbedding
from headrace.models import llama
from headrace.models.base import MAX_EXPERTS, ModelFamily
from headrace.models.decoder import DecoderModel
from headrace.weights.schema import Alias, Schema, fused_expert_aliases, mlp_specs, weight_specs, with_prefix


class GraniteMoeConfig(llama.LlamaConfig):
    """`intermediate_size` is the size of one expert."""

    rope_types_without_identity = ("default",)

    num_local_experts: Annotated[int, Field(gt=0, le=MAX_EXPERTS)] = 8
    num_experts_per_tok: PositiveInt = 2
    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0  # It takes the place of 1 / sqrt(head_dim).
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0  # The logits are divided by it.

    @property
    def active_expert_fraction(self) -> float:
        return self.num_experts_per_tok / self.num_local_experts

    @property
    def residual_norm_eps(self) -> float:
        """The norms' epsilon for a residual stream that is divided by `residual_multiplier`."""
        return self.rms_norm_eps / self.residual_multiplier / self.residual_multiplier

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok must not exceed num_local_experts")
        return self


def schema(config: GraniteMoeConfig) -> Schema:
    """Lists each expert's tensors by themselves. Checkpoints fuse them, under one of two spellings."""
    router_shape = (config.num_local_experts, config.hidden_size)
    moe = weight_specs({"router": router_shape})
    for index in range(config.num_local_experts):
        moe |= with_prefix(f"experts.{index}", mlp_specs(config.hidden_size, config.intermediate_size))

    aliases: dict[str, Alias] = {}
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}.block_sparse_moe"
        aliases |= fused_expert_aliases(
            f"{prefix}.experts", config.num_local_experts, config.hidden_size, config.intermediate_size
        )
        # The releases have the names that transformers 4 gave these tensors.
        aliases[f"{prefix}.input_linear.weight"] = aliases[f"{prefix}.experts.gate_up_proj"]
        aliases[f"{prefix}.output_linear.weight"] = aliases[f"{prefix}.experts.down_proj"]
        aliases[f"{prefix}.router.layer.weight"] = Alias((f"{prefix}.router.weight",), router_shape)
    mlps = [with_prefix("block_sparse_moe", moe)] * config.num_hidden_layers
    return replace(llama.schema_with_mlps(config, mlps), aliases=aliases)


def build(config: GraniteMoeConfig, ctx: BuildContext) -> DecoderModel:
    model_ctx = ctx.child("model")
    embed_tokens = model_ctx.embed_tokens()
    inv_freq, attention_factor = config.rope_frequencies()
    rotary_emb = RotaryEmbedding(model_ctx, inv_freq, attention_factor)
    layers = [
        _decoder_layer(config, model_ctx.child(f"layers.{index}"), rotary_emb)
        for index in ctx.stage.layers(config.num_hidden_layers)
    ]
    norm = model_ctx.norm("norm", config.residual_norm_eps)
    return DecoderModel(
        ops=ctx.ops,
        stage=ctx.stage,
        embed_tokens=embed_tokens,
        embedding_multiplier=config.embedding_multiplier / config.residual_multiplier,
        rotary_emb=rotary_emb,
        layers=layers,
        lm_head=ctx.lm_head(),
        norm=replace(norm, weight=norm.weight / config.logits_scaling),  # Dividing lm_head's input divides the logits.
        vision_tower=None,
    )


def _decoder_layer(config: GraniteMoeConfig, ctx: BuildContext, rotary_emb: RotaryEmbedding) -> DecoderLayer:
    self_attn = Attention(
        ctx.child("self_attn"),
        rotary_emb,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_kv_heads,
        head_dim=config.head_size,
        scaling=config.attention_multiplier,
    )
    router = softmax_router(ctx, config.num_local_experts, config.num_experts_per_tok)
    return DecoderLayer(
        ctx.ops,
        input_layernorm=ctx.norm("input_layernorm", config.residual_norm_eps),
        self_attn=self_attn,
        post_attention_layernorm=ctx.norm("post_attention_layernorm", config.residual_norm_eps),
        mlp=FusedMoE(ctx.child("block_sparse_moe"), router, gate_names=["router.weight"]),
    )


FAMILY = ModelFamily(GraniteMoeConfig.model_validate, schema, build)
