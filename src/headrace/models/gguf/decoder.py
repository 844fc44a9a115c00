"""The metadata and the tensor names that the language models of several families share."""

from torch import Tensor

from headrace.models.base import MAX_EXPERTS, MAX_LAYERS, MAX_POSITIONS
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap

EMBEDDING = "token_embd.weight"
LM_HEAD = "output.weight"
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
}


def decoder_fields(metadata: Metadata) -> Json:
    """Returns the fields of config.json that every family has."""
    metadata.require("attention.causal", [True], "bidirectional attention")
    metadata.require("pooling_type", [0], "embedding or reranking models")
    if any(key.startswith("prism.hadamard.") for key in metadata.file.metadata):
        metadata.refuse("its weights have a Hadamard transform folded in, which Headrace does not apply to activations")
    return {
        "num_hidden_layers": num_layers(metadata),
        "vocab_size": metadata.tensor(EMBEDDING).rows,
        "hidden_size": metadata.integer("embedding_length"),
        "max_position_embeddings": metadata.integer("context_length", maximum=MAX_POSITIONS),
        "num_attention_heads": metadata.integer("attention.head_count"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": LM_HEAD not in metadata.file.tensors,
    }


def num_layers(metadata: Metadata) -> int:
    """Returns the number of decoder layers. `block_count` also counts MTP layers."""
    block_count = metadata.integer("block_count", maximum=MAX_LAYERS)
    count = block_count - metadata.integer("nextn_predict_layers", 0, minimum=0, maximum=block_count - 1)
    if not _has_block(metadata, 0) and f"blk.{count}.nextn.eh_proj.weight" in metadata.file.tensors:
        metadata.refuse("it holds only an MTP layer; give the file of the model itself")
    if not _has_block(metadata, count - 1):
        metadata.refuse(f"{metadata.prefix}block_count is {block_count}, but it has no layer blk.{count - 1}")
    return count


def _has_block(metadata: Metadata, index: int) -> bool:
    prefix = f"blk.{index}."
    return any(name.startswith(prefix) for name in metadata.file.tensors)


def num_mtp_layers(metadata: Metadata) -> int:
    """Returns 1 if the file has the tensors of an MTP layer. Its metadata may count one that was left out."""
    return int(f"blk.{num_layers(metadata)}.nextn.eh_proj.weight" in metadata.file.tensors)


def num_experts(metadata: Metadata) -> int:
    """The schema lists every expert's tensors, so a wrong count is refused here, before they are listed."""
    count = metadata.integer("expert_count", maximum=MAX_EXPERTS)
    router = metadata.tensor(f"blk.{num_layers(metadata) - 1}.ffn_gate_inp.weight")
    if router.rows != count:
        metadata.refuse(f"{metadata.prefix}expert_count is {count}, but {router.name} chooses among {router.rows}")
    return count


def routed_expert_fields(metadata: Metadata) -> Json:
    """Returns the fields of `MoeConfig`."""
    return {
        "num_experts": num_experts(metadata),
        "num_experts_per_tok": metadata.integer("expert_used_count"),
        "moe_intermediate_size": metadata.integer("expert_feed_forward_length"),
    }


def all_moe_layer_fields(metadata: Metadata) -> Json:
    """Returns the fields that `MixedMoeConfig` adds. In llama.cpp, every layer of such a family has experts."""
    unused_size = metadata.integer("feed_forward_length", 1)
    return {"intermediate_size": unused_size, "mlp_only_layers": [], "norm_topk_prob": True}


def attention_fields(metadata: Metadata) -> Json:
    """Returns the sizes of grouped-query attention."""
    num_heads = metadata.integer("attention.head_count")
    head_dim = metadata.integer("attention.key_length", metadata.integer("embedding_length") // num_heads)
    metadata.require("attention.value_length", [head_dim], "keys and values of different sizes")
    return {"num_key_value_heads": metadata.integer("attention.head_count_kv", num_heads), "head_dim": head_dim}


def rope_parameters(metadata: Metadata) -> Json:
    """As in llama.cpp, a scaling factor without a type means linear scaling."""
    metadata.require("rope.scaling.type", ["none", "linear", "yarn"], "that kind of RoPE scaling")
    metadata.require("rope.scaling.attn_factor", [1], "that factor on RoPE's magnitudes")
    rope: Json = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base", 10000.0)}
    rope_type = metadata.text("rope.scaling.type", "linear")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 0.0))
    if rope_type == "none" or factor == 0:
        return rope
    rope |= {"rope_type": rope_type, "factor": factor}
    if rope_type == "yarn":
        rope |= _yarn_parameters(metadata)
    return rope


def _yarn_parameters(metadata: Metadata) -> Json:
    metadata.require("rope.scaling.yarn_ext_factor", [1], "YaRN with an extrapolation factor")
    metadata.require("rope.scaling.yarn_log_multiplier", [0], "DeepSeek's form of YaRN")
    context_length = metadata.integer("context_length", maximum=MAX_POSITIONS)
    original_length = metadata.integer("rope.scaling.original_context_length", context_length, maximum=MAX_POSITIONS)
    yarn: Json = {
        "original_max_position_embeddings": original_length,
        "truncate": metadata.flag("rope.scaling.yarn_truncate", True),
    }
    for name, key in {"attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}.items():
        if f"rope.scaling.yarn_{key}" in metadata:
            yarn[name] = metadata.number(f"rope.scaling.yarn_{key}")
    return yarn


def map_embeddings(tensors: TensorMap, prefix: str) -> None:
    """Maps the tensors outside the layers. `prefix` is the language model's."""
    tensors.rename(f"{prefix}.", "", {"embed_tokens": "token_embd", "norm": "output_norm"})
    tensors.rename("", "", {"lm_head.weight": LM_HEAD if LM_HEAD in tensors.stored else EMBEDDING})


def map_layer(tensors: TensorMap, prefix: str, block: str, names: dict[str, str]) -> None:
    """Maps one layer by LAYER_NAMES and a family's own `names`. The converter's --fuse-qkv joins three of those."""
    tensors.rename(prefix, block, LAYER_NAMES | names)
    for suffix in ("weight", "bias"):
        tensors.fuse_if_stored(f"{block}attn_qkv.{suffix}", [f"{prefix}self_attn.{x}_proj.{suffix}" for x in "qkv"])


def ignore_mtp_copies(tensors: TensorMap, layer: int) -> None:
    """An MTP layer may have copies of the embedding and the LM head. It drafts with the model's own instead."""
    tensors.ignored.update(f"blk.{layer}.nextn.{name}.weight" for name in ("embed_tokens", "shared_head_head"))


def unfold_decay(stored: Tensor) -> Tensor:
    """Returns a delta rule's A_log, of which the file has -exp(A_log)."""
    return stored.double().neg().log().float()
