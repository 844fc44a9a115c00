"""How a model is run. The command line's flags and `LLM`'s keywords both end up here."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from headrace.core.sizes import parse_size

Quantization = Literal["w8a8", "none"]
Dtype = Literal["bfloat16", "float32"]
CacheDtype = Literal["auto", "float32", "bfloat16"]
Backend = Literal["auto", "native", "torch"]
Speculation = Literal["auto", "off"]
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
    speculate: Speculation = "auto"
    backend: Backend = "auto"
    device: str = "cpu"
