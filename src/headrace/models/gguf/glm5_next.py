"""GLM-5.3-Flash's language model in a GGUF file."""

from gguf import ExpertGatingFuncType

from headrace.models.gguf import decoder
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.glm5_next.tensors import LANGUAGE_MODEL_PREFIX
from headrace.weights.gguf.sources import SplitKeysAndValues

KDA_NAMES = {
    **{f"self_attn.{x}_conv1d": f"ssm_conv1d_{x}" for x in "qkv"},
    **{f"self_attn.{x}_proj": f"ssm_{x}" for x in ("f_a", "f_b", "g_a", "g_b")},
    "self_attn.b_proj": "ssm_beta",
    "self_attn.A_log": "ssm_a",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm": "ssm_norm",
}
MLA_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
    "self_attn.indexer.index_kpool_compress_ape": "indexer_compressor_ape.weight",
}
LAYER_NAMES = {
    **KDA_NAMES,
    **MLA_NAMES,
    **{f"hc_{x}_{y}": f"hc_{x}_{y}.weight" for x in ("attn", "ffn") for y in ("fn", "base", "scale")},
    **{f"mlp.shared_experts.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
}


def config(metadata: Metadata) -> Json:
    fields = decoder.decoder_fields(metadata)
    num_layers = fields["num_hidden_layers"]
    return {
        **fields,
        **_attention_fields(metadata, num_layers),
        **_mlp_fields(metadata, num_layers),
        "num_nextn_predict_layers": decoder.num_mtp_layers(metadata),
        "hc_mult": metadata.integer("hyper_connection.count"),
        "hc_eps": metadata.number("hyper_connection.epsilon"),
        "hc_sinkhorn_iters": metadata.integer("hyper_connection.sinkhorn_iterations"),
    }


def _attention_fields(metadata: Metadata, num_layers: int) -> Json:
    """A layer without KV heads is a KDA layer, which has as many heads as the others."""
    metadata.require("rope.dimension_count", [0], "this architecture with RoPE")
    kv_heads = metadata.integers("attention.head_count_kv", num_layers)
    has_indexer = metadata.integers("attention.indexer.types", num_layers, default=True)
    return {
        "layer_types": ["deepseek_sparse_attention" if count else "linear_attention" for count in kv_heads],
        "linear_num_heads": metadata.integer("attention.head_count"),
        "linear_head_dim": metadata.integer("kda.head_dim"),
        "linear_conv_kernel_dim": metadata.integer("ssm.conv_kernel"),
        "linear_lower_bound": metadata.number("kda.gate_lower_bound"),
        "q_lora_rank": metadata.integer("attention.q_lora_rank"),
        "kv_lora_rank": metadata.integer("attention.kv_lora_rank"),
        "qk_nope_head_dim": metadata.integer("attention.key_length_mla"),
        "v_head_dim": metadata.integer("attention.value_length_mla"),
        "indexer_types": ["full" if each else "shared" for each in has_indexer],
        "index_n_heads": metadata.integer("attention.indexer.head_count"),
        "index_head_dim": metadata.integer("attention.indexer.key_length"),
        "index_topk": metadata.integer("attention.indexer.top_k"),
        "index_kpool": metadata.integer("attention.indexer.kpool"),
        "index_kpool_always_select_tail": metadata.flag("attention.indexer.kpool_select_tail", True),
    }


def _mlp_fields(metadata: Metadata, num_layers: int) -> Json:
    metadata.require("expert_gating_func", [0, ExpertGatingFuncType.SIGMOID], "this architecture with such a router")
    metadata.require("expert_group_count", [0, 1], "routing within groups of experts")
    num_dense_layers = metadata.integer("leading_dense_block_count", 0, minimum=0)
    swiglu_limit = metadata.number("swiglu_clamp_exp")
    if metadata.number("swiglu_clamp_shexp", swiglu_limit) != swiglu_limit:
        metadata.refuse("its shared and routed experts have different SwiGLU limits, and Headrace runs them together")
    return {
        "mlp_layer_types": ["dense" if index < num_dense_layers else "sparse" for index in range(num_layers)],
        "intermediate_size": metadata.integer("feed_forward_length"),
        "moe_intermediate_size": metadata.integer("expert_feed_forward_length"),
        "n_routed_experts": decoder.num_experts(metadata),
        "n_shared_experts": metadata.integer("expert_shared_count", minimum=0),
        "num_experts_per_tok": metadata.integer("expert_used_count"),
        "norm_topk_prob": metadata.flag("expert_weights_norm", False),
        "routed_scaling_factor": metadata.number("expert_weights_scale", 0.0) or 1.0,
        "swiglu_limit": swiglu_limit,
    }


def map_tensors(config: GlmConfig, tensors: TensorMap) -> None:
    decoder.map_embeddings(tensors, LANGUAGE_MODEL_PREFIX)
    decoder.ignore_mtp_copies(tensors, config.num_hidden_layers)
    for index in range(config.num_hidden_layers + config.num_nextn_predict_layers):
        prefix = f"{LANGUAGE_MODEL_PREFIX}.layers.{index}."
        block = f"blk.{index}."
        decoder.map_layer(tensors, prefix, block, LAYER_NAMES)
        tensors.update(f"{prefix}self_attn.A_log", unfold=decoder.unfold_decay)
        tensors.stack_experts(f"{prefix}mlp.experts.", block, config.n_routed_experts)
        tensors.sources[f"{prefix}self_attn.kv_b_proj.weight"] = SplitKeysAndValues(
            f"{block}attn_k_b.weight", f"{block}attn_v_b.weight", config.qk_nope_head_dim, config.v_head_dim
        )
