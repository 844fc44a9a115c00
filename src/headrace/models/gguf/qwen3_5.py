"""Qwen3.5's language model, dense or with experts, in a GGUF file."""

from torch import Tensor

from headrace.models.gguf import decoder
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.qwen3_5.config import AnyQwenConfig, QwenMoeConfig
from headrace.models.qwen3_5.tensors import LANGUAGE_MODEL_PREFIX, MTP_PREFIX
from headrace.weights.gguf.sources import AxisSwap

LAYER_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
}
MTP_NORM_NAMES = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
ZERO_CENTERED_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


def dense_config(metadata: Metadata) -> Json:
    return _config(metadata) | {"intermediate_size": metadata.integer("feed_forward_length")}


def moe_config(metadata: Metadata) -> Json:
    return _config(metadata) | {
        "num_experts": decoder.num_experts(metadata),
        "num_experts_per_tok": metadata.integer("expert_used_count"),
        "moe_intermediate_size": metadata.integer("expert_feed_forward_length"),
        "shared_expert_intermediate_size": metadata.integer("expert_shared_feed_forward_length"),
    }


def _config(metadata: Metadata) -> Json:
    fields = decoder.decoder_fields(metadata) | decoder.attention_fields(metadata)
    num_v_heads = metadata.integer("ssm.time_step_rank")
    return fields | {
        "mtp_num_hidden_layers": decoder.num_mtp_layers(metadata),
        "layer_types": _layer_types(metadata, fields["num_hidden_layers"]),
        "linear_num_key_heads": metadata.integer("ssm.group_count"),
        "linear_num_value_heads": num_v_heads,
        "linear_key_head_dim": metadata.integer("ssm.state_size"),
        "linear_value_head_dim": metadata.integer("ssm.inner_size") // num_v_heads,
        "linear_conv_kernel_dim": metadata.integer("ssm.conv_kernel"),
        "rope_parameters": _mrope_parameters(metadata, fields["head_dim"]),
    }


def _layer_types(metadata: Metadata, num_layers: int) -> list[str]:
    if "attention.recurrent_layers" in metadata:
        is_linear = metadata.integers("attention.recurrent_layers", num_layers)
    else:
        interval = metadata.integer("full_attention_interval", 4)
        is_linear = [(index + 1) % interval != 0 for index in range(num_layers)]
    return ["linear_attention" if each else "full_attention" for each in is_linear]


def _mrope_parameters(metadata: Metadata, head_dim: int) -> Json:
    metadata.require("rope.section_order", ["tyxz"], "M-RoPE with its axes in that order")
    return decoder.rope_parameters(metadata) | {
        "partial_rotary_factor": metadata.integer("rope.dimension_count", head_dim) / head_dim,
        "mrope_section": metadata.integers("rope.dimension_sections", 3),
    }


def map_tensors(config: AnyQwenConfig, tensors: TensorMap) -> None:
    num_layers = config.num_hidden_layers
    decoder.map_embeddings(tensors, LANGUAGE_MODEL_PREFIX)
    tensors.update(f"{LANGUAGE_MODEL_PREFIX}.norm.weight", unfold=_unfold_norm)
    for index in range(num_layers):
        _map_layer(config, tensors, f"{LANGUAGE_MODEL_PREFIX}.layers.{index}.", f"blk.{index}.")

    # The file has the MTP layer as one more block.
    _map_layer(config, tensors, f"{MTP_PREFIX}.layers.0.", f"blk.{num_layers}.")
    tensors.rename(f"{MTP_PREFIX}.", f"blk.{num_layers}.nextn.", MTP_NORM_NAMES | {"fc": "eh_proj"})
    for name in MTP_NORM_NAMES:
        tensors.update(f"{MTP_PREFIX}.{name}.weight", unfold=_unfold_norm)
    decoder.ignore_mtp_copies(tensors, num_layers)


def _map_layer(config: AnyQwenConfig, tensors: TensorMap, prefix: str, block: str) -> None:
    decoder.map_layer(tensors, prefix, block, LAYER_NAMES)
    for name in ZERO_CENTERED_NORMS:
        tensors.update(f"{prefix}{name}.weight", unfold=_unfold_norm)
    _map_gated_delta_net(config, tensors, f"{prefix}linear_attn.", block)
    if isinstance(config, QwenMoeConfig):
        tensors.stack_experts(f"{prefix}mlp.experts.", block, config.num_experts)


def _map_gated_delta_net(config: AnyQwenConfig, tensors: TensorMap, prefix: str, block: str) -> None:
    """The checkpoint groups value heads by their key head. The file has every key head's first, then their second."""
    num_k_heads = config.linear_num_key_heads
    group_size = config.linear_num_value_heads // num_k_heads
    head_dim = config.linear_value_head_dim
    heads = AxisSwap((1, num_k_heads, group_size, 1))
    channels = AxisSwap((1, num_k_heads, group_size, head_dim))
    qkv_channels = AxisSwap(channels.shape, start=2 * num_k_heads * head_dim)
    for name in ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"):
        tensors.update(prefix + name, row_order=heads)
    for name in ("in_proj_qkv.weight", "conv1d.weight"):
        tensors.update(prefix + name, row_order=qkv_channels)
    tensors.update(f"{prefix}in_proj_z.weight", row_order=channels)
    tensors.update(f"{prefix}out_proj.weight", column_order=channels)
    tensors.update(f"{prefix}A_log", unfold=decoder.unfold_decay)

    # Recent converters join the projections that have the same input.
    tensors.fuse_if_stored(f"{block}attn_qkv_gate.weight", [f"{prefix}in_proj_{x}.weight" for x in ("qkv", "z")])
    tensors.fuse_if_stored(f"{block}ssm_beta_alpha.weight", [f"{prefix}in_proj_{x}.weight" for x in "ba"])


def _unfold_norm(stored: Tensor) -> Tensor:
    """The converter has added 1 to the weight. Subtracting it, and adding it again in the layer, are both exact."""
    return stored - 1
