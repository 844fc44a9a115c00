"""Qwen3-Next in a GGUF file. Unlike Qwen3.5's, its value heads keep the checkpoint's order."""

from headrace.models.gguf import decoder, qwen3_5
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.qwen3_next import Qwen3NextConfig
from headrace.weights.gguf.sources import JoinedRows, Rows


def config(metadata: Metadata) -> Json:
    return qwen3_5.hybrid_fields(metadata) | qwen3_5.expert_fields(metadata) | decoder.all_moe_layer_fields(metadata)


def map_tensors(config: Qwen3NextConfig, tensors: TensorMap) -> None:
    qwen3_5.map_without_reordering(config, tensors)
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}.linear_attn."
        block = f"blk.{index}."
        tensors.rename(prefix, block, {"in_proj_qkvz": "ssm_in", "in_proj_ba": "ssm_ba"})
        if f"{block}ssm_in.weight" not in tensors.stored:  # Only older converters keep in_proj_qkvz as it is.
            tensors.sources[f"{prefix}in_proj_qkvz.weight"] = _interleaved_qkvz(config, block)


def _interleaved_qkvz(config: Qwen3NextConfig, block: str) -> JoinedRows:
    """The file has all queries, keys and values in one tensor, and all output gates in another."""
    num_k_heads = config.linear_num_key_heads
    key_size = num_k_heads * config.linear_key_head_dim
    value_size = config.linear_num_value_heads * config.linear_value_head_dim
    qkv_shape = (2 * key_size + value_size, config.hidden_size)
    qkv = [Rows(f"{block}attn_qkv.weight", qkv_shape, first_row) for first_row in (0, key_size, 2 * key_size)]
    return JoinedRows(
        parts=(*qkv, Rows(f"{block}attn_gate.weight")),
        sizes=(key_size, key_size, value_size, value_size),
        num_groups=num_k_heads,
    )
