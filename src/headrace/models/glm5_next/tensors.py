"""The tensors of a GLM-5.3-Flash checkpoint, under the released names and under transformers' in-memory ones."""

from dataclasses import replace

from headrace.models.glm5_next.config import GlmConfig, VisionConfig
from headrace.ops.types import STREAM_GATES, STREAMS
from headrace.weights.schema import Alias, Schema, Tensors, TensorSpec, as_extra, fused_experts, under

TEXT, VISION = "model.language_model", "model.visual"


def schema(c: GlmConfig) -> Schema:
    tensors = {
        f"{TEXT}.embed_tokens.weight": _bf16(c.vocab_size, c.hidden_size),
        f"{TEXT}.norm.weight": _bf16(c.hidden_size),
        "lm_head.weight": _bf16(c.vocab_size, c.hidden_size),
    }
    aliases: dict[str, Alias] = {}
    layers = [_trunk_layer(c, index) for index in range(c.num_hidden_layers)]
    for index, layer in enumerate(layers + [_draft_layer(c)] * c.num_nextn_predict_layers):
        prefix = f"{TEXT}.layers.{index}"
        tensors |= under(prefix, layer)
        for name, alias in _in_memory_spellings(c, layer).items():
            aliases[f"{prefix}.{name}"] = replace(alias, parts=tuple(f"{prefix}.{part}" for part in alias.parts))
    if c.vision:
        tensors |= under(VISION, as_extra("vision tower", _vision_tower(c.vision)))
    return Schema(tensors, aliases, tied=c.tied_tensors(TEXT))


def _trunk_layer(c: GlmConfig, index: int) -> Tensors:
    attention = _linear_attention(c) if c.is_linear(index) else _latent_attention(c, c.indexer_types[index] == "full")
    mlp = _mlp(c, c.intermediate_size) if c.mlp_layer_types[index] == "dense" else _experts(c)
    tensors = _sublayers(c, attention, mlp)
    for site in ("hc_attn", "hc_ffn"):
        tensors[f"{site}_fn"] = _bf16(STREAM_GATES, STREAMS * c.hidden_size)
        tensors[f"{site}_base"], tensors[f"{site}_scale"] = _f32(STREAM_GATES), _f32(3)
    return tensors


def _draft_layer(c: GlmConfig) -> Tensors:
    """The multi-token prediction layer, which transformers drops when it saves a model."""
    tensors = _sublayers(c, _latent_attention(c, indexer=True), _experts(c))
    tensors |= {f"{name}.weight": _bf16(c.hidden_size) for name in ("enorm", "hnorm", "shared_head.norm")}
    return as_extra("draft layer", tensors | {"eh_proj.weight": _bf16(c.hidden_size, 2 * c.hidden_size)})


def _sublayers(c: GlmConfig, attention: Tensors, mlp: Tensors) -> Tensors:
    norms = {f"{name}_layernorm.weight": _bf16(c.hidden_size) for name in ("input", "post_attention")}
    return norms | under("self_attn", attention) | under("mlp", mlp)


def _linear_attention(c: GlmConfig) -> Tensors:
    hidden, heads, dim = c.hidden_size, c.linear_num_heads, c.linear_head_dim
    return {
        **{f"{x}_proj.weight": _bf16(heads * dim, hidden) for x in "qkv"},
        **{f"{x}_conv1d.weight": _bf16(heads * dim, 1, c.linear_conv_kernel_dim) for x in "qkv"},
        **{f"{x}_a_proj.weight": _bf16(dim, hidden) for x in "fg"},
        **{f"{x}_b_proj.weight": _bf16(heads * dim, dim) for x in "fg"},
        "b_proj.weight": _bf16(heads, hidden),
        "A_log": _f32(heads),
        "dt_bias": _f32(heads * dim),
        "o_norm.weight": _bf16(dim),
        "o_proj.weight": _bf16(hidden, heads * dim),
    }


def _latent_attention(c: GlmConfig, indexer: bool) -> Tensors:
    hidden, heads, dim = c.hidden_size, c.num_attention_heads, c.index_head_dim
    attention = {
        "q_a_proj.weight": _fp8(c.q_lora_rank, hidden),
        "q_a_layernorm.weight": _bf16(c.q_lora_rank),
        "q_b_proj.weight": _fp8(heads * c.qk_nope_head_dim, c.q_lora_rank),
        "kv_a_proj_with_mqa.weight": _fp8(c.kv_lora_rank, hidden),
        "kv_a_layernorm.weight": _bf16(c.kv_lora_rank),
        "kv_b_proj.weight": _bf16(heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
        "o_proj.weight": _fp8(hidden, heads * c.v_head_dim),
    }
    own_indexer = {
        "wq_b.weight": _bf16(c.index_n_heads * dim, c.q_lora_rank),
        "wk.weight": _bf16(dim, hidden),
        "k_norm.weight": _bf16(dim),
        "k_norm.bias": _bf16(dim),
        "weights_proj.weight": _bf16(c.index_n_heads, hidden),
        "index_kpool_compress_gate": _bf16(dim, hidden),
        "index_kpool_compress_ape": _bf16(c.index_kpool, dim),
    }
    return attention | under("indexer", own_indexer if indexer else {})


def _mlp(c: GlmConfig, width: int) -> Tensors:
    wide = _fp8(width, c.hidden_size)
    return {"gate_proj.weight": wide, "up_proj.weight": wide, "down_proj.weight": _fp8(c.hidden_size, width)}


def _experts(c: GlmConfig) -> Tensors:
    count, width = c.n_routed_experts, c.moe_intermediate_size
    tensors = {"gate.weight": _bf16(count, c.hidden_size), "gate.e_score_correction_bias": _f32(count)}
    for index in range(count):
        tensors |= under(f"experts.{index}", _mlp(c, width))
    return tensors | under("shared_experts", _mlp(c, width * c.n_shared_experts) if c.n_shared_experts else {})


def _vision_tower(v: VisionConfig) -> Tensors:
    hidden, out, merged = v.hidden_size, v.out_hidden_size, v.projection_intermediate_size

    def affine(name: str, *shape: int, bias: bool = True) -> Tensors:
        return {f"{name}.weight": _bf16(*shape)} | ({f"{name}.bias": _bf16(shape[0])} if bias else {})

    block = {f"{name}.weight": _bf16(hidden) for name in ("norm1", "norm2")}
    block |= {f"attn.{x}_norm.weight": _bf16(hidden // v.num_heads) for x in "qk"}
    for name, rows, columns in (
        ("attn.qkv", 3 * hidden, hidden),
        ("attn.proj", hidden, hidden),
        ("mlp.gate_proj", v.intermediate_size, hidden),
        ("mlp.up_proj", v.intermediate_size, hidden),
        ("mlp.down_proj", hidden, v.intermediate_size),
    ):
        block |= affine(name, rows, columns, bias=v.attention_bias)
    tensors = affine("patch_embed.proj", hidden, v.in_channels, v.temporal_patch_size, v.patch_size, v.patch_size)
    for index in range(v.depth):
        tensors |= under(f"blocks.{index}", block)
    return {
        **tensors,
        "post_layernorm.weight": _bf16(hidden),
        **affine("downsample", out, hidden, v.spatial_merge_size, v.spatial_merge_size),
        "merger.proj.weight": _bf16(out, out),
        **affine("merger.post_projection_norm", out),
        "merger.gate_proj.weight": _bf16(merged, out),
        "merger.up_proj.weight": _bf16(merged, out),
        "merger.down_proj.weight": _bf16(out, merged),
    }


def _in_memory_spellings(c: GlmConfig, layer: Tensors) -> dict[str, Alias]:
    gate = ("f_a_proj.weight", "f_b_proj.weight", "dt_bias", "A_log")
    renamed = {f"self_attn.forget_gate.{name}": f"self_attn.{name}" for name in gate}
    renamed |= {f"{site}_hc.{x}": f"hc_{site}_{x}" for site in ("attn", "ffn") for x in ("fn", "base", "scale")}
    aliases = {
        name: Alias((released,), layer[released].shape) for name, released in renamed.items() if released in layer
    }
    fused = {
        "self_attn.conv1d.weight": Alias(
            tuple(f"self_attn.{x}_conv1d.weight" for x in "qkv"),
            (3 * c.linear_num_heads * c.linear_head_dim, 1, c.linear_conv_kernel_dim),
        ),
    } | fused_experts("mlp.experts", c.n_routed_experts, c.hidden_size, c.moe_intermediate_size)
    return aliases | {name: alias for name, alias in fused.items() if alias.parts[0] in layer}


def _bf16(*shape: int) -> TensorSpec:
    return TensorSpec(shape)


def _fp8(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "F8_E4M3")


def _f32(*shape: int) -> TensorSpec:
    return TensorSpec(shape, "F32")
