"""The fields of Idefics3's config.json that decide the forward pass."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from headrace.models import llama
from headrace.models.base import MAX_LAYERS


class SiglipConfig(BaseModel):
    """The defaults must match those of transformers, which leaves a field out of config.json if it has its default."""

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
    scale_factor: PositiveInt = 2  # Each square with this many patches on a side becomes one token.

    @property
    def tokens_per_side(self) -> int:
        """A tile becomes a square of tokens with this many on a side."""
        return self.vision.image_size // self.vision.patch_size // self.scale_factor

    @staticmethod
    def parse(fields: dict[str, Any]) -> "Idefics3Config":
        text_config = fields.get("text_config")
        merged = dict(text_config) if isinstance(text_config, dict) else {}
        for name in ("scale_factor", "tie_word_embeddings"):
            if name in fields:
                merged[name] = fields[name]
        merged["vision"] = fields.get("vision_config")
        return Idefics3Config.model_validate(merged)

    @model_validator(mode="after")
    def _check_vision(self) -> Self:
        if self.vision.hidden_size % self.vision.num_attention_heads:
            raise ValueError("the vision tower's hidden_size must be a multiple of its heads")
        if self.vision.image_size % (self.vision.patch_size * self.scale_factor):
            raise ValueError("image_size must be a multiple of patch_size times scale_factor")
        return self
