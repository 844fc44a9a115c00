"""The tensors of a Qwen3.5 checkpoint. The releases store experts both one by one and fused."""

from collections.abc import Mapping

from headrace.models.qwen3_5.config import DenseConfig, MoeConfig, VisionConfig
from headrace.weights.schema import (
    Alias,
    Schema,
    Tensors,
    TensorSpec,
    as_extra,
    fused_experts,
    under,
    with_second_prefix,
)

TEXT, VISION, DRAFT = "model.language_model", "model.visual", "mtp"
Config = DenseConfig | MoeConfig


def trunk_prefix(c: Config) -> str:
    """The language model's name among transformers' modules."""
    return "model" if c.is_text_only else TEXT


def schema(c: Config) -> Schema:
    trunk = trunk_prefix(c)
    tensors = _weights({f"{trunk}.embed_tokens": (c.vocab_size, c.hidden_size), f"{trunk}.norm": (c.hidden_size,)})
    tensors["lm_head.weight"] = TensorSpec((c.vocab_size, c.hidden_size))
    layers = [f"{trunk}.layers.{index}" for index in range(c.num_hidden_layers)]
    for index, prefix in enumerate(layers):
        tensors |= under(prefix, _layer(c, c.is_linear(index)))
    if c.mtp_num_hidden_layers:
        layers.append(f"{DRAFT}.layers.0")
        norms = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (c.hidden_size,))
        own = _weights(norms | {"fc": (c.hidden_size, 2 * c.hidden_size)}) | under("layers.0", _layer(c, False))
        tensors |= under(DRAFT, as_extra("draft layer", own))
    if c.vision:
        tensors |= under(VISION, as_extra("vision tower", _vision_tower(c.vision)))
    aliases: dict[str, Alias] = {}
    if isinstance(c, MoeConfig):
        for prefix in layers:
            aliases |= fused_experts(f"{prefix}.mlp.experts", c.num_experts, c.hidden_size, c.moe_intermediate_size)
    result = Schema(tensors, aliases, tied=c.tied_tensors(trunk))
    # A text model that was loaded from a multimodal checkpoint is saved under that checkpoint's names.
    return with_second_prefix(result, trunk, TEXT) if c.is_text_only else result


def _layer(c: Config, is_linear: bool) -> Tensors:
    norms = _weights({f"{name}_layernorm": (c.hidden_size,) for name in ("input", "post_attention")})
    attention = under("linear_attn", _linear_attention(c)) if is_linear else under("self_attn", _attention(c))
    return norms | attention | under("mlp", _experts(c) if isinstance(c, MoeConfig) else _mlp(c, c.intermediate_size))


def _linear_attention(c: Config) -> Tensors:
    hidden, heads, dim = c.hidden_size, c.linear_num_value_heads, c.linear_value_head_dim
    mixed = (2 * c.linear_num_key_heads + heads) * dim
    shapes = {
        "in_proj_qkv": (mixed, hidden),
        "in_proj_z": (heads * dim, hidden),
        "in_proj_a": (heads, hidden),
        "in_proj_b": (heads, hidden),
        "conv1d": (mixed, 1, c.linear_conv_kernel_dim),
        "norm": (dim,),
        "out_proj": (hidden, heads * dim),
    }
    return _weights(shapes) | {"A_log": TensorSpec((heads,), "F32"), "dt_bias": TensorSpec((heads,))}


def _attention(c: Config) -> Tensors:
    hidden, q, kv = c.hidden_size, c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    shapes = {"q_proj": (2 * q, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, q)}
    return _weights(shapes | {"q_norm": (c.head_dim,), "k_norm": (c.head_dim,)})


def _mlp(c: Config, width: int) -> Tensors:
    wide = width, c.hidden_size
    return _weights({"gate_proj": wide, "up_proj": wide, "down_proj": (c.hidden_size, width)})


def _experts(c: MoeConfig) -> Tensors:
    tensors = _weights({"gate": (c.num_experts, c.hidden_size), "shared_expert_gate": (1, c.hidden_size)})
    for index in range(c.num_experts):
        tensors |= under(f"experts.{index}", _mlp(c, c.moe_intermediate_size))
    return tensors | under("shared_expert", _mlp(c, c.shared_expert_intermediate_size))


def _vision_tower(v: VisionConfig) -> Tensors:
    hidden, merged = v.hidden_size, v.hidden_size * v.spatial_merge_size**2
    block = {
        "norm1": (hidden,),
        "norm2": (hidden,),
        "attn.qkv": (3 * hidden, hidden),
        "attn.proj": (hidden, hidden),
        "mlp.linear_fc1": (v.intermediate_size, hidden),
        "mlp.linear_fc2": (hidden, v.intermediate_size),
    }
    biased = {f"blocks.{index}.{name}": shape for index in range(v.depth) for name, shape in block.items()} | {
        "patch_embed.proj": (hidden, v.in_channels, v.temporal_patch_size, v.patch_size, v.patch_size),
        "merger.norm": (hidden,),
        "merger.linear_fc1": (merged, merged),
        "merger.linear_fc2": (v.out_hidden_size, merged),
    }
    biases = {f"{name}.bias": TensorSpec(shape[:1]) for name, shape in biased.items()}
    return _weights(biased | {"pos_embed": (v.num_position_embeddings, hidden)}) | biases


def _weights(shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    return {f"{name}.weight": TensorSpec(shape) for name, shape in shapes.items()}
