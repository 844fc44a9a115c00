"""The tensors of a GLM-5.3-Flash checkpoint, under the released names and under transformers' in-memory names."""

from dataclasses import replace

from headrace.models.glm5_next.config import GlmConfig, GlmVisionConfig
from headrace.ops.types import STREAM_GATES, STREAMS
from headrace.weights.schema import Alias, Schema, Tensors, TensorSpec, as_optional, fused_expert_aliases, with_prefix

LANGUAGE_MODEL_PREFIX = "model.language_model"
VISION_PREFIX = "model.visual"


def schema(config: GlmConfig) -> Schema:
    tensors = {
        f"{LANGUAGE_MODEL_PREFIX}.embed_tokens.weight": _bf16(config.vocab_size, config.hidden_size),
        f"{LANGUAGE_MODEL_PREFIX}.norm.weight": _bf16(config.hidden_size),
        "lm_head.weight": _bf16(config.vocab_size, config.hidden_size),
    }
    layers = [_decoder_layer(config, index) for index in range(config.num_hidden_layers)]
    if config.num_nextn_predict_layers:
        layers.append(_mtp_layer(config))
    aliases: dict[str, Alias] = {}
    for index, layer in enumerate(layers):
        prefix = f"{LANGUAGE_MODEL_PREFIX}.layers.{index}"
        tensors |= with_prefix(prefix, layer)
        for name, alias in _in_memory_aliases(config, layer).items():
            aliases[f"{prefix}.{name}"] = replace(alias, parts=tuple(f"{prefix}.{part}" for part in alias.parts))
    if config.vision:
        tensors |= with_prefix(VISION_PREFIX, as_optional("vision tower", _vision_tower(config.vision)))
    return Schema(tensors, aliases, tied=config.tied_tensors(LANGUAGE_MODEL_PREFIX))


def _decoder_layer(config: GlmConfig, index: int) -> Tensors:
    if config.is_linear_attention(index):
        self_attn = _kda(config)
    else:
        self_attn = _mla(config, has_indexer=config.indexer_types[index] == "full")
    is_dense = config.mlp_layer_types[index] == "dense"
    mlp = _mlp(config, config.intermediate_size) if is_dense else _moe(config)
    tensors = _sublayers_and_norms(config, self_attn, mlp)
    for name in ("hc_attn", "hc_ffn"):
        tensors[f"{name}_fn"] = _bf16(STREAM_GATES, STREAMS * config.hidden_size)
        tensors[f"{name}_base"] = _f32(STREAM_GATES)
        tensors[f"{name}_scale"] = _f32(3)
    return tensors


def _mtp_layer(config: GlmConfig) -> Tensors:
    """The MTP layer is optional, because transformers drops it when it saves a model."""
    tensors = _sublayers_and_norms(config, _mla(config, has_indexer=True), _moe(config))
    tensors |= {f"{name}.weight": _bf16(config.hidden_size) for name in ("enorm", "hnorm", "shared_head.norm")}
    tensors["eh_proj.weight"] = _bf16(config.hidden_size, 2 * config.hidden_size)
    return as_optional("MTP layer", tensors)


def _sublayers_and_norms(config: GlmConfig, self_attn: Tensors, mlp: Tensors) -> Tensors:
    return {
        "input_layernorm.weight": _bf16(config.hidden_size),
        "post_attention_layernorm.weight": _bf16(config.hidden_size),
        **with_prefix("self_attn", self_attn),
        **with_prefix("mlp", mlp),
    }


def _kda(config: GlmConfig) -> Tensors:
    hidden_size = config.hidden_size
    num_heads = config.linear_num_heads
    head_dim = config.linear_head_dim
    return {
        **{f"{x}_proj.weight": _bf16(num_heads * head_dim, hidden_size) for x in "qkv"},
        **{f"{x}_conv1d.weight": _bf16(num_heads * head_dim, 1, config.linear_conv_kernel_dim) for x in "qkv"},
        **{f"{x}_a_proj.weight": _bf16(head_dim, hidden_size) for x in "fg"},
        **{f"{x}_b_proj.weight": _bf16(num_heads * head_dim, head_dim) for x in "fg"},
        "b_proj.weight": _bf16(num_heads, hidden_size),
        "A_log": _f32(num_heads),
        "dt_bias": _f32(num_heads * head_dim),
        "o_norm.weight": _bf16(head_dim),
        "o_proj.weight": _bf16(hidden_size, num_heads * head_dim),
    }


def _mla(config: GlmConfig, has_indexer: bool) -> Tensors:
    hidden_size = config.hidden_size
    num_heads = config.num_attention_heads
    tensors = {
        "q_a_proj.weight": _fp8(config.q_lora_rank, hidden_size),
        "q_a_layernorm.weight": _bf16(config.q_lora_rank),
        "q_b_proj.weight": _fp8(num_heads * config.qk_nope_head_dim, config.q_lora_rank),
        "kv_a_proj_with_mqa.weight": _fp8(config.kv_lora_rank, hidden_size),
        "kv_a_layernorm.weight": _bf16(config.kv_lora_rank),
        "kv_b_proj.weight": _bf16(num_heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank),
        "o_proj.weight": _fp8(hidden_size, num_heads * config.v_head_dim),
    }
    if has_indexer:
        tensors |= with_prefix("indexer", _indexer(config))
    return tensors


def _indexer(config: GlmConfig) -> Tensors:
    head_dim = config.index_head_dim
    return {
        "wq_b.weight": _bf16(config.index_n_heads * head_dim, config.q_lora_rank),
        "wk.weight": _bf16(head_dim, config.hidden_size),
        "k_norm.weight": _bf16(head_dim),
        "k_norm.bias": _bf16(head_dim),
        "weights_proj.weight": _bf16(config.index_n_heads, config.hidden_size),
        "index_kpool_compress_gate": _bf16(head_dim, config.hidden_size),
        "index_kpool_compress_ape": _bf16(config.index_kpool, head_dim),
    }


def _mlp(config: GlmConfig, intermediate_size: int) -> Tensors:
    return {
        "gate_proj.weight": _fp8(intermediate_size, config.hidden_size),
        "up_proj.weight": _fp8(intermediate_size, config.hidden_size),
        "down_proj.weight": _fp8(config.hidden_size, intermediate_size),
    }


def _moe(config: GlmConfig) -> Tensors:
    tensors = {
        "gate.weight": _bf16(config.n_routed_experts, config.hidden_size),
        "gate.e_score_correction_bias": _f32(config.n_routed_experts),
    }
    expert = _mlp(config, config.moe_intermediate_size)
    for index in range(config.n_routed_experts):
        tensors |= with_prefix(f"experts.{index}", expert)
    if config.n_shared_experts:
        tensors |= with_prefix("shared_experts", _mlp(config, config.moe_intermediate_size * config.n_shared_experts))
    return tensors


def _vision_tower(config: GlmVisionConfig) -> Tensors:
    hidden_size = config.hidden_size
    out_size = config.out_hidden_size
    merger_size = config.projection_intermediate_size
    has_bias = config.attention_bias
    layer = {
        "norm1.weight": _bf16(hidden_size),
        "norm2.weight": _bf16(hidden_size),
        "attn.q_norm.weight": _bf16(hidden_size // config.num_heads),
        "attn.k_norm.weight": _bf16(hidden_size // config.num_heads),
        **_weight_and_bias("attn.qkv", (3 * hidden_size, hidden_size), has_bias),
        **_weight_and_bias("attn.proj", (hidden_size, hidden_size), has_bias),
        **_weight_and_bias("mlp.gate_proj", (config.intermediate_size, hidden_size), has_bias),
        **_weight_and_bias("mlp.up_proj", (config.intermediate_size, hidden_size), has_bias),
        **_weight_and_bias("mlp.down_proj", (hidden_size, config.intermediate_size), has_bias),
    }
    patch_shape = (config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size)
    tensors = _weight_and_bias("patch_embed.proj", (hidden_size, *patch_shape))
    for index in range(config.depth):
        tensors |= with_prefix(f"blocks.{index}", layer)
    return {
        **tensors,
        "post_layernorm.weight": _bf16(hidden_size),
        **_weight_and_bias("downsample", (out_size, hidden_size, config.spatial_merge_size, config.spatial_merge_size)),
        "merger.proj.weight": _bf16(out_size, out_size),
        **_weight_and_bias("merger.post_projection_norm", (out_size,)),
        "merger.gate_proj.weight": _bf16(merger_size, out_size),
        "merger.up_proj.weight": _bf16(merger_size, out_size),
        "merger.down_proj.weight": _bf16(out_size, merger_size),
    }


def _in_memory_aliases(config: GlmConfig, layer: Tensors) -> dict[str, Alias]:
    """Returns the names that transformers gives to this layer's tensors in memory, some of which it also fuses."""
    released_names = {}
    for name in ("f_a_proj.weight", "f_b_proj.weight", "dt_bias", "A_log"):
        released_names[f"self_attn.forget_gate.{name}"] = f"self_attn.{name}"
    for sublayer in ("attn", "ffn"):
        for name in ("fn", "base", "scale"):
            released_names[f"{sublayer}_hc.{name}"] = f"hc_{sublayer}_{name}"
    aliases = {}
    for in_memory_name, released_name in released_names.items():
        if released_name in layer:
            aliases[in_memory_name] = Alias((released_name,), layer[released_name].shape)

    if "self_attn.q_conv1d.weight" in layer:
        aliases["self_attn.conv1d.weight"] = Alias(
            parts=tuple(f"self_attn.{x}_conv1d.weight" for x in "qkv"),
            shape=(3 * config.linear_num_heads * config.linear_head_dim, 1, config.linear_conv_kernel_dim),
        )
    if "mlp.gate.weight" in layer:
        aliases |= fused_expert_aliases(
            "mlp.experts", config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        )
    return aliases


def _weight_and_bias(name: str, shape: tuple[int, ...], has_bias: bool = True) -> Tensors:
    tensors = {f"{name}.weight": _bf16(*shape)}
    if has_bias:
        tensors[f"{name}.bias"] = _bf16(shape[0])
    return tensors


def _bf16(*shape: int) -> TensorSpec:
    return TensorSpec(shape)


def _fp8(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "F8_E4M3")


def _f32(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "F32")
