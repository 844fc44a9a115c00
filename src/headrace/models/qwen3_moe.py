"""Qwen3 MoE, such as Qwen3-30B-A3B and Qwen3-Coder: dense Qwen3's attention, and experts without a shared one."""

from dataclasses import replace
from functools import partial
from typing import Literal

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import Sublayer
from headrace.layers.mlp import MLP, FusedMoE, softmax_router
from headrace.models import llama
from headrace.models.base import ModelFamily
from headrace.models.decoder import DecoderModel
from headrace.models.moe import MixedMoeConfig
from headrace.weights.schema import Alias, Schema, fused_expert_aliases, mlp_specs, weight_specs, with_prefix


class Qwen3MoeConfig(MixedMoeConfig, llama.LlamaConfig):
    rope_types_without_identity = ("default",)
    has_qk_norm = True

    norm_topk_prob: bool = False  # This is transformers' default. Every release sets it to true.
    use_sliding_window: Literal[False] = False


def schema(config: Qwen3MoeConfig) -> Schema:
    """Lists each expert's tensors by themselves, as the releases have them. A checkpoint may also fuse them."""
    hidden_size = config.hidden_size
    dense = with_prefix("mlp", mlp_specs(hidden_size, config.intermediate_size))
    moe = weight_specs({"mlp.gate": (config.num_experts, hidden_size)})
    for index in range(config.num_experts):
        moe |= with_prefix(f"mlp.experts.{index}", mlp_specs(hidden_size, config.moe_intermediate_size))

    layers = range(config.num_hidden_layers)
    aliases: dict[str, Alias] = {}
    for index in filter(config.is_moe_layer, layers):
        aliases |= fused_expert_aliases(
            f"model.layers.{index}.mlp.experts", config.num_experts, hidden_size, config.moe_intermediate_size
        )
    mlps = [moe if config.is_moe_layer(index) else dense for index in layers]
    return replace(llama.schema_with_mlps(config, mlps), aliases=aliases)


def build(config: Qwen3MoeConfig, ctx: BuildContext) -> DecoderModel:
    return llama.build(config, ctx, build_mlp=partial(_build_mlp, config))


def _build_mlp(config: Qwen3MoeConfig, ctx: BuildContext, layer: int) -> Sublayer:
    if not config.is_moe_layer(layer):
        return MLP(ctx)
    return FusedMoE(ctx, softmax_router(ctx, config.num_experts, config.num_experts_per_tok))


FAMILY = ModelFamily(Qwen3MoeConfig.model_validate, schema, build)
