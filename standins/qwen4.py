"""Stand-ins for Qwen3.8-Flash-Next, with the values of its released configuration (Qwen/Qwen3.8-Flash-Next)."""

import torch

from headrace.models.qwen3_5.tensors import language_model_prefix
from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from standins import qwen
from standins.release import Json

# These are the fields in which the release differs from Qwen3.5-0.8B's, in `qwen.TEXT`.
TEXT: Json = dict(
    hidden_size=2560,
    num_hidden_layers=48,
    tie_word_embeddings=False,
    eos_token_id=248044,
    num_attention_heads=24,
    linear_num_value_heads=48,
    output_gate_type="sigmoid",
    num_experts=512,
    num_experts_per_tok=10,
    moe_intermediate_size=640,
    shared_expert_intermediate_size=640,
    hc_count=4,
    hc_lowrank=320,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    ple_layer_ids=[2],
    ple_embed_dim=2560,
    ple_conv_kernel_size=4,
    ngram_size=3,
    heads_per_ngram=8,
    ngram_vocab_size_base=20_000_000,
    make_ngram_vocab_size_divisible_by=128,
    split_ngram_parts=128,
)
VISION: Json = qwen.VISION | dict(
    depth=27, hidden_size=1152, num_heads=16, intermediate_size=4304, num_position_embeddings=2304
)
SIZES: dict[str, Json] = {
    # With few indexer heads, many runs of tokens would score exactly 0, and transformers breaks those ties differently.
    "qwen4-tiny": dict(
        qwen=TEXT
        | qwen.SIZES["qwen-tiny-moe"]["qwen"]
        | dict(full_attention_interval=2, hc_lowrank=32, indexer_n_heads=24, indexer_head_dim=32, indexer_budget=32)
        | dict(ple_layer_ids=[3], ple_embed_dim=128, heads_per_ngram=2, ngram_vocab_size_base=500, split_ngram_parts=3)
    ),
    # llama.cpp runs this one. As in the release, only some of its widths are multiples of the K-quants' 256.
    "qwen4-256": dict(
        qwen=TEXT
        | qwen.SIZES["qwen-256"]["qwen"]
        | dict(num_hidden_layers=4, moe_intermediate_size=320, shared_expert_intermediate_size=320, hc_lowrank=160)
        | dict(indexer_n_heads=24, indexer_head_dim=32, indexer_budget=64)
        | dict(ple_embed_dim=256, heads_per_ngram=4, ngram_vocab_size_base=500, split_ngram_parts=3)
    ),
    # This has the released widths, a twelfth of the layers, half of the experts, and a smaller vocabulary and table.
    "qwen4-slice": dict(
        qwen=TEXT
        | dict(num_hidden_layers=4, mtp_num_hidden_layers=0, num_experts=256)
        | dict(vocab_size=0, ngram_vocab_size_base=100_000)
    ),
}


def released_configuration() -> Json:
    return qwen.configuration(TEXT, VISION)


def hash_constants(config: Qwen4ExpConfig, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Returns the integers of every n-gram embedding. As in the release, no product with a token id overflows."""
    tensors = {}
    for layer in config.ple_layers:
        prefix = f"{language_model_prefix(config)}.layers.{layer}.ple.ple_embedding"
        sizes = torch.tensor(config.ngram_head_sizes(layer))
        multipliers = torch.randint(2**62 // config.vocab_size, (config.ngram_size,), generator=generator)
        tensors[f"{prefix}.layer_multipliers"] = 2 * multipliers + 1
        tensors[f"{prefix}.ngram_heads_vocab_sizes"] = sizes
        tensors[f"{prefix}.ngram_heads_offsets"] = sizes.cumsum(0) - sizes
    return tensors
