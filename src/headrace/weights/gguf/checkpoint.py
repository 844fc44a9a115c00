"""Reads the tensors of a GGUF file by the schema's names, as the checkpoint had them before it was converted."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.ops.gguf_matrix import GgufType
from headrace.weights.checkpoint import QuantizedCheckpoint, ResolvedSlice, describe_mismatches
from headrace.weights.gguf.sources import Rows, Shape, Source, StoredTensors
from headrace.weights.gguf.tensor import GgufTensor, StoredSlice
from headrace.weights.schema import Schema
from headrace.weights.stored_rows import RowFormat, StoredRows

# The converter widens routers and some other small tensors from BF16 to F32. A tensor of up to this many values is read
# to see whether that can be undone, which halves the bytes that each token reads of it.
MAX_NARROWED_VALUES = 1 << 22


class GgufCheckpoint(QuantizedCheckpoint):
    """A GGUF model and its mmproj. Every tensor's name and shape is checked against the schema at the start.

    `sources` has an entry for each of the schema's tensors. Any other tensor in the file would change the model's
    output in llama.cpp, so it is refused, unless it is in `ignored`. `path` names the model in errors.
    """

    def __init__(
        self, path: Path, stored: StoredTensors, schema: Schema, sources: Mapping[str, Source], ignored: Collection[str]
    ) -> None:
        self._stored = stored
        self._schema = schema
        self._sources = sources
        self._fits_bfloat16: dict[str, bool] = {}

        expected: dict[str, Shape] = {}
        for name, spec in schema.tensors.items():
            expected |= sources[name].stored_shapes(spec.shape)
        unusable = [
            f"{name} has shape {list(stored[name].shape)}, not {list(shape)}"
            for name, shape in expected.items()
            if name in stored and _squeezed(stored[name].shape) != _squeezed(shape)
        ]
        missing = [name for name in expected if name not in stored]
        unsupported = [name for name in stored if name not in expected and name not in ignored]
        mismatches = describe_mismatches({"unusable": unusable, "missing": missing, "unsupported": unsupported})
        if mismatches:
            raise LoadError(f"the tensors of {path} are not those that Headrace expects of its metadata: {mismatches}")

    def __contains__(self, name: str) -> bool:
        return name in self._schema.tensors

    def is_bfloat16(self, name: str) -> bool:
        source = self._sources[name]
        if isinstance(source, Rows) and source.unfold:
            return False
        for stored_name in source.stored_shapes(self._shape(name)):
            if stored_name not in self._fits_bfloat16:
                self._fits_bfloat16[stored_name] = _fits_bfloat16(self._stored[stored_name])
            if not self._fits_bfloat16[stored_name]:
                return False
        return True

    def read(self, name: str, rows: range) -> Tensor:
        source = self._sources[name]
        with np.errstate(invalid="ignore", over="ignore"):  # A damaged scale is reported below.
            values = source.read(self._stored, self._shape(name), rows)
        # The sum is not finite if any value is not, and it needs no mask as large as the values.
        if not values.sum(dtype=torch.float32).isfinite():
            tensors = [self._stored[stored_name] for stored_name in source.stored_shapes(self._shape(name))]
            names = " or ".join(tensor.name for tensor in tensors)
            raise LoadError(f"{names} gives values that are not finite: {tensors[0].path} is damaged")
        return values

    def row_format(self, name: str) -> RowFormat:
        return self.stored_rows(name).format

    def stored_rows(self, name: str) -> StoredRows:
        source = self._sources[name]
        assert isinstance(source, Rows) and source == Rows(source.name), "the converter must have only renamed it"
        tensor = self._stored[source.name]
        return StoredRows(tensor.path, tensor.offset, tensor.rows, RowFormat(tensor.type.name, tensor.columns))

    def locate(self, weight_slice: ResolvedSlice) -> StoredSlice | None:
        name = weight_slice.name
        return self._sources[name].locate(self._stored, self._shape(name), weight_slice)

    def _shape(self, name: str) -> Shape:
        return self._schema.tensors[name].shape


def _fits_bfloat16(tensor: GgufTensor) -> bool:
    if tensor.type is not GgufType.F32 or math.prod(tensor.shape) > MAX_NARROWED_VALUES:
        return tensor.type is GgufType.BF16
    low_halves = tensor.read(np.arange(tensor.rows)).numpy().view(np.uint16)[:, ::2]
    return not low_halves.any()


def _squeezed(shape: Shape) -> Shape:
    """The converter adds and removes axes of length 1, and the quantiser drops leading ones."""
    return tuple(length for length in shape if length != 1)
