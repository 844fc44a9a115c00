"""A checkpoint's schema: the names and shapes of the tensors that its config.json calls for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from headrace.core.sizes import ceil_div
from headrace.weights.shards import DTYPES


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str = "BF16"  # This is the type in the official release. Another checkpoint may use another type.
    optional_module: str | None = None  # The module that it belongs to, if a checkpoint may leave all of that out.
    shared_scale: str | None = None  # In 8 bits, it may have a scale of this name in common with its module's siblings.

    @property
    def columns(self) -> int:
        """The tensor's columns when it is flattened to a matrix: the product of all its dimensions but the first."""
        return math.prod(self.shape[1:])


Tensors = dict[str, TensorSpec]


@dataclass(frozen=True)
class Alias:
    """A tensor that a checkpoint may store in place of `parts`. It holds the values of those, one after another."""

    parts: tuple[str, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Schema:
    tensors: Tensors
    aliases: dict[str, Alias] = field(default_factory=dict)
    ignored_suffixes: tuple[str, ...] = ()  # These mark tensors that old checkpoints carry and that nothing needs.
    tied: tuple[str, ...] = ()  # The embedding and lm_head, if a checkpoint may store one tensor for both.

    def stored_size(self, fp8_block: tuple[int, int] | None) -> tuple[int, int]:
        """Returns the number of tensors and of bytes in a complete checkpoint.

        With `fp8_block`, the tensors that the release has in FP8 are counted so, with their scales. Otherwise they are
        counted as BF16.
        """
        num_tensors = 0
        num_bytes = 0
        for spec in self.tensors.values():
            dtype = "BF16" if spec.dtype == "F8_E4M3" and not fp8_block else spec.dtype
            num_tensors += 1
            num_bytes += math.prod(spec.shape) * DTYPES[dtype].itemsize
            if dtype == "F8_E4M3" and fp8_block:
                num_scales = math.prod(map(ceil_div, spec.shape, fp8_block))
                num_tensors += 1
                num_bytes += 4 * num_scales
        return num_tensors, num_bytes


def weight_specs(shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Returns the `.weight` tensor of each module, given the modules' names and their weights' shapes."""
    return {f"{name}.weight": TensorSpec(shape) for name, shape in shapes.items()}


def bias_specs(shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Returns the `.bias` tensor of each module, given the modules' names and their weights' shapes."""
    return {f"{name}.bias": TensorSpec(shape[:1]) for name, shape in shapes.items()}


def mlp_specs(hidden_size: int, intermediate_size: int) -> Tensors:
    """Returns the three matrices of a SwiGLU MLP, or of one expert."""
    return weight_specs(
        {
            "gate_proj": (intermediate_size, hidden_size),
            "up_proj": (intermediate_size, hidden_size),
            "down_proj": (hidden_size, intermediate_size),
        }
    )


def with_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": spec for name, spec in tensors.items()}


def as_optional(module: str, tensors: Tensors) -> Tensors:
    """Marks these as the tensors of a module that a checkpoint must have either whole or not at all."""
    return {name: replace(spec, optional_module=module) for name, spec in tensors.items()}


def with_alias_prefix(schema: Schema, prefix: str, alias_prefix: str) -> Schema:
    """Returns a schema that also accepts every name that begins with `prefix` with `alias_prefix` in its place."""
    accepted = {name: Alias((name,), spec.shape) for name, spec in schema.tensors.items()} | schema.aliases
    renamed = {
        alias_prefix + name.removeprefix(prefix): alias for name, alias in accepted.items() if name.startswith(prefix)
    }
    return replace(schema, aliases=schema.aliases | renamed)


def fused_expert_aliases(prefix: str, num_experts: int, hidden_size: int, intermediate_size: int) -> dict[str, Alias]:
    """Returns the two tensors into which transformers fuses all the experts of a layer."""
    gate_up = tuple(f"{prefix}.{index}.{x}_proj.weight" for index in range(num_experts) for x in ("gate", "up"))
    down = tuple(f"{prefix}.{index}.down_proj.weight" for index in range(num_experts))
    return {
        f"{prefix}.gate_up_proj": Alias(gate_up, (num_experts, 2 * intermediate_size, hidden_size)),
        f"{prefix}.down_proj": Alias(down, (num_experts, hidden_size, intermediate_size)),
    }
