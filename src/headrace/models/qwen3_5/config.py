"""The fields of Qwen3.5's config.json that decide the forward pass."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from headrace.models.moe import MoeConfig
from headrace.models.multimodal import DynamicResolutionVisionConfig
from headrace.models.rope import RopeModelConfig, RopeParameters
from headrace.ops.batch import MROPE_AXES, MROPE_COLUMNS


class MRopeParameters(RopeParameters):
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 0.25
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (11, 11, 10)
    mrope_interleaved: Literal[True] = True


class QwenVisionConfig(DynamicResolutionVisionConfig):
    patch_size: PositiveInt = 16
    num_position_embeddings: PositiveInt = 2304
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: tuple[()] = ()

    @property
    def num_grid_per_side(self) -> int:
        """The learnt position embeddings form a square grid with this many on a side."""
        return math.isqrt(self.num_position_embeddings)


class QwenConfig(RopeModelConfig):
    has_multimodal_form: ClassVar[bool] = True  # Such a family has M-RoPE even in a checkpoint without a vision tower.
    has_interleaved_projections: ClassVar[bool] = False  # `GatedDeltaNet` explains these.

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
    rope_parameters: MRopeParameters = MRopeParameters()
    # Scaling belongs in `rope_parameters`. transformers would let this field replace that one, rope_theta and all.
    rope_scaling: None = None

    vision: QwenVisionConfig | None = None
    is_text_only: bool = False  # Whether the model was saved from a ...ForCausalLM class, which has no vision tower.

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """Parses the config.json of a multimodal checkpoint, which has a `text_config` and a `vision_config`."""
        text_config = fields.get("text_config")
        merged = dict(text_config) if isinstance(text_config, dict) else {}
        if "tie_word_embeddings" in fields:
            merged["tie_word_embeddings"] = fields["tie_word_embeddings"]
        merged["vision"] = fields.get("vision_config")
        return cls.model_validate(merged)

    @classmethod
    def parse_text_only(cls, fields: dict[str, Any]) -> Self:
        """Parses the config.json of a text-only checkpoint, which has the fields of `text_config` at its top level."""
        return cls.model_validate(fields | {"vision": None, "is_text_only": True})

    @property
    def image_embedding_size(self) -> int:
        return self.hidden_size + (MROPE_COLUMNS if self.has_multimodal_form else 0)

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope_parameters.partial_rotary_factor)

    @property
    def has_silu_output_gate(self) -> bool:
        """Whether Gated DeltaNet's output gate is SiLU. If not, it is the sigmoid."""
        return True

    def attention_multiplications(self, layer: int, context: int) -> int:
        return 0 if self.is_linear_attention(layer) else self.num_attention_heads * context * 2 * self.head_dim

    def is_linear_attention(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.layer_types[layer] == "linear_attention"

    def dense_mlp_size(self, layer: int) -> int | None:
        """Returns the intermediate size of a layer's MLP, or None if the layer has experts."""
        return None

    def mrope_axes(self) -> Tensor:
        """Returns the axis that each frequency follows, [rotary_dim / 2]: 0 for time, 1 for height and 2 for width.

        The axes take turns. Once an axis has the number of frequencies in `mrope_section`, its turns go to time.
        """
        index = torch.arange(self.rotary_dim // 2)
        axes = index % MROPE_AXES
        section_sizes = torch.tensor(self.rope_parameters.mrope_section)
        return torch.where(index // MROPE_AXES < section_sizes[axes], axes, 0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have an entry for each of the {self.num_hidden_layers} layers")
        if all(self.is_linear_attention(layer) for layer in range(self.num_hidden_layers)):
            raise ValueError("there must be a full attention layer")
        if self.linear_key_head_dim != self.linear_value_head_dim:
            raise ValueError("linear_key_head_dim must equal linear_value_head_dim")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.rotary_dim == 0 or self.rotary_dim % 2:
            raise ValueError("head_dim times partial_rotary_factor must be even, and not zero")
        if self.vision and self.vision.out_hidden_size != self.hidden_size:
            raise ValueError("the vision tower's output must be as wide as hidden_size")
        if self.vision and self.vision.num_grid_per_side**2 != self.vision.num_position_embeddings:
            raise ValueError("the vision tower's num_position_embeddings must be a square")
        return self


class QwenDenseConfig(QwenConfig):
    intermediate_size: PositiveInt

    def dense_mlp_size(self, layer: int) -> int | None:
        return self.intermediate_size


class QwenMoeConfig(MoeConfig, QwenConfig):
    shared_expert_intermediate_size: PositiveInt

    @model_validator(mode="after")
    def _check_shared_expert(self) -> Self:
        if self.shared_expert_intermediate_size % self.moe_intermediate_size:
            raise ValueError("shared_expert_intermediate_size must be a multiple of moe_intermediate_size")
        return self


AnyQwenConfig = QwenDenseConfig | QwenMoeConfig
