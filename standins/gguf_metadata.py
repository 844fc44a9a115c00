"""The GGUF metadata that llama.cpp's converter would give a stand-in."""

import json
from pathlib import Path
from typing import Any

from gguf import ExpertGatingFuncType, TokenType

from headrace.core.files import read_json
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.granitemoe import GraniteMoeConfig
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.llama import Qwen2Config, Qwen3Config
from headrace.models.moe import MoeConfig
from headrace.models.qwen3_5.config import QwenConfig, QwenMoeConfig
from headrace.models.qwen3_moe import Qwen3MoeConfig
from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from standins.gguf_tensors import Tensors
from standins.release import Json

# The names under `general.sampling`, by those in generation_config.json.
SAMPLING_KEYS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p"}
GLM_TOKEN_ROLES = {"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>", "unknown": "<|endoftext|>"}
# The keys that hold the n-gram hash's integers, by the last part of their tensors' names.
HASH_KEYS = {
    "layer_multipliers": "qwen4exp.ple.layer_multipliers",
    "ngram_heads_offsets": "qwen4exp.ple.head_offsets",
    "ngram_heads_vocab_sizes": "qwen4exp.ple.head_vocab_sizes",
}


def model_metadata(architecture: str, config: Any, num_mtp_layers: int) -> Json:
    keys: Json = {
        "block_count": config.num_hidden_layers + num_mtp_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    if num_mtp_layers:
        keys["nextn_predict_layers"] = num_mtp_layers
    if hasattr(config, "intermediate_size"):
        keys["feed_forward_length"] = config.intermediate_size
    if isinstance(config, GlmConfig):
        keys |= _glm_keys(config, num_mtp_layers)
    else:
        keys |= _attention_keys(config)
    if isinstance(config, QwenConfig):
        keys |= _qwen_keys(config, num_mtp_layers)
    if isinstance(config, MoeConfig):
        keys["expert_count"] = config.num_experts
        keys["expert_used_count"] = config.num_experts_per_tok
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    if isinstance(config, Qwen4ExpConfig):
        keys |= _qwen4_keys(config, num_mtp_layers)
    if isinstance(config, GraniteMoeConfig):
        keys |= _granite_keys(config)
    general = {"general.architecture": architecture, "general.type": "model"}
    return general | {f"{architecture}.{key}": value for key, value in keys.items()}


def _attention_keys(config: Any) -> Json:
    rope = config.rope_parameters
    keys = {
        "attention.head_count_kv": config.num_key_value_heads or config.num_attention_heads,
        "rope.freq_base": float(rope.rope_theta or config.rope_theta),
    }
    if config.head_dim:
        keys |= {"attention.key_length": config.head_dim, "attention.value_length": config.head_dim}
    if not isinstance(config, Qwen2Config | Qwen3Config | Qwen3MoeConfig):
        keys["rope.dimension_count"] = config.rotary_dim
    if rope.rope_type in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": rope.factor}
    if rope.rope_type == "yarn":
        keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings
        optional = {"attn_factor": rope.attention_factor, "beta_fast": rope.beta_fast, "beta_slow": rope.beta_slow}
        keys |= {f"rope.scaling.yarn_{key}": value for key, value in optional.items() if value is not None}
    return keys


def _granite_keys(config: GraniteMoeConfig) -> Json:
    return {
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
        "attention.scale": config.attention_multiplier,
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "logit_scale": config.logits_scaling,
    }


def _qwen_keys(config: QwenConfig, num_mtp_layers: int) -> Json:
    is_recurrent = [config.is_linear_attention(layer) for layer in range(config.num_hidden_layers)]
    keys: Json = {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": is_recurrent + [False] * num_mtp_layers,
        "full_attention_interval": config.full_attention_interval,
    }
    if config.has_multimodal_form:
        keys["rope.dimension_sections"] = [*config.rope_parameters.mrope_section, 0]
    if isinstance(config, QwenMoeConfig):
        keys["expert_shared_feed_forward_length"] = config.shared_expert_intermediate_size
    return keys


def _qwen4_keys(config: Qwen4ExpConfig, num_mtp_layers: int) -> Json:
    ratio = config.indexer_compress_ratio
    ratios = [0 if config.is_linear_attention(layer) else ratio for layer in range(config.num_hidden_layers)]
    return {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": ratios + [ratio] * num_mtp_layers,
        "ple.layers": config.ple_layers,
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.ngram_eos_token_id,
        "embedding_length_per_layer_input": config.ngram_head_dim,
    }


def hash_metadata(integers: Tensors) -> Json:
    return {HASH_KEYS[name.rpartition(".")[2]]: values.tolist() for name, values in integers.items()}


def _glm_keys(config: GlmConfig, num_mtp_layers: int) -> Json:
    kv_heads = [int(not config.is_linear_attention(layer)) for layer in range(config.num_hidden_layers)]
    kv_heads += [1] * num_mtp_layers
    return {
        "attention.head_count_kv": kv_heads,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.head_count": config.index_n_heads,
        "attention.indexer.key_length": config.index_head_dim,
        "attention.indexer.top_k": config.index_topk,
        "attention.indexer.kpool": config.index_kpool,
        "attention.indexer.types": [each == "full" for each in config.indexer_types],
        "rope.dimension_count": 0,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "kda.head_dim": config.linear_head_dim,
        "kda.gate_lower_bound": config.linear_lower_bound,
        "hyper_connection.count": config.hc_mult,
        "hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        "hyper_connection.epsilon": config.hc_eps,
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "swiglu_clamp_exp": [config.swiglu_limit] * len(kv_heads),
        "swiglu_clamp_shexp": [config.swiglu_limit] * len(kv_heads),
    }


def tokenizer_metadata(folder: Path, config: Any) -> Json:
    """It takes a byte-level tokenizer that splits words as SmolLM2's does, as every stand-in's does."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    tokens = [f"[PAD{index}]" for index in range(config.vocab_size)]
    types = [int(TokenType.UNUSED)] * config.vocab_size
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index] = token
        types[index] = int(TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        is_control = added["special"] or added["content"].startswith("<|")
        tokens[added["id"]] = added["content"]
        types[added["id"]] = int(TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    keys = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "token_type": types, "merges": merges}

    settings = read_json(folder / "tokenizer_config.json", optional=True)
    roles = {"bos": settings.get("bos_token"), "eos": settings.get("eos_token"), "padding": settings.get("pad_token")}
    if isinstance(config, GlmConfig):
        roles |= GLM_TOKEN_ROLES
    keys |= {f"{role}_token_id": tokens.index(token) for role, token in roles.items() if token}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}

    template = folder / "chat_template.jinja"
    if template.exists():
        metadata["tokenizer.chat_template"] = template.read_text("utf-8")
    elif "chat_template" in settings:
        metadata["tokenizer.chat_template"] = settings["chat_template"]
    sampling = read_json(folder / "generation_config.json", optional=True)
    metadata |= {f"general.sampling.{key}": sampling[name] for name, key in SAMPLING_KEYS.items() if name in sampling}
    return metadata


def mmproj_metadata(folder: Path, config: Any) -> Json:
    vision = config.vision
    processor = read_json(folder / "processor_config.json", optional=True).get("image_processor")
    processor = processor or read_json(folder / "preprocessor_config.json")
    keys = {
        "projection_dim": config.hidden_size,
        "patch_size": vision.patch_size,
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "image_mean": processor["image_mean"],
        "image_std": processor["image_std"],
    }
    if isinstance(config, Idefics3Config):
        projector_type = "idefics3"
        keys["block_count"] = vision.num_hidden_layers
        keys["attention.head_count"] = vision.num_attention_heads
        keys["attention.layer_norm_epsilon"] = vision.layer_norm_eps
        keys["image_size"] = vision.image_size
        keys["preproc_image_size"] = processor["size"]["longest_edge"]
        keys["projector.scale_factor"] = config.scale_factor
    else:
        projector_type = "qwen3vl_merger"
        keys["block_count"] = vision.depth
        keys["attention.head_count"] = vision.num_heads
        keys["spatial_merge_size"] = vision.spatial_merge_size
    if isinstance(config, GlmConfig):
        projector_type = "glm5v"
        keys["attention.layer_norm_epsilon"] = vision.rms_norm_eps
        keys["swiglu_clamp"] = vision.swiglu_limit
        keys["image_min_pixels"] = processor["min_image_tokens"] * vision.token_side**2
        keys["image_max_pixels"] = processor["max_image_tokens"] * vision.token_side**2
    general = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector_type,
    }
    return general | {f"clip.vision.{key}": value for key, value in keys.items()}
