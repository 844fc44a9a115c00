"""The fields of Qwen3.8-Flash-Next's config.json that it has beyond Qwen3.5's."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, field_validator, model_validator

from headrace.core.sizes import ceil_div, round_up
from headrace.core.state import PAGE_TOKENS
from headrace.models.qwen3_5.config import QwenMoeConfig
from headrace.ops.matrix import STRIP

MAX_NGRAM_HEADS = 1024  # This counts the heads of all layers. Each needs a search for a prime.
MAX_EXACT_TOKEN_ID = 1 << 24  # The last token ids of a sequence are kept in float32.


class Qwen4ExpConfig(QwenMoeConfig):
    output_gate_type: Literal["sigmoid", "silu"] | None = None
    norm_topk_prob: Literal[True] = True

    hc_count: Annotated[int, Field(ge=2, le=64)] = 4
    hc_lowrank: PositiveInt = 320

    indexer_n_heads: PositiveInt
    indexer_kv_heads: Literal[1]
    indexer_head_dim: PositiveInt
    indexer_budget: PositiveInt
    indexer_compress_ratio: PositiveInt

    ple_layer_ids: list[PositiveInt] | None = None  # The first layer is 1.
    ple_embed_dim: PositiveInt | None = None
    ple_conv_kernel_size: Annotated[int, Field(ge=2)] = 4
    ngram_size: Annotated[int, Field(ge=2, le=8)] = 3
    heads_per_ngram: PositiveInt = 8
    ngram_vocab_size_base: Annotated[int, Field(gt=0, le=1 << 31)] = 20_000_000
    make_ngram_vocab_size_divisible_by: PositiveInt = 128
    split_ngram_parts: Annotated[int, Field(gt=0, le=4096)] = 512

    @field_validator("layer_types", mode="before")
    @classmethod
    def _rename_layer_types(cls, layer_types: Any) -> Any:
        """The release calls its sparse layers full_attention, and transformers saves them as indexed_attention."""
        if not isinstance(layer_types, list):
            return layer_types
        return ["full_attention" if each == "indexed_attention" else each for each in layer_types]

    @property
    def has_silu_output_gate(self) -> bool:
        return self.output_gate_type != "sigmoid"

    @property
    def residual_width(self) -> int:
        return self.hc_count * self.hidden_size

    @property
    def ple_layers(self) -> list[int]:
        """The indices of the layers that have a per-layer embedding, from 0."""
        return [layer_id - 1 for layer_id in sorted(set(self.ple_layer_ids or []))]

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def ngram_embedding_width(self) -> int:
        return self.ple_embed_dim or self.hidden_size

    @property
    def ngram_head_dim(self) -> int:
        return self.ngram_embedding_width // self.ngram_heads

    @property
    def ngram_eos_token_id(self) -> int:
        """No n-gram reaches back past this token."""
        assert self.eos_token_id is not None
        return self.eos_token_id[0] if isinstance(self.eos_token_id, list) else self.eos_token_id

    def ngram_head_sizes(self, layer: int) -> list[int]:
        """Returns each head's number of rows in this layer's table. The heads of all layers take consecutive primes."""
        first = self.ple_layers.index(layer) * self.ngram_heads
        return self._primes[first : first + self.ngram_heads]

    def ngram_shard_sizes(self, layer: int) -> list[int]:
        """Returns the number of rows in each of the tensors that a checkpoint cuts this layer's table into."""
        num_rows = round_up(sum(self.ngram_head_sizes(layer)), self.make_ngram_vocab_size_divisible_by)
        shard_rows = ceil_div(num_rows, self.split_ngram_parts)
        return [min(shard_rows, num_rows - first) for first in range(0, num_rows, shard_rows)]

    def attention_multiplications(self, layer: int, context: int) -> int:
        return super().attention_multiplications(layer, min(context, self.indexer_budget))

    @cached_property
    def _primes(self) -> list[int]:
        return list(islice(_primes_from(self.ngram_vocab_size_base), len(self.ple_layers) * self.ngram_heads))

    @model_validator(mode="after")
    def _check_indexer(self) -> Self:
        if PAGE_TOKENS % self.indexer_compress_ratio or self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError(f"indexer_compress_ratio must divide both {PAGE_TOKENS} and indexer_budget")
        if self.rotary_dim > self.indexer_head_dim:
            raise ValueError("head_dim times partial_rotary_factor must not exceed indexer_head_dim")
        if self.rotary_dim % STRIP or self.indexer_head_dim % STRIP:
            raise ValueError(f"indexer_head_dim and the rotary part of head_dim must be multiples of {STRIP}")
        return self

    @model_validator(mode="after")
    def _check_ngrams(self) -> Self:
        if not self.ple_layers:
            return self
        if self.ple_layers[-1] >= self.num_hidden_layers:
            raise ValueError(f"ple_layer_ids must be from 1 to {self.num_hidden_layers}")
        if len(self.ple_layers) * self.ngram_heads > MAX_NGRAM_HEADS:
            raise ValueError(f"the layers in ple_layer_ids may have {MAX_NGRAM_HEADS:,} n-gram heads together")
        if self.ngram_embedding_width % (4 * self.ngram_heads):
            raise ValueError(f"ple_embed_dim must be a multiple of 4 for each of the {self.ngram_heads} n-gram heads")
        if self.eos_token_id is None or self.eos_token_id == []:
            raise ValueError("the n-gram embedding needs an eos_token_id")
        if self.vocab_size > MAX_EXACT_TOKEN_ID or not 0 <= self.ngram_eos_token_id < self.vocab_size:
            raise ValueError(f"eos_token_id must be below vocab_size, and that at most {MAX_EXACT_TOKEN_ID:,}")
        return self


def _primes_from(start: int) -> Iterator[int]:
    for candidate in count(max(start, 2)):
        if (candidate % np.arange(2, math.isqrt(candidate) + 1)).all():
            yield candidate
