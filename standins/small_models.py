"""Writes a very small model of each family, with random weights and the toy's vocabulary.

Sizes that GGUF's layouts could confuse are all different, so that no permutation is its own inverse.
"""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from headrace.models.registry import Architecture
from standins import TOY, generate
from standins.release import Json

_GLM = generate.SIZES["tiny"]
_QWEN: Json = dict(linear_num_value_heads=6, num_hidden_layers=3, full_attention_interval=3)
# These are sizes for `standins.generate`.
GENERATED: dict[str, Json] = {
    "glm": _GLM
    | dict(
        layers=4,
        period=2,
        text=_GLM["text"] | dict(v_head_dim=96, indexer_types=["full", "full", "full", "shared"]),
    ),
    "qwen3.5": dict(qwen=generate.SIZES["qwen-tiny"]["qwen"] | _QWEN),
    "qwen3.5-moe": dict(qwen=generate.SIZES["qwen-tiny-moe"]["qwen"] | _QWEN),
    "qwen4": dict(qwen=generate.SIZES["qwen4-tiny"]["qwen"] | _QWEN | dict(ple_layer_ids=[2], ple_embed_dim=256)),
}
TEXT: Json = dict(
    vocab_size=576,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=1024,
    rms_norm_eps=1e-5,
)
_SCALING: Json = dict(rope_theta=500.0, factor=8.0, original_max_position_embeddings=128)
_GRANITE: Json = dict(
    num_local_experts=6,
    num_experts_per_tok=3,
    embedding_multiplier=3.0,
    attention_multiplier=0.1,
    residual_multiplier=0.22,
    logits_scaling=1.7,
)
_EXPERTS: Json = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=64, norm_topk_prob=True)
_QWEN3_NEXT: Json = dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    shared_expert_intermediate_size=128,
    rope_parameters=_SCALING | dict(rope_type="yarn", partial_rotary_factor=0.5),
)
# transformers builds these. Each has its `model_type`, and the fields in which it differs from TEXT.
BUILT: dict[str, tuple[str, Json]] = {
    "llama3": (
        "llama",
        dict(
            head_dim=32,
            rope_parameters=_SCALING | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
        ),
    ),
    "qwen2": ("qwen2", dict(rope_parameters=dict(rope_type="linear", rope_theta=500.0, factor=2.0))),
    "qwen3": (
        "qwen3",
        dict(head_dim=32, tie_word_embeddings=True, rope_parameters=_SCALING | dict(rope_type="yarn", beta_fast=8.0)),
    ),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | dict(head_dim=32)),
    "qwen3-next": ("qwen3_next", _EXPERTS | _QWEN3_NEXT),
    "granite": ("granitemoe", _GRANITE | dict(tie_word_embeddings=True)),
    "smolvlm": ("idefics3", {}),
}
NAMES = [*GENERATED, *BUILT]
SIGLIP: Json = dict(
    hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, image_size=64, patch_size=8
)
SMOLVLM_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>"]
SMOLVLM_TEMPLATE = (
    "{% for part in messages[0].content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
)


def write_small_model(name: str, out: Path, **changes: object) -> Path:
    """`changes` are fields of the configuration, for a model that transformers builds."""
    if name in GENERATED:
        return generate.generate(GENERATED[name], out, tokenizer_file=TOY / "tokenizer.json")
    model_type, fields = BUILT[name]
    torch.manual_seed(0)
    if model_type == "idefics3":
        text = TEXT | dict(pad_token_id=0, architectures=["VLlama3ForCausalLM"])  # The converter needs this name.
        config = transformers.Idefics3Config(text_config=text, vision_config=SIGLIP)
        model = transformers.Idefics3ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(model_type, **TEXT | fields | changes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(out)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TOY / file, out / file)
    if model_type == "idefics3":
        _write_smolvlm_processor(out)
    if model_type == "qwen3_next":
        _add_mtp_layer(out)
    return out


def _add_mtp_layer(out: Path) -> None:
    """transformers leaves this layer out."""
    tensors = load_file(out / "model.safetensors")
    for name, spec in Architecture.read(out).schema.tensors.items():
        if spec.optional_module:
            tensors[name] = 0.2 * torch.randn(spec.shape).bfloat16()
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})


def _write_smolvlm_processor(out: Path) -> None:
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    tokenizer.add_special_tokens(SMOLVLM_TOKENS)
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_text(SMOLVLM_TEMPLATE)
    settings = dict(image_mean=[0.5, 0.4, 0.3], image_std=[0.5, 0.25, 0.2], size=dict(longest_edge=128))
    (out / "preprocessor_config.json").write_text(json.dumps(settings))
