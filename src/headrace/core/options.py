"""The options that say how a model is run. They are both the command line's flags and `LLM`'s keywords."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from headrace.core.overrides import generation_config_text, json_object_text, load_chat_template
from headrace.core.plan import DEFAULT_MAX_NUM_SEQS
from headrace.core.sizes import parse_size

MAX_RANKS = 64
MAX_STAGES = 64
MAX_CONTEXT_RANKS = 16  # With more context-parallel ranks, each would get too few of a step's tokens.
# These options concern only prompts and sampling, and not how the model runs.
REQUEST_OPTIONS = ("chat_template", "override_generation_config", "default_chat_template_kwargs")


def _parse_size_if_text(size: Any) -> Any:
    return parse_size(size) if isinstance(size, str) else size


Quantization = Literal["w8a8", "w4a8", "none"]
Dtype = Literal["bfloat16", "float32"]
CacheDtype = Literal["auto", "float32", "bfloat16", "fp8", "int8", "mixed"]
Speculation = Literal["auto", "off", "mtp", "lookup"]
Size = Annotated[PositiveInt, BeforeValidator(_parse_size_if_text)]  # A number of bytes, or text such as "8GB".
TemplateSource = Annotated[str, BeforeValidator(load_chat_template)]  # Given as a file or as text, and kept as text.
JsonObject = Annotated[str, BeforeValidator(json_object_text)]  # Given as a mapping or as JSON, and kept as JSON.
GenerationConfig = Annotated[str, BeforeValidator(generation_config_text)]


class Options(BaseModel):
    """The engine's arguments. A value of None is worked out from the model and the machine.

    Each field is also a flag and a key of `--config`: cli/flags.py takes the flag's name, type, default and help from
    the field.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    revision: str | None = Field(
        default=None,
        min_length=1,
        description="The branch, tag or commit of a model on the hub. Default: main.",
    )
    chat_template: TemplateSource | None = Field(
        default=None,
        description="A Jinja chat template to use instead of the model's: a file, or the template's text.",
    )
    override_generation_config: GenerationConfig | None = Field(
        default=None,
        description=(
            'Sampling defaults to use instead of the model\'s, such as {"temperature": 0.6}. max_new_tokens limits '
            "every reply."
        ),
    )
    default_chat_template_kwargs: JsonObject | None = Field(
        default=None,
        description=(
            'Template variables for requests that do not set them, such as {"reasoning_effort": "low"} or '
            '{"enable_thinking": false}.'
        ),
    )
    max_model_len: int | None = Field(
        default=None,
        ge=2,
        description="The context length: tokens of prompt and output together. Default: the model's, or what fits.",
    )
    memory: Size | None = Field(
        default=None,
        description=(
            "All the memory to use, such as 8GB. Experts that do not fit are read from disk, or beside a GPU run on "
            "the CPU. With several ranks, it is for each. Default: the model, and about half of what is left."
        ),
    )
    host_memory: Size | None = Field(
        default=None,
        description=(
            "The CPU's memory for one rank whose experts do not all fit on its GPU. Experts that fit in neither are "
            "read from disk. Default: up to nine tenths of what is free."
        ),
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="The threads that compute. With several ranks, it is for each. Default: one for each core.",
    )
    max_num_batched_tokens: int | None = Field(
        default=None,
        ge=1,
        le=32_768,
        description="The most tokens in one step. Default: from 512 to 8192, by the model's experts and the machine.",
    )
    max_num_seqs: int = Field(
        default=DEFAULT_MAX_NUM_SEQS,
        ge=1,
        le=4096,
        description="The most requests that run at once. Others wait in the queue.",
    )
    quantization: Quantization = Field(
        default="w8a8",
        description=(
            "w8a8 quantises weights and activations to INT8 while loading, but keeps a GGUF file's weights as they "
            "are. w4a8 has INT4 MLPs and experts."
        ),
    )
    dtype: Dtype = Field(default="bfloat16", description="The data type of whatever is not quantised.")
    kv_cache_dtype: CacheDtype = Field(
        default="auto",
        description="The data type of the KV cache: keys, values and latents. auto follows --dtype.",
    )
    prefix_cache: bool = Field(
        default=True,
        description="Prefix caching: reuse the KV cache and recurrent state of earlier prompts.",
    )
    cache_dir: Path | None = Field(
        default=None,
        description="A folder for the disk cache, which holds prefixes evicted from memory and survives a restart.",
    )
    cache_dir_size: Size = Field(
        default="20GB",
        validate_default=True,
        description="The largest size of the disk cache in --cache-dir.",
    )
    speculate: Speculation = Field(
        default="auto",
        description="Speculative decoding, by the MTP layer or by n-gram prompt lookup. auto uses whichever is faster.",
    )
    backend: str = Field(
        default="auto",
        description="native, torch, triton or an installed back end. auto is native on a CPU and torch elsewhere.",
    )
    device: str = Field(
        default="cpu",
        description="A torch device. Several ranks take consecutive devices, starting with this one.",
    )
    tensor_parallel_size: int = Field(
        default=1,
        ge=1,
        le=MAX_RANKS,
        description="The number of ranks (processes, or GPUs) among which each layer's weights are divided.",
    )
    pipeline_parallel_size: int = Field(
        default=1,
        ge=1,
        le=MAX_STAGES,
        description="The number of pipeline stages, each with some of the layers. With --ray-address, across machines.",
    )
    context_parallel_size: int = Field(
        default=1,
        ge=1,
        le=MAX_CONTEXT_RANKS,
        description="The number of ranks among which a prompt's tokens are divided. Each has a copy of the weights.",
    )
    layer_split: bool = Field(default=False, description="Keep only some layers' KV cache on each rank.")

    @property
    def ranks(self) -> int:
        """The number of ranks in one pipeline stage."""
        return self.tensor_parallel_size * self.context_parallel_size

    @property
    def world_size(self) -> int:
        """The number of ranks in all pipeline stages together."""
        return self.pipeline_parallel_size * self.ranks

    @property
    def on_one_rank(self) -> Self:
        """These options without any parallelism."""
        sizes = dict(tensor_parallel_size=1, pipeline_parallel_size=1, context_parallel_size=1)
        return self.model_copy(update=sizes | dict(layer_split=False))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cache_dir and not self.prefix_cache:
            raise ValueError("cache_dir needs the prefix cache, which is switched off")
        if self.ranks > MAX_RANKS:
            raise ValueError(f"tensor_parallel_size times context_parallel_size must be at most {MAX_RANKS}")
        if self.layer_split and self.ranks == 1:
            raise ValueError("layer_split needs several ranks: raise --context-parallel-size or --tensor-parallel-size")
        if self.pipeline_parallel_size > 1 and (self.context_parallel_size > 1 or self.layer_split):
            raise ValueError("pipeline_parallel_size does not go with --context-parallel-size or --layer-split")
        return self
