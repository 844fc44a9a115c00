"""How a model is run. The command line's flags and `LLM`'s keywords both end up here."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from headrace.core.sizes import parse_size

MAX_RANKS = 64
MAX_CONTEXT_RANKS = 16  # more would leave each too few of a step's rows

Quantization = Literal["w8a8", "w4a8", "none"]
Dtype = Literal["bfloat16", "float32"]
CacheDtype = Literal["auto", "float32", "bfloat16", "fp8", "int8", "mixed"]
Speculation = Literal["auto", "off", "mtp", "lookup"]
Size = Annotated[PositiveInt, BeforeValidator(lambda size: parse_size(size) if isinstance(size, str) else size)]


class Options(BaseModel):
    """Each field is the flag of the same name; None is worked out from the model and the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_model_len: Annotated[int, Field(ge=2)] | None = None
    memory: Size | None = None
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    quantization: Quantization = "w8a8"
    dtype: Dtype = "bfloat16"
    kv_cache_dtype: CacheDtype = "auto"
    prefix_cache: bool = True
    cache_dir: Path | None = None
    cache_dir_size: Size = Field(default="20GB", validate_default=True)
    speculate: Speculation = "auto"
    backend: str = "auto"  # other packages may add their own
    device: str = "cpu"
    tensor_parallel_size: Annotated[int, Field(ge=1, le=MAX_RANKS)] = 1
    context_parallel_size: Annotated[int, Field(ge=1, le=MAX_CONTEXT_RANKS)] = 1
    layer_split: bool = False

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.context_parallel_size

    @property
    def on_one_rank(self) -> Self:
        return self.model_copy(update=dict(tensor_parallel_size=1, context_parallel_size=1, layer_split=False))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cache_dir and not self.prefix_cache:
            raise ValueError("cache_dir needs the prefix cache, which is switched off")
        if self.ranks > MAX_RANKS:
            raise ValueError(f"tensor_parallel_size times context_parallel_size must be at most {MAX_RANKS}")
        if self.layer_split and self.ranks == 1:
            raise ValueError("layer_split needs several ranks: raise --context-parallel-size or --tensor-parallel-size")
        return self
