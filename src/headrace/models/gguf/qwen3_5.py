"""Qwen3.5's language model, dense or with experts, in a GGUF file. The other Qwen hybrids share most of it."""

from torch import Tensor

from headrace.models.gguf import decoder
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.qwen3_5.config import AnyQwenConfig, QwenMoeConfig
from headrace.models.qwen3_5.tensors import LANGUAGE_MODEL_PREFIX, MTP_PREFIX, language_model_prefix
from headrace.weights.gguf.sources import AxisSwap

LAYER_NAMES = {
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
LAYER_NORM_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}


def dense_config(metadata: Metadata) -> Json:
    return _config(metadata) | {"intermediate_size": metadata.integer("feed_forward_length")}


def moe_config(metadata: Metadata) -> Json:
    return _config(metadata) | expert_fields(metadata)


def expert_fields(metadata: Metadata) -> Json:
    shared_size = metadata.integer("expert_shared_feed_forward_length")
    return decoder.routed_expert_fields(metadata) | {"shared_expert_intermediate_size": shared_size}


def _config(metadata: Metadata) -> Json:
    metadata.require("rope.section_order", ["tyxz"], "M-RoPE with its axes in that order")
    fields = hybrid_fields(metadata)
    fields["rope_parameters"]["mrope_section"] = metadata.integers("rope.dimension_sections", 3)
    return fields


def hybrid_fields(metadata: Metadata) -> Json:
    """Returns the fields of config.json that every Qwen hybrid has."""
    fields = decoder.decoder_fields(metadata) | decoder.attention_fields(metadata)
    num_v_heads = metadata.integer("ssm.time_step_rank")
    rotary_factor = metadata.integer("rope.dimension_count", fields["head_dim"]) / fields["head_dim"]
    return fields | {
        "mtp_num_hidden_layers": decoder.num_mtp_layers(metadata),
        "layer_types": _layer_types(metadata, fields["num_hidden_layers"]),
        "linear_num_key_heads": metadata.integer("ssm.group_count"),
        "linear_num_value_heads": num_v_heads,
        "linear_key_head_dim": metadata.integer("ssm.state_size"),
        "linear_value_head_dim": metadata.integer("ssm.inner_size") // num_v_heads,
        "linear_conv_kernel_dim": metadata.integer("ssm.conv_kernel"),
        "rope_parameters": decoder.rope_parameters(metadata) | {"partial_rotary_factor": rotary_factor},
    }


def _layer_types(metadata: Metadata, num_layers: int) -> list[str]:
    if "attention.recurrent_layers" in metadata:
        is_linear = metadata.integers("attention.recurrent_layers", num_layers)
    else:
        interval = metadata.integer("full_attention_interval", 4)
        is_linear = [(index + 1) % interval != 0 for index in range(num_layers)]
    return ["linear_attention" if each else "full_attention" for each in is_linear]


def map_tensors(config: AnyQwenConfig, tensors: TensorMap) -> None:
    map_without_reordering(config, tensors)
    for index in range(config.num_hidden_layers):
        _map_gated_delta_net(config, tensors, f"{LANGUAGE_MODEL_PREFIX}.layers.{index}.linear_attn.", f"blk.{index}.")


def map_without_reordering(config: AnyQwenConfig, tensors: TensorMap) -> None:
    """Maps every tensor as if the value heads of Gated DeltaNet were in the checkpoint's order."""
    num_layers = config.num_hidden_layers
    prefix = language_model_prefix(config)
    decoder.map_embeddings(tensors, prefix)
    map_zero_centered_norms(tensors, f"{prefix}.", "", {"norm": "output_norm"})
    for index in range(num_layers):
        _map_layer(config, tensors, f"{prefix}.layers.{index}.", f"blk.{index}.")

    # The file has the MTP layer as one more block.
    _map_layer(config, tensors, f"{MTP_PREFIX}.layers.0.", f"blk.{num_layers}.")
    tensors.rename(f"{MTP_PREFIX}.", f"blk.{num_layers}.nextn.", {"fc": "eh_proj"})
    map_zero_centered_norms(tensors, f"{MTP_PREFIX}.", f"blk.{num_layers}.nextn.", MTP_NORM_NAMES)
    decoder.ignore_mtp_copies(tensors, num_layers)


def map_zero_centered_norms(tensors: TensorMap, prefix: str, stored_prefix: str, names: dict[str, str]) -> None:
    tensors.rename(prefix, stored_prefix, names)
    for name in names:
        tensors.update(f"{prefix}{name}.weight", unfold=_unfold_norm)


def _map_layer(config: AnyQwenConfig, tensors: TensorMap, prefix: str, block: str) -> None:
    decoder.map_layer(tensors, prefix, block, LAYER_NAMES)
    map_zero_centered_norms(tensors, prefix, block, LAYER_NORM_NAMES)
    tensors.update(f"{prefix}linear_attn.A_log", unfold=decoder.unfold_decay)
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

    # Recent converters join the projections that have the same input.
    tensors.fuse_if_stored(f"{block}attn_qkv_gate.weight", [f"{prefix}in_proj_{x}.weight" for x in ("qkv", "z")])
    tensors.fuse_if_stored(f"{block}ssm_beta_alpha.weight", [f"{prefix}in_proj_{x}.weight" for x in "ba"])


def _unfold_norm(stored: Tensor) -> Tensor:
    """The converter has added 1 to the weight. Subtracting it, and adding it again in the layer, are both exact."""
    return stored - 1
