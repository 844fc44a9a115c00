"""The fields of config.json that decide the forward pass."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from headrace.models import llama
from headrace.models.base import MAX_LAYERS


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
