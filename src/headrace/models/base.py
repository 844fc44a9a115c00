"""The interface that every model family implements."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Protocol, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from headrace.core.stage import PipelineStage
from headrace.layers.build_context import BuildContext
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.ops.batch import Batch
from headrace.ops.matrix import Matrix
from headrace.ops.reference import Ops
from headrace.weights.schema import Schema

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_POSITIONS = 2**31 - 1  # The kernels hold positions in int32.


class ModelConfig(BaseModel):
    """The fields of config.json that every family has.

    Where a family implements only one value of a field, it types the field as that literal, so that others are refused.
    """

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    supports_int8_kv_cache: ClassVar[bool] = True  # If false, `headrace plan` never suggests an 8-bit KV cache.

    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: Annotated[int, Field(gt=0, le=MAX_POSITIONS)]
    eos_token_id: int | list[int] | None = None
    tie_word_embeddings: bool = False

    @property
    def image_embedding_size(self) -> int:
        """The number of values that the vision tower returns for each token of an image."""
        return self.hidden_size

    @property
    def active_expert_fraction(self) -> float:
        """The fraction of the routed experts that one token uses. It is 1 for a dense model."""
        return 1.0

    def attention_multiplications(self, layer: int, context: int) -> int:
        """What this layer spends on attending to a context, for one token. Only differences between layers matter."""
        return 0

    def can_start_stage(self, layer: int) -> bool:
        """Whether only the residual stream passes into this layer, so that a pipeline stage can begin with it."""
        return True

    def tied_tensors(self, prefix: str) -> tuple[str, ...]:
        """Returns the names for `Schema.tied`, given the prefix of the language model's tensors."""
        if not self.tie_word_embeddings:
            return ()
        return f"{prefix}.embed_tokens.weight", "lm_head.weight"

    def standardized(self) -> Self:
        """Returns the configuration as it is run, in which `max_position_embeddings` is the context length."""
        return self

    def cache_identity(self) -> list[Any]:
        """Returns derived values that decide the bits of the KV cache, and that config.json does not fix by itself."""
        return []


class Model(Protocol):
    """A language model, or one pipeline stage's layers, or one tensor-parallel rank's shard of either."""

    ops: Ops
    lm_head: Matrix  # It has this rank's share of the vocabulary: [tokens of the share, hidden].

    @property
    def stage(self) -> PipelineStage: ...

    @property
    def residual_width(self) -> int:
        """The number of values that pass from one layer to the next for each token."""

    @property
    def draft(self) -> Callable[[Batch], Tensor] | None:
        """The MTP layer, if it is loaded. It cheaply predicts the model's output for one new token of each sequence."""

    @property
    def vision_tower(self) -> VisionTower | None: ...

    def __call__(self, batch: Batch) -> Tensor:
        """Runs a forward pass, which advances each sequence's state. Returns the input of lm_head, [tokens, hidden].

        A pipeline stage before the last returns its residual stream instead, [tokens, residual_width].
        """


Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class ModelFamily(Generic[Config]):
    """The functions that implement one `model_type`. The last two are only for a family that takes images."""

    parse_config: Callable[[dict[str, Any]], Config]  # It takes the contents of config.json.
    schema: Callable[[Config], Schema]
    build: Callable[[Config, BuildContext], Model]
    multimodal_processor: Callable[[Config, Path], MultimodalProcessor] | None = None  # It takes the model's folder.
    build_vision_tower: Callable[[Config, BuildContext], VisionTower | None] | None = None  # For an encode worker.
