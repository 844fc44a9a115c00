"""Stand-ins for Qwen3.5, with the values of the released Qwen3.5-0.8B configuration (Qwen/Qwen3.5-0.8B)."""

import json
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer

from headrace.core.sizes import round_up
from headrace.models.qwen3_5.tensors import LANGUAGE_MODEL_PREFIX, VISION_PREFIX
from headrace.weights.schema import Schema
from standins.release import Json
from standins.templates import released_template

ROPE: Json = dict(
    rope_type="default",
    rope_theta=10_000_000,
    partial_rotary_factor=0.25,
    mrope_section=[11, 11, 10],
    mrope_interleaved=True,
)
TEXT: Json = dict(
    dtype="bfloat16",
    vocab_size=248320,
    hidden_size=1024,
    intermediate_size=3584,
    hidden_act="silu",
    num_hidden_layers=24,
    full_attention_interval=4,
    max_position_embeddings=262144,
    rms_norm_eps=1e-6,
    tie_word_embeddings=True,
    mtp_num_hidden_layers=1,
    mtp_use_dedicated_embeddings=False,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=256,
    attention_bias=False,
    attn_output_gate=True,
    rope_parameters=ROPE,
    linear_conv_kernel_dim=4,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
# These are the sizes of Qwen3.5-35B-A3B, from transformers' configuration class.
LARGE_MOE: Json = dict(
    hidden_size=2048,
    num_hidden_layers=40,
    num_attention_heads=16,
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    tie_word_embeddings=False,
)
# These are the fields that decide the tensors of Qwen3-Next-80B-A3B and Qwen3-Coder-Next, and of Qwen3-30B-A3B and
# Qwen3-Coder-30B-A3B.
_QWEN3: Json = dict(vocab_size=151936, hidden_size=2048, num_hidden_layers=48, max_position_embeddings=262144)
_QWEN3 |= dict(intermediate_size=5120, decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True)
RELEASED_NEXT = _QWEN3 | dict(
    model_type="qwen3_next",
    num_attention_heads=16,
    num_key_value_heads=2,
    head_dim=256,
    linear_conv_kernel_dim=4,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_experts=512,
    num_experts_per_tok=10,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
RELEASED_MOE = _QWEN3 | dict(
    model_type="qwen3_moe",
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
)
# This vision tower is small. Like those of the larger releases, its heads are not a multiple of 16 wide.
VISION: Json = dict(
    depth=2,
    hidden_size=48,
    num_heads=2,
    intermediate_size=112,
    hidden_act="gelu_pytorch_tanh",
    in_channels=3,
    patch_size=16,
    temporal_patch_size=2,
    spatial_merge_size=2,
    num_position_embeddings=49,
    deepstack_visual_indexes=[],
)
# A vocab_size of 0 is replaced by the tokenizer's. rope_theta is small because low frequencies would hardly turn within
# a test's few tokens, and so would hide a wrong M-RoPE axis.
_TINY: Json = dict(
    vocab_size=0,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=4,
    num_attention_heads=4,
    head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    rope_parameters=ROPE | dict(rope_theta=50, mrope_section=[4, 2, 2]),
    tie_word_embeddings=False,
)
_EXPERTS: Json = dict(
    num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=128
)
SIZES: dict[str, Json] = {
    "qwen-tiny": dict(qwen=_TINY | dict(tie_word_embeddings=True, linear_num_value_heads=2, num_key_value_heads=1)),
    "qwen-tiny-moe": dict(qwen=_TINY | _EXPERTS),
    # This is the smallest whose matrices llama.cpp's K-quants and I-quants accept: their widths are multiples of 256.
    "qwen-256": dict(
        qwen=_TINY
        | _EXPERTS
        | dict(hidden_size=256, moe_intermediate_size=256, shared_expert_intermediate_size=256, num_hidden_layers=8)
        # These sections interleave evenly, as the release's do. With others, llama.cpp does not rotate the last pair.
        | dict(rope_parameters=ROPE | dict(rope_theta=50, mrope_section=[3, 3, 2]))
        | dict(linear_key_head_dim=128, linear_value_head_dim=128)
    ),
    "qwen-0.8b": dict(qwen={}),
}

SPECIAL_TOKENS = [f"<|{name}|>" for name in ("endoftext", "im_start", "im_end")]
VISION_TOKENS = dict(vision_start="vision_start", vision_end="vision_end", image="image_pad", video="video_pad")
ADDED_TOKENS = [f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response") for slash in ("", "/")]


def configuration(changes: Json, vision: Json = VISION) -> Json:
    text = TEXT | changes
    if "hc_count" in text:
        model_type, class_prefix = "qwen4_exp", "Qwen4Exp"
    elif "num_experts" in text:
        model_type, class_prefix = "qwen3_5_moe", "Qwen3_5Moe"
    else:
        model_type, class_prefix = "qwen3_5", "Qwen3_5"
    is_full = ((layer + 1) % text["full_attention_interval"] == 0 for layer in range(text["num_hidden_layers"]))
    layer_types = ["full_attention" if each else "linear_attention" for each in is_full]
    return dict(
        architectures=[f"{class_prefix}ForConditionalGeneration"],
        model_type=model_type,
        tie_word_embeddings=text["tie_word_embeddings"],
        text_config=text | dict(model_type=f"{model_type}_text", layer_types=layer_types),
        vision_config=vision | dict(out_hidden_size=text["hidden_size"]),
    )


def write_small_files(size: Json, tokenizer: Tokenizer, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tokenizer.add_special_tokens(SPECIAL_TOKENS + [f"<|{name}|>" for name in VISION_TOKENS.values()])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED_TOKENS])
    tokenizer.save(str(out / "tokenizer.json"))
    template = "qwen3_8" if "hc_count" in size["qwen"] else "qwen3_5_think"
    (out / "chat_template.jinja").write_text(released_template(template), "utf-8")

    text = size["qwen"] | dict(eos_token_id=tokenizer.token_to_id(SPECIAL_TOKENS[0]))
    if text.get("vocab_size") == 0:
        text["vocab_size"] = round_up(tokenizer.get_vocab_size(), 128)
    ids = {f"{role}_token_id": tokenizer.token_to_id(f"<|{token}|>") for role, token in VISION_TOKENS.items()}
    patches = dict(patch_size=16, temporal_patch_size=2, merge_size=2, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    images = dict(image_processor_type="Qwen2VLImageProcessor", size=dict(shortest_edge=4096, longest_edge=1 << 18))
    files = dict(
        config=configuration(text) | ids,
        tokenizer_config=dict(
            tokenizer_class="PreTrainedTokenizerFast", eos_token=SPECIAL_TOKENS[2], pad_token=SPECIAL_TOKENS[0]
        ),
        preprocessor_config=patches | images,
    )
    for file, fields in files.items():
        (out / f"{file}.json").write_text(json.dumps(fields, indent=1))


def as_released(tensors: dict[str, torch.Tensor], schema: Schema) -> dict[str, torch.Tensor]:
    """Stores the tensors as the release does.

    Norms' weights are stored minus one, except in the gated norms and the vision tower. Experts are fused, except in
    the MTP layer.
    """
    for name, tensor in tensors.items():
        if tensor.dim() == 1 and "norm" in name and not name.startswith(VISION_PREFIX) and ".linear_attn." not in name:
            tensor -= 1
    for name, alias in schema.aliases.items():
        if name.startswith(LANGUAGE_MODEL_PREFIX) and ".experts." in name and alias.parts[0] in tensors:
            tensors[name] = torch.cat([tensors.pop(part) for part in alias.parts]).view(alias.shape)
    # A tied embedding is also lm_head. Unless it is scaled down, the model is certain to repeat its last token.
    table = f"{LANGUAGE_MODEL_PREFIX}.embed_tokens.weight"
    if table in tensors and schema.tied:
        tensors[table] *= 3 / tensors[table].shape[1] ** 0.5
    return tensors
