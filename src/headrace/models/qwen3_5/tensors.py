"""The tensors of a Qwen3.5 checkpoint. Some releases store each expert by itself, and others fuse a layer's experts."""

from headrace.models.qwen3_5.config import AnyQwenConfig, QwenMoeConfig, QwenVisionConfig
from headrace.weights.schema import (
    Alias,
    Schema,
    Tensors,
    TensorSpec,
    as_optional,
    bias_specs,
    fused_expert_aliases,
    mlp_specs,
    weight_specs,
    with_alias_prefix,
    with_prefix,
)

LANGUAGE_MODEL_PREFIX = "model.language_model"
VISION_PREFIX = "model.visual"
MTP_PREFIX = "mtp"


def language_model_prefix(config: AnyQwenConfig) -> str:
    """Returns the language model's name among transformers' modules."""
    return "model" if config.is_text_only else LANGUAGE_MODEL_PREFIX


def schema(config: AnyQwenConfig) -> Schema:
    body = weight_specs({"norm": (config.hidden_size,)})
    for index in range(config.num_hidden_layers):
        body |= with_prefix(f"layers.{index}", _decoder_layer(config, index, config.is_linear_attention(index)))
    return schema_with(config, body, _mtp_layer(config), {})


def schema_with(config: AnyQwenConfig, body: Tensors, mtp_layer: Tensors, aliases: dict[str, Alias]) -> Schema:
    """Adds the embedding table, the LM head and the vision tower to the rest of a language model's tensors."""
    prefix = language_model_prefix(config)
    table_shape = (config.vocab_size, config.hidden_size)
    tensors = weight_specs({f"{prefix}.embed_tokens": table_shape, "lm_head": table_shape})
    tensors |= with_prefix(prefix, body)
    layer_prefixes = [f"{prefix}.layers.{index}" for index in range(config.num_hidden_layers)]
    if config.mtp_num_hidden_layers:
        layer_prefixes.append(f"{MTP_PREFIX}.layers.0")
        tensors |= with_prefix(MTP_PREFIX, as_optional("MTP layer", mtp_layer))
    if config.vision:
        tensors |= with_prefix(VISION_PREFIX, as_optional("vision tower", _vision_tower(config.vision)))

    aliases = dict(aliases)
    if isinstance(config, QwenMoeConfig):
        moe_prefixes = [each for each in layer_prefixes if f"{each}.mlp.gate.weight" in tensors]
        for layer_prefix in moe_prefixes:
            aliases |= fused_expert_aliases(
                f"{layer_prefix}.mlp.experts", config.num_experts, config.hidden_size, config.moe_intermediate_size
            )
    result = Schema(tensors, aliases, tied=config.tied_tensors(prefix))
    if config.is_text_only and config.has_multimodal_form:
        # transformers saves a text model that it loaded from a multimodal checkpoint under that checkpoint's names.
        return with_alias_prefix(result, prefix, LANGUAGE_MODEL_PREFIX)
    return result


def _decoder_layer(config: AnyQwenConfig, index: int, is_linear_attention: bool) -> Tensors:
    norm_shape = (config.hidden_size,)
    tensors = weight_specs({"input_layernorm": norm_shape, "post_attention_layernorm": norm_shape})
    return tensors | sublayers(config, is_linear_attention, config.dense_mlp_size(index))


def sublayers(config: AnyQwenConfig, is_linear_attention: bool, dense_mlp_size: int | None = None) -> Tensors:
    """Returns the tensors of a layer's attention and its MLP, which has experts unless `dense_mlp_size` is given."""
    if is_linear_attention:
        tensors = with_prefix("linear_attn", _gated_delta_net(config))
    else:
        tensors = with_prefix("self_attn", _attention(config))
    if dense_mlp_size:
        return tensors | with_prefix("mlp", mlp_specs(config.hidden_size, dense_mlp_size))
    assert isinstance(config, QwenMoeConfig)
    return tensors | with_prefix("mlp", _moe(config))


def _mtp_layer(config: AnyQwenConfig) -> Tensors:
    tensors = weight_specs(
        {
            "pre_fc_norm_embedding": (config.hidden_size,),
            "pre_fc_norm_hidden": (config.hidden_size,),
            "norm": (config.hidden_size,),
            "fc": (config.hidden_size, 2 * config.hidden_size),
        }
    )
    return tensors | with_prefix("layers.0", _decoder_layer(config, 0, is_linear_attention=False))


def _gated_delta_net(config: AnyQwenConfig) -> Tensors:
    hidden_size = config.hidden_size
    num_v_heads = config.linear_num_value_heads
    head_dim = config.linear_value_head_dim
    conv_dim = (2 * config.linear_num_key_heads + num_v_heads) * head_dim
    value_size = num_v_heads * head_dim
    if config.has_interleaved_projections:
        projections = {"qkvz": conv_dim + value_size, "ba": 2 * num_v_heads}
    else:
        projections = {"qkv": conv_dim, "z": value_size, "a": num_v_heads, "b": num_v_heads}
    tensors = weight_specs(
        {
            **{f"in_proj_{name}": (rows, hidden_size) for name, rows in projections.items()},
            "conv1d": (conv_dim, 1, config.linear_conv_kernel_dim),
            "norm": (head_dim,),
            "out_proj": (hidden_size, value_size),
        }
    )
    tensors["A_log"] = TensorSpec((num_v_heads,), "F32")
    tensors["dt_bias"] = TensorSpec((num_v_heads,))
    return tensors


def _attention(config: AnyQwenConfig) -> Tensors:
    q_size = config.num_attention_heads * config.head_dim
    kv_size = config.num_key_value_heads * config.head_dim
    return weight_specs(
        {
            "q_proj": (2 * q_size, config.hidden_size),  # Each head has a query and an output gate.
            "k_proj": (kv_size, config.hidden_size),
            "v_proj": (kv_size, config.hidden_size),
            "o_proj": (config.hidden_size, q_size),
            "q_norm": (config.head_dim,),
            "k_norm": (config.head_dim,),
        }
    )


def _moe(config: QwenMoeConfig) -> Tensors:
    hidden_size = config.hidden_size
    tensors = weight_specs({"gate": (config.num_experts, hidden_size), "shared_expert_gate": (1, hidden_size)})
    expert = mlp_specs(hidden_size, config.moe_intermediate_size)
    for index in range(config.num_experts):
        tensors |= with_prefix(f"experts.{index}", expert)
    return tensors | with_prefix("shared_expert", mlp_specs(hidden_size, config.shared_expert_intermediate_size))


def _vision_tower(config: QwenVisionConfig) -> Tensors:
    hidden_size = config.hidden_size
    merged_size = hidden_size * config.spatial_merge_size**2
    patch_shape = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
    shapes: dict[str, tuple[int, ...]] = {}
    for index in range(config.depth):
        shapes |= {
            f"blocks.{index}.norm1": (hidden_size,),
            f"blocks.{index}.norm2": (hidden_size,),
            f"blocks.{index}.attn.qkv": (3 * hidden_size, hidden_size),
            f"blocks.{index}.attn.proj": (hidden_size, hidden_size),
            f"blocks.{index}.mlp.linear_fc1": (config.intermediate_size, hidden_size),
            f"blocks.{index}.mlp.linear_fc2": (hidden_size, config.intermediate_size),
        }
    shapes |= {
        "patch_embed.proj": (hidden_size, *patch_shape),
        "merger.norm": (hidden_size,),
        "merger.linear_fc1": (merged_size, merged_size),
        "merger.linear_fc2": (config.out_hidden_size, merged_size),
    }
    return {
        **weight_specs(shapes),
        "pos_embed.weight": TensorSpec((config.num_position_embeddings, hidden_size)),
        **bias_specs(shapes),
    }
