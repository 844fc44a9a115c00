"""Llama, Qwen2, Qwen3, Qwen3 MoE and Granite MoE in GGUF files. SmolVLM's language model is stored as a Llama."""

import numpy as np

from headrace.models.gguf import decoder
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.granitemoe import GraniteMoeConfig
from headrace.models.llama import LlamaConfig
from headrace.models.qwen3_moe import Qwen3MoeConfig
from headrace.weights.gguf.sources import AxisSwap

ROPE_FACTORS = "rope_freqs.weight"


def dense_config(metadata: Metadata) -> Json:
    metadata.require("expert_count", [0], "this architecture with experts, such as Mixtral")
    return _config(metadata)


def qwen_moe_config(metadata: Metadata) -> Json:
    return _config(metadata) | decoder.routed_expert_fields(metadata) | decoder.all_moe_layer_fields(metadata)


def granite_config(metadata: Metadata) -> Json:
    """llama.cpp takes a multiplier of 0 to mean that there is none."""
    metadata.require("expert_shared_feed_forward_length", [0], "Granite with a shared expert")
    config = _config(metadata)
    return config | {
        "num_local_experts": decoder.num_experts(metadata),
        "num_experts_per_tok": metadata.integer("expert_used_count"),
        "embedding_multiplier": metadata.number("embedding_scale", 0.0) or 1.0,
        "attention_multiplier": metadata.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "residual_multiplier": metadata.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": metadata.number("logit_scale"),
    }


def _config(metadata: Metadata) -> Json:
    config = decoder.decoder_fields(metadata) | decoder.attention_fields(metadata)
    metadata.require("rope.dimension_count", [config["head_dim"]], "this architecture with RoPE on part of a head")
    config["intermediate_size"] = metadata.integer("feed_forward_length")
    config["rope_parameters"] = decoder.rope_parameters(metadata)
    factors = metadata.file.tensors.get(ROPE_FACTORS)
    if factors:
        if factors.shape != (config["head_dim"] // 2,):
            metadata.refuse(f"{ROPE_FACTORS} has shape {list(factors.shape)}, not [{config['head_dim'] // 2}]")
        config["rope_freq_factors"] = factors.read(np.arange(1))[0].tolist()
    return config


def map_qwen(config: LlamaConfig, tensors: TensorMap, prefix: str = "model") -> None:
    """Maps Qwen2 or Qwen3, whose tensors the converter only renames."""
    decoder.map_embeddings(tensors, prefix)
    tensors.ignored.add(ROPE_FACTORS)  # The configuration has its values.
    for index in range(config.num_hidden_layers):
        decoder.map_layer(tensors, f"{prefix}.layers.{index}.", f"blk.{index}.", {})


def map_qwen_moe(config: Qwen3MoeConfig, tensors: TensorMap) -> None:
    map_qwen(config, tensors)
    for index in range(config.num_hidden_layers):
        tensors.stack_experts(f"model.layers.{index}.mlp.experts.", f"blk.{index}.", config.num_experts)


def map_llama(config: LlamaConfig, tensors: TensorMap, prefix: str = "model") -> None:
    """transformers rotates a channel with the one half a head away. The converter makes those two rows neighbours."""
    map_qwen(config, tensors, prefix)
    for name, num_heads in {"q_proj": config.num_attention_heads, "k_proj": config.num_kv_heads}.items():
        row_order = AxisSwap((num_heads, 2, config.head_size // 2, 1))
        for index in range(config.num_hidden_layers):
            tensors.update(f"{prefix}.layers.{index}.self_attn.{name}.weight", row_order=row_order)


def map_granite(config: GraniteMoeConfig, tensors: TensorMap) -> None:
    map_llama(config, tensors)
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}.block_sparse_moe."
        tensors.rename(prefix, f"blk.{index}.", {"router": "ffn_gate_inp"})
        tensors.stack_experts(f"{prefix}experts.", f"blk.{index}.", config.num_local_experts)
