"""The vision towers of GLM-5.3-Flash, Qwen3.5 and SmolVLM in mmproj files, and their processors' settings."""

from dataclasses import dataclass

from headrace.models.gguf import llama
from headrace.models.gguf.metadata import Json, Metadata
from headrace.models.gguf.tensor_map import TensorMap
from headrace.models.glm5_next import tensors as glm_tensors
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.idefics3 import tensors as idefics3_tensors
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.multimodal import MAX_VISION_LAYERS
from headrace.models.qwen3_5 import tensors as qwen_tensors
from headrace.models.qwen3_5.config import QwenConfig
from headrace.weights.gguf.sources import SplitFrames

# The converter does not record Qwen3.5's limits on an image's tokens. These are the ones that llama.cpp assumes.
QWEN_MIN_IMAGE_TOKENS = 8
QWEN_MAX_IMAGE_TOKENS = 4096

LAYER_NAMES = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "attn.q_norm": "attn_q_norm",
    "attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
GLM_NAMES = {
    "post_layernorm": "v.post_ln",
    "downsample": "mm.patch_merger",
    "merger.proj": "mm.model.fc",
    "merger.post_projection_norm": "mm.post_norm",
    "merger.gate_proj": "mm.gate",
    "merger.up_proj": "mm.up",
    "merger.down_proj": "mm.down",
}
QWEN_NAMES = {
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
SIGLIP_NAMES = {
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "post_layernorm": "post_ln",
}
SIGLIP_LAYER_NAMES = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "out")},
}


@dataclass(frozen=True)
class VisionSettings:
    config: Json  # The fields that config.json gains, such as `vision_config`.
    processor: Json  # The contents of processor_config.json.


def glm_settings(metadata: Metadata) -> VisionSettings:
    # Unsloth's files have the first key, and llama.cpp's the second.
    limit_key = "vision.swiglu_limit" if "vision.swiglu_limit" in metadata else "vision.swiglu_clamp"
    vision = _dynamic_resolution_fields(metadata) | {
        "projection_intermediate_size": metadata.tensor("mm.up.weight").rows,
        "attention_bias": "v.blk.0.attn_qkv.bias" in metadata.file.tensors,
        "rms_norm_eps": metadata.number("vision.attention.layer_norm_epsilon"),
        "swiglu_limit": metadata.number(limit_key),
    }
    metadata.require("use_gelu", [False], "this vision tower with GELU")
    image = _normalization(metadata)
    for bound in ("min", "max"):
        if f"vision.image_{bound}_pixels" in metadata:
            image[f"{bound}_image_tokens"] = _pixels(metadata, bound) // _token_pixels(vision)
    processor = {"image_processor": image, "video_processor": _normalization(metadata)}
    return VisionSettings({"vision_config": vision}, processor)


def qwen_settings(metadata: Metadata) -> VisionSettings:
    vision = _dynamic_resolution_fields(metadata)
    vision["num_position_embeddings"] = metadata.tensor("v.position_embd.weight").rows
    size = {
        "shortest_edge": _pixels(metadata, "min", QWEN_MIN_IMAGE_TOKENS * _token_pixels(vision)),
        "longest_edge": _pixels(metadata, "max", QWEN_MAX_IMAGE_TOKENS * _token_pixels(vision)),
    }
    processor = {
        "image_processor": _normalization(metadata) | {"size": size},
        "video_processor": _normalization(metadata),
    }
    return VisionSettings({"vision_config": vision}, processor)


def idefics3_settings(metadata: Metadata) -> VisionSettings:
    """Like llama.cpp, it does not cut images into tiles if the file does not say how large to make them first."""
    tile_size = metadata.integer("vision.image_size")
    vision = {
        "num_hidden_layers": metadata.integer("vision.block_count", maximum=MAX_VISION_LAYERS),
        "hidden_size": metadata.integer("vision.embedding_length"),
        "intermediate_size": metadata.integer("vision.feed_forward_length"),
        "num_attention_heads": metadata.integer("vision.attention.head_count"),
        "image_size": tile_size,
        "patch_size": metadata.integer("vision.patch_size"),
        "layer_norm_eps": metadata.number("vision.attention.layer_norm_epsilon"),
    }
    config = {
        "model_type": "idefics3",
        "vision_config": vision,
        "scale_factor": metadata.integer("vision.projector.scale_factor"),
    }
    size = {"longest_edge": metadata.integer("vision.preproc_image_size", tile_size)}
    return VisionSettings(config, {"image_processor": _normalization(metadata) | {"size": size}})


def _dynamic_resolution_fields(metadata: Metadata) -> Json:
    return {
        "depth": metadata.integer("vision.block_count", maximum=MAX_VISION_LAYERS),
        "hidden_size": metadata.integer("vision.embedding_length"),
        "num_heads": metadata.integer("vision.attention.head_count"),
        "intermediate_size": metadata.integer("vision.feed_forward_length"),
        "out_hidden_size": metadata.integer("vision.projection_dim"),
        "patch_size": metadata.integer("vision.patch_size"),
        "spatial_merge_size": metadata.integer("vision.spatial_merge_size", 2),
    }


def _normalization(metadata: Metadata) -> Json:
    return {name: metadata.numbers(f"vision.{name}", 3) for name in ("image_mean", "image_std")}


def _pixels(metadata: Metadata, bound: str, default: int | None = None) -> int:
    return metadata.integer(f"vision.image_{bound}_pixels", default, maximum=1 << 30)


def _token_pixels(vision: Json) -> int:
    return int(vision["patch_size"] * vision["spatial_merge_size"]) ** 2


def map_glm(config: GlmConfig, tensors: TensorMap) -> None:
    assert config.vision
    _map_dynamic_resolution_tower(tensors, glm_tensors.VISION_PREFIX, config.vision.depth, GLM_NAMES)


def map_qwen(config: QwenConfig, tensors: TensorMap) -> None:
    assert config.vision
    _map_dynamic_resolution_tower(tensors, qwen_tensors.VISION_PREFIX, config.vision.depth, QWEN_NAMES)


def _map_dynamic_resolution_tower(tensors: TensorMap, prefix: str, depth: int, names: dict[str, str]) -> None:
    tensors.rename(f"{prefix}.", "", names | {"patch_embed.proj.bias": "v.patch_embd.bias"})
    tensors.sources[f"{prefix}.patch_embed.proj.weight"] = SplitFrames(("v.patch_embd.weight", "v.patch_embd.weight.1"))
    for index in range(depth):
        tensors.rename(f"{prefix}.blocks.{index}.", f"v.blk.{index}.", LAYER_NAMES)


def map_idefics3(config: Idefics3Config, tensors: TensorMap) -> None:
    """With its tower, the model is no longer a plain Llama, and its language model's tensors have another prefix."""
    llama.map_llama(config, tensors, idefics3_tensors.LANGUAGE_MODEL_PREFIX)
    prefix = idefics3_tensors.VISION_PREFIX
    tensors.rename("", "", {idefics3_tensors.CONNECTOR_NAME: "mm.model.fc"})
    tensors.rename(f"{prefix}.", "v.", SIGLIP_NAMES)

    # Older converters, which made the widely used SmolVLM files, had the names of the MLP's two matrices swapped.
    down = tensors.stored.get("v.blk.0.ffn_down.weight")
    is_swapped = down is not None and down.columns != config.vision.intermediate_size
    fc1, fc2 = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
    names = SIGLIP_LAYER_NAMES | {"mlp.fc1": fc1, "mlp.fc2": fc2}
    for index in range(config.vision.num_hidden_layers):
        tensors.rename(f"{prefix}.encoder.layers.{index}.", f"v.blk.{index}.", names)
