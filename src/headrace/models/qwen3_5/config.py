"""The fields of config.json that decide the forward pass."""

import math
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from headrace.models.base import MAX_EXPERTS, MAX_LAYERS, ModelConfig
from headrace.models.multimodal import GridConfig
from headrace.ops.batch import MROPE_AXES, MROPE_COLUMNS


class Rope(BaseModel):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.25
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)
    mrope_interleaved: Literal[True] = True


class VisionConfig(GridConfig):
    patch_size: PositiveInt = 16
    num_position_embeddings: PositiveInt = 2304
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: tuple[()] = ()

    @property
    def side(self) -> int:
        """Of the square of learnt positions."""
        return math.isqrt(self.num_position_embeddings)


class QwenConfig(ModelConfig):
    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    mtp_num_hidden_layers: Literal[0, 1] = 1
    mtp_use_dedicated_embeddings: Literal[False] = False
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"

    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: Annotated[int, Field(ge=2)]

    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    attention_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True
    rope_parameters: Rope = Rope()
    rope_scaling: None = None

    vision: VisionConfig | None = None
    is_text_only: bool = False  # Whether it was saved from a ...ForCausalLM class, which has no tower.

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        text = fields.get("text_config")
        own = {name: fields[name] for name in ("tie_word_embeddings",) if name in fields}
        return cls.model_validate(
            (text if isinstance(text, dict) else {}) | own | {"vision": fields.get("vision_config")}
        )

    @classmethod
    def parse_text_only(cls, fields: dict[str, Any]) -> Self:
        """Such a config.json has the fields of `text_config` at its top level."""
        return cls.model_validate(fields | {"vision": None, "is_text_only": True})

    @property
    def image_embedding_size(self) -> int:
        return self.hidden_size + MROPE_COLUMNS

    @property
    def turned(self) -> int:
        """How many of a head's values turn with its position."""
        return int(self.head_dim * self.rope_parameters.partial_rotary_factor)

    def is_linear(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval > 0
        return self.layer_types[layer] == "linear_attention"

    def frequencies(self) -> tuple[Tensor, Tensor]:
        """With the axis that each follows: time, height and width in turn, and time once an axis has its share."""
        rope, index = self.rope_parameters, torch.arange(self.turned // 2)
        axes = index % MROPE_AXES * (index // MROPE_AXES < torch.tensor(rope.mrope_section)[index % MROPE_AXES])
        return 1.0 / rope.rope_theta ** (2 * index.float() / self.turned), axes

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have an entry for each of the {self.num_hidden_layers} layers")
        if all(map(self.is_linear, range(self.num_hidden_layers))):
            raise ValueError("there must be a full attention layer")
        if self.linear_key_head_dim != self.linear_value_head_dim:
            raise ValueError("linear_key_head_dim must equal linear_value_head_dim")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if not self.turned or self.turned % 2:
            raise ValueError("head_dim times partial_rotary_factor must be even, and not zero")
        if (v := self.vision) and (v.out_hidden_size != self.hidden_size or v.side**2 != v.num_position_embeddings):
            raise ValueError("the tower's output must be as wide as hidden_size, and its positions must be a square")
        return self


class DenseConfig(QwenConfig):
    intermediate_size: PositiveInt


class MoeConfig(QwenConfig):
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    num_experts: Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
    num_experts_per_tok: PositiveInt

    @model_validator(mode="after")
    def _check_experts(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must not exceed num_experts")
        if self.shared_expert_intermediate_size % self.moe_intermediate_size:
            raise ValueError("shared_expert_intermediate_size must be a multiple of moe_intermediate_size")
        return self
