"""What every model family provides."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.ops.batch import Batch
from headrace.ops.matrix import Matrix
from headrace.ops.reference import Ops
from headrace.weights.schema import Schema

MAX_LAYERS, MAX_EXPERTS = 1024, 4096


class ModelConfig(BaseModel):
    """A field that the model would ignore is typed as the one value that it implements, so others are refused."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)

    supports_int8_kv_cache: ClassVar[bool] = True  # or the planner does not choose them

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    max_position_embeddings: Annotated[int, Field(gt=0, lt=2**31)]
    eos_token_id: int | list[int] | None = None
    tie_word_embeddings: bool = False

    @property
    def image_embedding_size(self) -> int:
        """Of the rows that its tower gives."""
        return self.hidden_size

    def tied_tensors(self, trunk: str) -> tuple[str, ...]:
        """For `Schema.tied`. `trunk` is the prefix of the language model's tensors."""
        return (f"{trunk}.embed_tokens.weight", "lm_head.weight") if self.tie_word_embeddings else ()


class Model(Protocol):
    ops: Ops
    lm_head: Matrix  # this rank's share of the vocabulary

    @property
    def draft(self) -> Callable[[Batch], Tensor] | None:
        """A cheap guess at the same output, for spans of one token that the model has yet to consume."""

    @property
    def vision_tower(self) -> VisionTower | None: ...

    def __call__(self, batch: Batch) -> Tensor:
        """Advances every span's state, and returns what the head reads: [rows, hidden]."""


Config = TypeVar("Config", bound=ModelConfig)


@dataclass(frozen=True)
class Family(Generic[Config]):
    parse: Callable[[dict[str, Any]], Config]  # from config.json
    schema: Callable[[Config], Schema]
    build: Callable[[Config, BuildContext], Model]
    sight: Callable[[Config, Path], MultimodalProcessor] | None = (
        None  # from the processor's files, for a model with a tower
    )
    tower: Callable[[Config, BuildContext], VisionTower | None] | None = None  # alone, as the model has it
