"""Rearranges a stand-in's tensors as llama.cpp's converter does.

It shares no code with the reader in `headrace.models.gguf`, and most names come from the gguf package's tables.
"""

import re
from typing import Any

import torch
from gguf import MODEL_ARCH, get_tensor_name_map
from torch import Tensor

Tensors = dict[str, Tensor]

MAX_VISION_LAYERS = 32
NGRAM_TABLE = "per_layer_token_embd.weight"

# The package does not know GLM-5.3-Flash, but it knows the two models that most of its layers come from.
# Nor does it know Qwen3.8-Flash-Next, whose own tensors are in RENAMES.
NAME_TABLES = {
    "glm5-next": [MODEL_ARCH.KIMI_LINEAR, MODEL_ARCH.GLM_DSA],
    "qwen4exp": [MODEL_ARCH.QWEN35MOE],
    "qwen35": [MODEL_ARCH.QWEN35],
    "qwen35moe": [MODEL_ARCH.QWEN35MOE],
    "qwen3next": [MODEL_ARCH.QWEN3NEXT],
    "qwen3moe": [MODEL_ARCH.QWEN3MOE],
    "qwen3": [MODEL_ARCH.QWEN3],
    "qwen2": [MODEL_ARCH.QWEN2],
    "llama": [MODEL_ARCH.LLAMA],
    "granitemoe": [MODEL_ARCH.GRANITE_MOE],
    "clip": [MODEL_ARCH.MMPROJ],
}
# Each pattern in turn is replaced. The result is a name in those tables, or the final name.
RENAMES = {
    r"^model\.(language_model|text_model)\.": "model.",
    r"^model\.visual\.": "visual.",
    r"block_sparse_moe\.router\.": "mlp.gate.",
    r"block_sparse_moe\.": "mlp.",
    r"^model\.layers\.(\d+)\.(hc_\w+)": r"blk.\1.\2.weight",
    r"^model\.layers\.(\d+)\..*\.dt_bias": r"blk.\1.ssm_dt.bias",
    r"^model\.layers\.(\d+)\..*\.e_score_correction_bias": r"blk.\1.exp_probs_b.bias",
    r"^model\.layers\.(\d+)\..*\.index_kpool_compress_(\w+)": r"blk.\1.indexer_compressor_\2.weight",
    r"^model\.layers\.(\d+)\.attn_hyper_connection\.": r"blk.\1.hc_attn_",
    r"^model\.layers\.(\d+)\.mlp_hyper_connection\.": r"blk.\1.hc_ffn_",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"_(?:hc_(norm)|input_mix_weight_(down|up)|block_(inject)_weight)\.": r"_\1\2\3.",
    r"^model\.layers\.(\d+)\.self_attn\.indexer\.([qk])_layernorm": r"blk.\1.indexer.\2_norm",
    r"^model\.layers\.(\d+)\.self_attn\.indexer\.index_qk_proj": r"blk.\1.indexer.qk_proj",
    r".*\.ngram_embedding\.shard_\d+\.weight": NGRAM_TABLE,
    r"^model\.layers\.(\d+)\.ple\.(\w+?)(_proj)?\.": r"blk.\1.ple_\2.",
    r"^visual\.merger\.norm\.": "v.post_ln.",
    r"^visual\.merger\.linear_fc1\.": "mm.0.",
    r"^visual\.merger\.linear_fc2\.": "mm.2.",
}
# A Qwen hybrid's MTP layer becomes one more block, whose number goes in the braces.
QWEN_MTP_NAMES = {
    "mtp.layers.0.": "model.layers.{}.",
    "mtp.fc.": "blk.{}.nextn.eh_proj.",
    "mtp.pre_fc_norm_embedding.": "blk.{}.nextn.enorm.",
    "mtp.pre_fc_norm_hidden.": "blk.{}.nextn.hnorm.",
    "mtp.norm.": "blk.{}.nextn.shared_head_norm.",
    "mtp.fc_": "blk.{}.nextn.fc_",
    "mtp.hyper_connection_mixer.": "blk.{}.nextn.hc_head_",
}


def model_tensors(architecture: str, config: Any, original: Tensors) -> Tensors:
    """Takes float32 tensors by the schema's names, and returns them by the file's."""
    for prefix, template in QWEN_MTP_NAMES.items():
        block_prefix = template.format(config.num_hidden_layers)
        original = {name.replace(prefix, block_prefix): values for name, values in original.items()}
    tensors = _renamed(architecture, config.num_hidden_layers + 1, original)
    for name in list(tensors):
        if name.endswith("ssm_a"):
            tensors[name] = -tensors[name].exp()
        if architecture in ("llama", "granitemoe") and name.endswith(("attn_q.weight", "attn_k.weight")):
            halves = tensors[name].unflatten(0, (-1, 2, config.head_size // 2))
            tensors[name] = halves.transpose(1, 2).flatten(0, 2)
        if architecture in ("qwen4exp", "qwen35", "qwen35moe", "qwen3next"):
            tensors[name] = _qwen_tensor(config, name, tensors[name], tiles_heads=architecture != "qwen3next")
        if name.endswith("attn_kv_b.weight"):
            heads = tensors.pop(name).unflatten(0, (config.num_attention_heads, -1))
            tensors[name.replace("kv_b", "k_b")] = heads[:, : config.qk_nope_head_dim].mT
            tensors[name.replace("kv_b", "v_b")] = heads[:, config.qk_nope_head_dim :]
    if architecture == "llama" and config.rope_parameters.rope_type == "llama3":
        rope = config.rope_parameters.model_copy(update={"rope_type": "default"})
        unscaled = config.model_copy(update={"rope_parameters": rope})
        tensors["rope_freqs.weight"] = unscaled.rope_frequencies()[0] / config.rope_frequencies()[0]
    if architecture == "qwen3next":
        _split_qkvz(config, tensors)
    if architecture == "qwen4exp":
        _rearrange_qwen4(config, tensors)
    if architecture in ("qwen35", "qwen4exp"):
        fuse(tensors, "attn_qkv_gate", ["attn_qkv", "attn_gate"])
        fuse(tensors, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
    return tensors


def mmproj_tensors(original: Tensors) -> Tensors:
    tensors = _renamed("clip", MAX_VISION_LAYERS, original)
    if tensors["v.patch_embd.weight"].dim() == 5:
        tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = tensors["v.patch_embd.weight"].unbind(2)
    return tensors


def fuse(tensors: Tensors, fused_name: str, parts: list[str]) -> None:
    """Joins the rows of these modules' weights, and of their biases, in every block that has them."""
    for name in list(tensors):
        if f".{parts[0]}." in name:
            values = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused_name)] = torch.cat(values, max(values[0].dim() - 2, 0))


def _renamed(architecture: str, num_layers: int, original: Tensors) -> Tensors:
    """Also stacks each layer's experts, which must be in the order of their numbers."""
    tables = [get_tensor_name_map(each, num_layers) for each in NAME_TABLES[architecture]]
    stacks: dict[str, list[Tensor]] = {}
    for name, values in original.items():
        name = re.sub(r"\.experts\.\d+\.", ".experts.", name)
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        known_names = (table.get_name(name, try_suffixes=(".weight", ".bias")) for table in tables)
        stacks.setdefault(next(filter(None, known_names), name), []).append(values)
    if NGRAM_TABLE in stacks:
        stacks[NGRAM_TABLE] = [torch.cat(stacks[NGRAM_TABLE])]
    return {name: torch.stack(stack) if "_exps." in name else stack[0] for name, stack in stacks.items()}


def _split_qkvz(config: Any, tensors: Tensors) -> None:
    """Sorts the rows of Qwen3-Next's input projection by their kind, where the checkpoint sorts them by key head."""
    head_dim = config.linear_key_head_dim
    group_rows = head_dim * config.linear_num_value_heads // config.linear_num_key_heads
    for name in [name for name in tensors if ".ssm_in." in name]:
        by_key_head = tensors.pop(name).unflatten(0, (config.linear_num_key_heads, -1))
        *qkv, z = (part.flatten(0, 1) for part in by_key_head.split([head_dim, head_dim, group_rows, group_rows], 1))
        tensors[name.replace("ssm_in", "attn_qkv")] = torch.cat(qkv)
        tensors[name.replace("ssm_in", "attn_gate")] = z


def _rearrange_qwen4(config: Any, tensors: Tensors) -> None:
    for name in list(tensors):
        if ".qk_proj." in name:
            q, k = tensors.pop(name).tensor_split([-config.indexer_head_dim])
            tensors |= {name.replace("qk_proj", "q_proj"): q, name.replace("qk_proj", "k_proj"): k}
        if ".fc_embedding." in name:
            halves = [tensors.pop(name), tensors.pop(name.replace("fc_embedding", "fc_hidden"))]
            tensors[name.replace("fc_embedding", "eh_proj")] = torch.cat(halves, 1)
    for module in ("hc_attn", "hc_ffn"):
        fuse(tensors, f"{module}_down_inject", [f"{module}_down", f"{module}_inject"])


def _qwen_tensor(config: Any, name: str, values: Tensor, tiles_heads: bool) -> Tensor:
    def tiled(grouped: Tensor) -> Tensor:
        """Puts the rows of every key head's first value head first, and then those of their second."""
        if not tiles_heads:
            return grouped
        group_size = config.linear_num_value_heads // config.linear_num_key_heads
        return grouped.unflatten(0, (config.linear_num_key_heads, group_size, -1)).transpose(0, 1).flatten(0, 2)

    module = name.split(".")[2] if name.startswith("blk.") else name
    if "norm" in name and module != "ssm_norm":
        return values + 1
    if module == "ple_conv1d":
        return values.squeeze(1)
    if module in ("attn_qkv", "ssm_conv1d"):
        qk_rows = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([values[:qk_rows], tiled(values[qk_rows:])]).squeeze(1)
    if module in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return tiled(values)
    if module == "ssm_out":
        return tiled(values.T).T
    return values[0] if module == "ffn_gate_inp_shexp" else values
