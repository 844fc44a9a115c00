"""The tensors of a Qwen3.8-Flash-Next checkpoint."""

from dataclasses import replace

from headrace.models.qwen3_5 import tensors as qwen3_5
from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from headrace.weights.schema import Alias, Schema, Tensors, TensorSpec, weight_specs, with_prefix

MIXER = "hyper_connection_mixer"
NGRAM_TABLE = "ple.ple_embedding.ngram_embedding"


def schema(config: Qwen4ExpConfig) -> Schema:
    prefix = qwen3_5.language_model_prefix(config)
    body = with_prefix(MIXER, _gated_residual(config, has_inject=False))
    aliases = {}
    for index in range(config.num_hidden_layers):
        body |= with_prefix(f"layers.{index}", _decoder_layer(config, config.is_linear_attention(index)))
    for index in config.ple_layers:
        body |= with_prefix(f"layers.{index}.ple", _per_layer_embedding(config))
        table = f"layers.{index}.{NGRAM_TABLE}"
        shards = with_prefix(table, ngram_shards(config, index))
        # In an FP8 checkpoint, all the shards have one scale.
        body |= {name: replace(spec, shared_scale="weight_scale") for name, spec in shards.items()}
        # transformers can also save the table whole.
        shape = (sum(spec.shape[0] for spec in shards.values()), config.ngram_head_dim)
        aliases[f"{prefix}.{table}.weight"] = Alias(tuple(with_prefix(prefix, shards)), shape)
    return qwen3_5.schema_with(config, body, _mtp_layer(config), aliases)


def ngram_shards(config: Qwen4ExpConfig, layer: int) -> Tensors:
    """Returns the consecutive parts of a layer's n-gram table."""
    sizes = config.ngram_shard_sizes(layer)
    return weight_specs({f"shard_{index}": (rows, config.ngram_head_dim) for index, rows in enumerate(sizes)})


def _decoder_layer(config: Qwen4ExpConfig, is_linear_attention: bool) -> Tensors:
    tensors = qwen3_5.sublayers(config, is_linear_attention)
    if not is_linear_attention:
        tensors |= with_prefix("self_attn.indexer", _indexer(config))
    for name in ("attn_hyper_connection", "mlp_hyper_connection"):
        tensors |= with_prefix(name, _gated_residual(config, has_inject=True))
    return tensors


def _mtp_layer(config: Qwen4ExpConfig) -> Tensors:
    tensors = weight_specs(
        {
            "pre_fc_norm_embedding": (config.hidden_size,),
            "pre_fc_norm_hidden": (config.residual_width,),
            "fc_embedding": (config.hidden_size, config.hidden_size),
            "fc_hidden": (config.hidden_size, config.hidden_size),
        }
    )
    tensors |= with_prefix(MIXER, _gated_residual(config, has_inject=False))
    return tensors | with_prefix("layers.0", _decoder_layer(config, is_linear_attention=False))


def _gated_residual(config: Qwen4ExpConfig, has_inject: bool) -> Tensors:
    shapes: dict[str, tuple[int, ...]] = {
        "hc_norm": (config.residual_width,),
        "input_mix_weight_down": (config.hc_lowrank, config.residual_width),
        "input_mix_weight_up": (config.residual_width, config.hc_lowrank),
    }
    if has_inject:
        shapes["block_inject_weight"] = (config.hc_count, config.residual_width)
    return weight_specs(shapes)


def _indexer(config: Qwen4ExpConfig) -> Tensors:
    return weight_specs(
        {
            "index_qk_proj": ((config.indexer_n_heads + 1) * config.indexer_head_dim, config.hidden_size),
            "q_layernorm": (config.indexer_head_dim,),
            "k_layernorm": (config.indexer_head_dim,),
        }
    )


def _per_layer_embedding(config: Qwen4ExpConfig) -> Tensors:
    tensors = weight_specs(
        {
            "key_proj": (config.residual_width, config.ngram_embedding_width),
            "value_proj": (config.hidden_size, config.ngram_embedding_width),
            "norm_key": (config.residual_width,),
            "norm_query": (config.residual_width,),
            "norm_conv": (config.residual_width,),
            "conv1d": (config.residual_width, 1, config.ple_conv_kernel_size),
        }
    )
    tensors["ple_embedding.layer_multipliers"] = TensorSpec((config.ngram_size,), "I64")
    tensors["ple_embedding.ngram_heads_vocab_sizes"] = TensorSpec((config.ngram_heads,), "I64")
    tensors["ple_embedding.ngram_heads_offsets"] = TensorSpec((config.ngram_heads,), "I64")
    return tensors
