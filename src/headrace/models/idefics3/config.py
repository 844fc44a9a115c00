"""The fields of config.json that decide the forward pass, and the tensors that they call for."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from headrace.models import llama
from headrace.models.base import MAX_LAYERS
from headrace.weights.schema import Schema, TensorSpec

TEXT, VISION, PROJECTION = "model.text_model", "model.vision_model", "model.connector.modality_projection.proj"


class SiglipConfig(BaseModel):
    """The defaults are transformers', which leaves them out when it saves a configuration."""

    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)] = 12
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    layer_norm_eps: PositiveFloat = 1e-6
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Idefics3Config(llama.LlamaConfig):
    vision: SiglipConfig
    scale_factor: PositiveInt = 2  # a token is a square of this many patches a side

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Idefics3Config":
        text = fields.get("text_config")
        own: dict[str, Any] = {name: fields[name] for name in ("scale_factor", "tie_word_embeddings") if name in fields}
        own["vision"] = fields.get("vision_config")
        return Idefics3Config.model_validate((text if isinstance(text, dict) else {}) | own)

    @model_validator(mode="after")
    def _check_vision(self) -> Self:
        if self.vision.hidden_size % self.vision.num_attention_heads:
            raise ValueError("the tower's hidden_size must be a multiple of its heads")
        if self.vision.image_size % (self.vision.patch_size * self.scale_factor):
            raise ValueError("image_size must be a multiple of patch_size times scale_factor")
        return self


def schema(c: Idefics3Config) -> Schema:
    v, text = c.vision, llama.schema(c, TEXT)
    hidden, width = v.hidden_size, v.intermediate_size
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": (hidden, hidden) for x in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (hidden,),
        "layer_norm2": (hidden,),
        "mlp.fc1": (width, hidden),
        "mlp.fc2": (hidden, width),
    }
    biased = {f"encoder.layers.{n}.{name}": shape for n in range(v.num_hidden_layers) for name, shape in layer.items()}
    biased |= {"embeddings.patch_embedding": (hidden, 3, v.patch_size, v.patch_size), "post_layernorm": (hidden,)}
    shapes = {f"{VISION}.{name}.weight": shape for name, shape in biased.items()}
    shapes |= {f"{VISION}.{name}.bias": shape[:1] for name, shape in biased.items()}
    shapes[f"{VISION}.embeddings.position_embedding.weight"] = ((v.image_size // v.patch_size) ** 2, hidden)
    shapes[f"{PROJECTION}.weight"] = (c.hidden_size, hidden * c.scale_factor**2)
    return replace(text, tensors=text.tensors | {name: TensorSpec(shape) for name, shape in shapes.items()})
