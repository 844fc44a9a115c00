"""Collects the place of each of a schema's tensors in a GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from headrace.models.gguf.metadata import Metadata
from headrace.weights.gguf.sources import Rows, Source, StoredTensors
from headrace.weights.schema import Schema


@dataclass(frozen=True)
class TensorMap:
    """Its methods skip tensors that the schema does not have, so one table of names serves every kind of layer."""

    schema: Schema
    stored: StoredTensors
    metadata: Metadata
    sources: dict[str, Source] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)  # The file may have these tensors, which no layer reads.

    def rename(self, prefix: str, stored_prefix: str, names: Mapping[str, str]) -> None:
        """Each key of `names` is a tensor, or a module whose weight and bias keep their suffixes."""
        for name, stored_name in names.items():
            for suffix in ("", ".weight", ".bias"):
                if prefix + name + suffix in self.schema.tensors:
                    self.sources[prefix + name + suffix] = Rows(stored_prefix + stored_name + suffix)

    def update(self, name: str, /, **changes: Any) -> None:
        """Sets fields of a renamed tensor's `Rows`."""
        source = self.sources.get(name)
        if isinstance(source, Rows):
            self.sources[name] = replace(source, **changes)

    def fuse_if_stored(self, stored_name: str, names: Sequence[str]) -> None:
        """If the file has `stored_name`, that holds the rows of these renamed tensors, one after another."""
        if stored_name not in self.stored or not all(name in self.schema.tensors for name in names):
            return
        shapes = [self.schema.tensors[name].shape for name in names]
        stored_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        first_row = 0
        for name, shape in zip(names, shapes, strict=True):
            self.update(name, name=stored_name, stored_shape=stored_shape, first_row=first_row)
            first_row += shape[0]

    def stack_experts(self, prefix: str, stored_prefix: str, num_experts: int) -> None:
        """Maps a layer's routed experts. The file stacks each projection of all of them, and may fuse gate and up."""
        if f"{prefix}0.down_proj.weight" not in self.schema.tensors:
            return
        is_fused = f"{stored_prefix}ffn_gate_up_exps.weight" in self.stored
        stacks = [("gate", "up"), ("down",)] if is_fused else [("gate",), ("up",), ("down",)]
        for projections in stacks:
            stored_name = f"{stored_prefix}ffn_{'_'.join(projections)}_exps.weight"
            rows, columns = self.schema.tensors[f"{prefix}0.{projections[0]}_proj.weight"].shape
            stored_shape = (num_experts, len(projections) * rows, columns)
            names = (f"{prefix}{expert}.{x}_proj.weight" for expert in range(num_experts) for x in projections)
            for index, name in enumerate(names):
                self.sources[name] = Rows(stored_name, stored_shape, first_row=index * rows)
