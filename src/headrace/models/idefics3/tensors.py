"""The tensors of an Idefics3 checkpoint."""

from dataclasses import replace

from headrace.models import llama
from headrace.models.idefics3.config import Idefics3Config, SiglipConfig
from headrace.weights.schema import Schema, Tensors, TensorSpec, bias_specs, weight_specs, with_prefix

LANGUAGE_MODEL_PREFIX = "model.text_model"
VISION_PREFIX = "model.vision_model"
CONNECTOR_NAME = "model.connector.modality_projection.proj"


def schema(config: Idefics3Config) -> Schema:
    language_model = llama.schema(config, LANGUAGE_MODEL_PREFIX)
    tensors = language_model.tensors | with_prefix(VISION_PREFIX, _vision_tower(config.vision))
    merged_size = config.vision.hidden_size * config.scale_factor**2
    tensors[f"{CONNECTOR_NAME}.weight"] = TensorSpec((config.hidden_size, merged_size))
    return replace(language_model, tensors=tensors)


def _vision_tower(config: SiglipConfig) -> Tensors:
    hidden_size = config.hidden_size
    shapes: dict[str, tuple[int, ...]] = {}
    for index in range(config.num_hidden_layers):
        prefix = f"encoder.layers.{index}"
        shapes |= {f"{prefix}.self_attn.{x}_proj": (hidden_size, hidden_size) for x in ("q", "k", "v", "out")}
        shapes |= {
            f"{prefix}.layer_norm1": (hidden_size,),
            f"{prefix}.layer_norm2": (hidden_size,),
            f"{prefix}.mlp.fc1": (config.intermediate_size, hidden_size),
            f"{prefix}.mlp.fc2": (hidden_size, config.intermediate_size),
        }
    shapes["embeddings.patch_embedding"] = (hidden_size, config.num_channels, config.patch_size, config.patch_size)
    shapes["post_layernorm"] = (hidden_size,)
    num_patches = (config.image_size // config.patch_size) ** 2
    return {
        **weight_specs(shapes),
        **bias_specs(shapes),
        "embeddings.position_embedding.weight": TensorSpec((num_patches, hidden_size)),
    }
