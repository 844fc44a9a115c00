"""Qwen3.8-Flash-Next's language model in a GGUF file. Its attention and its experts are stored as Qwen3.5's are."""

from headrace.models.gguf import qwen3_5
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.qwen3_5.tensors import LANGUAGE_MODEL_PREFIX, MTP_PREFIX
from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from headrace.models.qwen4_exp.tensors import MIXER, NGRAM_TABLE
from headrace.weights.gguf.sources import Columns, Integers, JoinedRows, Rows

TABLE = "per_layer_token_embd.weight"
GATED_RESIDUAL_NAMES = {
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
INDEXER_NORM_NAMES = {"q_layernorm": "q_norm", "k_layernorm": "k_norm"}
PLE_NAMES = {"key_proj": "key", "value_proj": "value", "conv1d": "conv1d"}
PLE_NORM_NAMES = {name: name for name in ("norm_key", "norm_query", "norm_conv")}
# The file has the n-gram hash's tensors in its metadata, under these keys.
HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}


def config(metadata: Metadata) -> Json:
    fields = qwen3_5.moe_config(metadata)
    return {
        **fields,
        **_ngram_fields(metadata),
        "output_gate_type": "sigmoid",  # The file does not record this, and llama.cpp assumes the release's.
        "hc_count": metadata.integer("hyper_connection.count"),
        "hc_lowrank": metadata.integer("hyper_connection.low_rank"),
        "indexer_n_heads": metadata.integer("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": metadata.integer("attention.indexer.key_length"),
        "indexer_budget": metadata.integer("attention.indexer.top_k"),
        "indexer_compress_ratio": _compress_ratio(metadata, fields["layer_types"]),
    }


def _compress_ratio(metadata: Metadata, layer_types: list[str]) -> int:
    """The MTP layer's entry is not read. That layer only drafts, and does so with the ratio of the others."""
    listed = metadata.integers("attention.compress_ratios", len(layer_types))
    ratios = {ratio for ratio, layer_type in zip(listed, layer_types, strict=True) if layer_type == "full_attention"}
    if 0 in ratios:
        metadata.refuse(
            "an attention layer has a compress ratio of 0, which turns its indexer off. A converter writes that if it "
            "looks for full_attention layers, and its version of transformers calls them indexed_attention"
        )
    if len(ratios) != 1:
        metadata.refuse(f"its attention layers must have one compress ratio, and they have {sorted(ratios)}")
    return ratios.pop()


def _ngram_fields(metadata: Metadata) -> Json:
    if "ple.layers" not in metadata:
        return {"ple_layer_ids": []}
    if TABLE not in metadata.file.tensors:
        metadata.refuse(f"it has no n-gram table, {TABLE}; give a file that was converted without --no-ple")
    table = metadata.tensor(TABLE)
    ngram_size = metadata.integer("ple.ngram_size", minimum=2)
    heads_per_ngram = metadata.integer("ple.heads_per_ngram")
    return {
        "ple_layer_ids": [metadata.integer("ple.layers", minimum=0) + 1],  # A file has room for only one.
        "ple_embed_dim": (ngram_size - 1) * heads_per_ngram * table.columns,
        "ple_conv_kernel_size": metadata.integer("ple.conv_kernel"),
        "ngram_size": ngram_size,
        "heads_per_ngram": heads_per_ngram,
        "eos_token_id": metadata.integer("ple.eos_token_id", minimum=0),
        # These three describe the table as it is stored: in one part, and already padded.
        "ngram_vocab_size_base": metadata.integers("ple.head_vocab_sizes", 1)[0],
        "make_ngram_vocab_size_divisible_by": table.rows,
        "split_ngram_parts": 1,
    }


def map_tensors(config: Qwen4ExpConfig, tensors: TensorMap) -> None:
    qwen3_5.map_tensors(config, tensors)
    _map_gated_residual(tensors, f"{LANGUAGE_MODEL_PREFIX}.{MIXER}.", "output_hc_")
    for index in range(config.num_hidden_layers):
        _map_layer(config, tensors, f"{LANGUAGE_MODEL_PREFIX}.layers.{index}.", f"blk.{index}.")
    for index in config.ple_layers:
        _map_per_layer_embedding(tensors, f"{LANGUAGE_MODEL_PREFIX}.layers.{index}.", f"blk.{index}.")

    block = f"blk.{config.num_hidden_layers}."
    _map_layer(config, tensors, f"{MTP_PREFIX}.layers.0.", block)
    _map_mtp_mixer(tensors, f"{MTP_PREFIX}.{MIXER}.", f"{block}nextn.")
    for half, name in enumerate(("fc_embedding", "fc_hidden")):
        tensors.sources[f"{MTP_PREFIX}.{name}.weight"] = Columns(
            f"{block}nextn.eh_proj.weight",
            first_column=half * config.hidden_size,
            stored_columns=2 * config.hidden_size,
        )


def _map_mtp_mixer(tensors: TensorMap, prefix: str, stored_prefix: str) -> None:
    """Some forks of llama.cpp keep only this mixer's norm, and draft with the matrices of the model's own mixer."""
    if f"{stored_prefix}shared_head_norm.weight" in tensors.stored:
        _map_gated_residual(tensors, prefix, "output_hc_")
        tensors.update(f"{prefix}hc_norm.weight", name=f"{stored_prefix}shared_head_norm.weight")
    else:
        _map_gated_residual(tensors, prefix, f"{stored_prefix}hc_head_")


def _map_layer(config: Qwen4ExpConfig, tensors: TensorMap, prefix: str, block: str) -> None:
    _map_gated_residual(tensors, f"{prefix}attn_hyper_connection.", f"{block}hc_attn_")
    _map_gated_residual(tensors, f"{prefix}mlp_hyper_connection.", f"{block}hc_ffn_")
    indexer = f"{prefix}self_attn.indexer."
    qwen3_5.map_zero_centered_norms(tensors, indexer, f"{block}indexer.", INDEXER_NORM_NAMES)
    tensors.sources[f"{indexer}index_qk_proj.weight"] = JoinedRows(
        parts=(Rows(f"{block}indexer.q_proj.weight"), Rows(f"{block}indexer.k_proj.weight")),
        sizes=(config.indexer_n_heads * config.indexer_head_dim, config.indexer_head_dim),
    )


def _map_gated_residual(tensors: TensorMap, prefix: str, stored_prefix: str) -> None:
    tensors.rename(prefix, stored_prefix, GATED_RESIDUAL_NAMES)
    qwen3_5.map_zero_centered_norms(tensors, prefix, stored_prefix, {"hc_norm": "norm"})
    # Recent converters join the two projections that have the same input.
    projections = [f"{prefix}input_mix_weight_down.weight", f"{prefix}block_inject_weight.weight"]
    tensors.fuse_if_stored(f"{stored_prefix}down_inject.weight", projections)


def _map_per_layer_embedding(tensors: TensorMap, prefix: str, block: str) -> None:
    tensors.rename(f"{prefix}ple.", f"{block}ple_", PLE_NAMES)
    qwen3_5.map_zero_centered_norms(tensors, f"{prefix}ple.", f"{block}ple_", PLE_NORM_NAMES)
    tensors.sources[f"{prefix}{NGRAM_TABLE}.shard_0.weight"] = Rows(TABLE)
    for module_name, key in HASH_KEYS.items():
        name = f"{prefix}ple.ple_embedding.{module_name}"
        (count,) = tensors.schema.tensors[name].shape
        tensors.sources[name] = Integers(tuple(tensors.metadata.integers(key, count)))
