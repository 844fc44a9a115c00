"""The model."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import DecoderLayer, Sublayer
from headrace.layers.gated_delta_net import GatedDeltaNet
from headrace.layers.mlp import Experts, Mlp
from headrace.layers.mtp import MTPLayer
from headrace.layers.rotary import AxialRotary, Rotary
from headrace.models.base import Family
from headrace.models.decoder import Decoder
from headrace.models.qwen3_5.config import DenseConfig, MoeConfig
from headrace.models.qwen3_5.processor import QwenSight
from headrace.models.qwen3_5.tensors import DRAFT, VISION, Config, schema, trunk_prefix
from headrace.models.qwen3_5.vision import QwenTower
from headrace.ops.types import Norm, Router


def build(c: Config, kit: BuildContext) -> Decoder:
    text = kit.at(trunk_prefix(c))
    embedding, rotary, blocks = text.weights.table("embed_tokens.weight"), AxialRotary(text, *c.frequencies()), []
    for index in range(c.num_hidden_layers):
        layer = text.at(f"layers.{index}")
        blocks.append(_block(c, layer, _delta_net(c, layer) if c.is_linear(index) else _attention(c, layer, rotary)))
    head = kit.head()
    draft = _draft(c, kit.at(DRAFT), embedding, rotary)
    return Decoder(kit.ops, embedding, rotary, blocks, _norm(c, text, "norm"), head, tower(c, kit), draft)


def tower(c: Config, kit: BuildContext) -> QwenTower | None:
    own = kit.for_tower().at(VISION)
    return QwenTower(c.vision, own) if c.vision and kit.images and own.weights.holds("merger.norm.weight") else None


def _norm(c: Config, kit: BuildContext, name: str) -> Norm:
    """Qwen3.5 stores these weights less one."""
    stored = kit.norm(name, c.rms_norm_eps)
    return replace(stored, weight=1 + stored.weight)


def _block(c: Config, kit: BuildContext, attention: Sublayer) -> DecoderLayer:
    mlp = _experts(c, kit.at("mlp")) if isinstance(c, MoeConfig) else Mlp(kit.at("mlp"))
    return DecoderLayer(
        kit.ops, _norm(c, kit, "input_layernorm"), attention, _norm(c, kit, "post_attention_layernorm"), mlp
    )


def _delta_net(c: Config, layer: BuildContext) -> GatedDeltaNet:
    sizes = dict(heads=c.linear_num_value_heads, key_heads=c.linear_num_key_heads, dim=c.linear_key_head_dim)
    return GatedDeltaNet(layer.at("linear_attn"), **sizes, eps=c.rms_norm_eps)


def _attention(c: Config, layer: BuildContext, rotary: Rotary, lag: int = 0) -> Attention:
    kit, heads, key_heads = layer.at("self_attn"), c.num_attention_heads, c.num_key_value_heads
    norms = _norm(c, kit, "q_norm"), _norm(c, kit, "k_norm")
    return Attention(kit, rotary, heads=heads, key_heads=key_heads, dim=c.head_dim, norms=norms, gated=True, lag=lag)


def _experts(c: MoeConfig, kit: BuildContext) -> Experts:
    shared = c.shared_expert_intermediate_size // c.moe_intermediate_size
    router = Router(torch.zeros(c.num_experts, device=kit.ops.device), c.num_experts_per_tok, shared, True, 1.0, True)
    return Experts(kit, router, "shared_expert", gates=["gate.weight", "shared_expert_gate.weight"])


def _draft(c: Config, kit: BuildContext, embedding: Tensor, rotary: Rotary) -> MTPLayer | None:
    if not (kit.drafts and kit.weights.holds("norm.weight")):
        return None
    attention = _attention(c, layer := kit.at("layers.0"), rotary, lag=1)
    norms = [_norm(c, kit, name) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    return MTPLayer(kit, embedding, "fc.weight", norms, _block(c, layer, attention), [attention.store], rotary)


DENSE: Family[DenseConfig] = Family(DenseConfig.parse, schema, build, QwenSight, tower)
MOE: Family[MoeConfig] = Family(MoeConfig.parse, schema, build, QwenSight, tower)
DENSE_TEXT: Family[DenseConfig] = Family(DenseConfig.parse_text_only, schema, build)
MOE_TEXT: Family[MoeConfig] = Family(MoeConfig.parse_text_only, schema, build)
