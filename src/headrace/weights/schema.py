"""Which tensors a configuration calls for."""

import math
from dataclasses import dataclass, field, replace

from headrace.core.sizes import ceil_div
from headrace.weights.shards import DTYPES


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str = "BF16"  # as its makers released it; a checkpoint may choose otherwise
    extra: str | None = None  # the part of the model that it belongs to, if a checkpoint may leave that part out

    @property
    def columns(self) -> int:
        """As a matrix: all of its dimensions but the first."""
        return math.prod(self.shape[1:])


Tensors = dict[str, TensorSpec]


@dataclass(frozen=True)
class Alias:
    """Another spelling: one stored tensor that holds these, one after another."""

    parts: tuple[str, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Schema:
    tensors: Tensors
    aliases: dict[str, Alias] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # endings of names that old checkpoints carry and nothing needs
    tied: tuple[str, ...] = ()  # The embedding and the head, if a checkpoint may store one tensor for both.

    def stored_size(self, fp8_block: tuple[int, int] | None) -> tuple[int, int]:
        """The tensors and bytes of a complete checkpoint, with block FP8 where the release has it, or else BF16."""
        tensors = size = 0
        for spec in self.tensors.values():
            dtype = "BF16" if spec.dtype == "F8_E4M3" and not fp8_block else spec.dtype
            tensors += 1
            size += math.prod(spec.shape) * DTYPES[dtype].itemsize
            if dtype == "F8_E4M3" and fp8_block:
                tensors += 1
                size += 4 * math.prod(map(ceil_div, spec.shape, fp8_block))
        return tensors, size


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": spec for name, spec in tensors.items()}


def as_extra(part: str, tensors: Tensors) -> Tensors:
    return {name: replace(spec, extra=part) for name, spec in tensors.items()}


def with_second_prefix(schema: Schema, prefix: str, second: str) -> Schema:
    """Also accepts every name that begins with `prefix` when it begins with `second` instead."""
    spellings = {name: Alias((name,), spec.shape) for name, spec in schema.tensors.items()} | schema.aliases
    renamed = {second + name[len(prefix) :]: alias for name, alias in spellings.items() if name.startswith(prefix)}
    return replace(schema, aliases=schema.aliases | renamed)


def fused_experts(prefix: str, count: int, hidden: int, width: int) -> dict[str, Alias]:
    """A layer's experts in two tensors, as transformers holds them."""
    gate_up = tuple(f"{prefix}.{index}.{x}_proj.weight" for index in range(count) for x in ("gate", "up"))
    down = tuple(f"{prefix}.{index}.down_proj.weight" for index in range(count))
    return {
        f"{prefix}.gate_up_proj": Alias(gate_up, (count, 2 * width, hidden)),
        f"{prefix}.down_proj": Alias(down, (count, hidden, width)),
    }
