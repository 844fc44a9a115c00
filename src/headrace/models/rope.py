"""The RoPE settings of a config.json, and the frequencies that follow from them, with or without RoPE scaling."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)
from torch import Tensor

from headrace.models.base import MAX_POSITIONS, ModelConfig

# These types change their frequencies as a sequence grows, so a token's result would depend on how it was chunked.
LENGTH_DEPENDENT_TYPES = ("dynamic", "longrope", "su")
DEFAULT_LLAMA3_CONTEXT = 8192


class RopeParameters(BaseModel):
    """The object `rope_parameters` or `rope_scaling` of a config.json, with transformers' field names."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: Annotated[int, Field(gt=0, le=MAX_POSITIONS)] | None = None

    # Only `llama3` reads these.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0

    # Only `yarn` reads these. transformers chooses a value for each that is None.
    attention_factor: PositiveFloat | None = None
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True

    @field_validator("rope_type", mode="before")
    @classmethod
    def _refuse_length_dependent_types(cls, rope_type: object) -> object:
        if rope_type in LENGTH_DEPENDENT_TYPES:
            raise ValueError(
                f"{rope_type!r} RoPE scaling changes with a sequence's length, so the same prompt would not always "
                "give the same tokens; use 'yarn', or remove the scaling"
            )
        return rope_type


class RopeModelConfig(ModelConfig):
    """The configuration of a family with rotary positions."""

    # Disk caches of models with these types were always filed without `cache_identity`, and must still be found.
    rope_types_without_identity: ClassVar[tuple[str, ...]] = ("default",)

    rope_theta: PositiveFloat = 10000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None  # transformers 5 writes the two fields above as this one.
    # A GGUF file keeps Llama 3's scaling as a divisor for each frequency, and not as the settings that gave those.
    rope_freq_factors: list[PositiveFloat] | None = None

    @property
    def rotary_dim(self) -> int:
        """The number of a head's channels that RoPE rotates."""
        raise NotImplementedError

    def standardized(self) -> Self:
        """Gathers the settings in `rope_parameters`. As in vLLM, YaRN's context is the original one times `factor`."""
        rope = self._rope
        context_length = self.max_position_embeddings
        if rope.rope_type == "yarn":
            context_length = int(min(self._rope_factor * self._original_context, MAX_POSITIONS))
        defaults = {"factor": self._rope_factor, "original_max_position_embeddings": self._original_context}
        return self.model_copy(
            update={
                "rope_scaling": None,
                "rope_parameters": rope.model_copy(update=defaults),
                "max_position_embeddings": context_length,
            }
        )

    def rope_frequencies(self) -> tuple[Tensor, float]:
        """Returns `inv_freq`, [rotary_dim / 2], and the attention factor that multiplies the cosines and sines."""
        inv_freq, attention_factor = self._frequencies_of_rope_type()
        if self.rope_freq_factors:
            inv_freq = inv_freq / torch.tensor(self.rope_freq_factors)
        return inv_freq, attention_factor

    def cache_identity(self) -> list[Any]:
        """Returns the frequencies themselves, because another version of transformers may round them differently."""
        if self._rope.rope_type in self.rope_types_without_identity:
            return []
        inv_freq, attention_factor = self.rope_frequencies()
        return [inv_freq.tolist(), attention_factor]

    def _frequencies_of_rope_type(self) -> tuple[Tensor, float]:
        rope = self._rope
        if rope.rope_type in ("linear", "yarn"):
            return self._frequencies_from_transformers()
        inv_freq = 1.0 / self._rope_base ** (torch.arange(0, self.rotary_dim, 2).float() / self.rotary_dim)
        if rope.rope_type == "llama3":
            # Frequencies that turn often within the original context are kept, and slow ones are divided by `factor`.
            # This is computed here because transformers rounds one of Llama 3.2's frequencies differently, which would
            # change that model's log-probabilities and make its disk caches miss.
            turns = self._original_context * inv_freq / (2 * math.pi)
            kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
            inv_freq = torch.lerp(inv_freq / self._rope_factor, inv_freq, kept.clamp(0, 1))
        return inv_freq, 1.0

    def _frequencies_from_transformers(self) -> tuple[Tensor, float]:
        # These imports take about 60 ms, which a model without RoPE scaling should not wait for.
        from transformers.configuration_utils import PreTrainedConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters = self._rope.model_dump(exclude={"partial_rotary_factor"})  # `rotary_dim` already has that.
        parameters["rope_theta"] = self._rope_base
        parameters["factor"] = self._rope_factor
        parameters["original_max_position_embeddings"] = self._original_context
        # The settings are described as those of one head that is rotated whole. They are assigned after construction,
        # since the constructor would warn about the fields that belong to other types.
        config = PreTrainedConfig()
        config.update(
            {
                "hidden_size": self.rotary_dim,
                "num_attention_heads": 1,
                "max_position_embeddings": self.max_position_embeddings,
                "rope_parameters": parameters,
            }
        )
        inv_freq, attention_factor = ROPE_INIT_FUNCTIONS[self._rope.rope_type](config, torch.device("cpu"))
        return inv_freq, attention_factor

    @property
    def _rope(self) -> RopeParameters:
        return self.rope_scaling or self.rope_parameters or RopeParameters()

    @property
    def _rope_base(self) -> float:
        return self._rope.rope_theta or self.rope_theta

    @property
    def _original_context(self) -> int:
        """The context length that the model was trained with, before RoPE scaling."""
        default = DEFAULT_LLAMA3_CONTEXT if self._rope.rope_type == "llama3" else self.max_position_embeddings
        return self._rope.original_max_position_embeddings or default

    @property
    def _rope_factor(self) -> float:
        default = self.max_position_embeddings / self._original_context if self._rope.rope_type == "yarn" else 1.0
        return self._rope.factor or default

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self._rope.rope_type == "yarn" and (self._rope_factor < 1 or self._rope_base <= 1):
            raise ValueError("YaRN needs a factor of at least 1, and a rope_theta above 1")
        return self

    @model_validator(mode="after")
    def _check_freq_factors(self) -> Self:
        if self.rope_freq_factors and len(self.rope_freq_factors) != self.rotary_dim // 2:
            raise ValueError("rope_freq_factors must have an entry for each pair of rotated channels")
        return self
