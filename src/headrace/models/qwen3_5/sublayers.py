"""Builds the layers of `headrace.layers` with the sizes in a Qwen hybrid's configuration."""

from dataclasses import replace

from headrace.layers.attention import Attention, SelectTopK
from headrace.layers.build_context import BuildContext
from headrace.layers.gated_delta_net import GatedDeltaNet
from headrace.layers.mlp import FusedMoE, softmax_router
from headrace.layers.rotary import MRotaryEmbedding, RotaryEmbedding
from headrace.models.qwen3_5.config import QwenConfig, QwenMoeConfig
from headrace.ops.types import Norm


def zero_centered_norm(config: QwenConfig, ctx: BuildContext, name: str) -> Norm:
    """Loads an RMSNorm that multiplies by 1 + weight."""
    stored = ctx.norm(name, config.rms_norm_eps)
    return replace(stored, weight=1 + stored.weight)


def build_rotary_emb(config: QwenConfig, ctx: BuildContext) -> RotaryEmbedding:
    inv_freq, attention_factor = config.rope_frequencies()
    if not config.has_multimodal_form:
        return RotaryEmbedding(ctx, inv_freq, attention_factor)
    return MRotaryEmbedding(ctx, inv_freq, attention_factor, config.mrope_axes())


def build_gated_delta_net(config: QwenConfig, ctx: BuildContext) -> GatedDeltaNet:
    return GatedDeltaNet(
        ctx,
        num_v_heads=config.linear_num_value_heads,
        num_k_heads=config.linear_num_key_heads,
        head_dim=config.linear_key_head_dim,
        eps=config.rms_norm_eps,
        silu_gate=config.has_silu_output_gate,
        interleaved=config.has_interleaved_projections,
    )


def build_attention(
    config: QwenConfig,
    ctx: BuildContext,
    rotary_emb: RotaryEmbedding,
    lag: int = 0,
    select_topk: SelectTopK | None = None,
) -> Attention:
    return Attention(
        ctx,
        rotary_emb,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        q_norm=zero_centered_norm(config, ctx, "q_norm"),
        k_norm=zero_centered_norm(config, ctx, "k_norm"),
        output_gate=True,
        select_topk=select_topk,
        lag=lag,
    )


def build_moe(config: QwenMoeConfig, ctx: BuildContext) -> FusedMoE:
    num_shared = config.shared_expert_intermediate_size // config.moe_intermediate_size
    router = softmax_router(ctx, config.num_experts, config.num_experts_per_tok, num_shared)
    return FusedMoE(
        ctx, router, shared_expert_name="shared_expert", gate_names=["gate.weight", "shared_expert_gate.weight"]
    )
