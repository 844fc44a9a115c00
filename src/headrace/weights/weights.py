"""How layers ask for their weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.state import Format
from headrace.ops.matrix import STRIP, Matrix, MatrixShape
from headrace.ops.memory import DTYPES
from headrace.ops.reference import Ops
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.schema import Schema
from headrace.weights.stores import MatrixFill, TensorFill, WeightStore

# Checkpoints are read this many values at a time, which bounds the memory that loading adds to the packed size.
READ_VALUES = 1 << 20


@dataclass(frozen=True)
class WeightSlice:
    """Some rows and columns of a stored matrix; None is all of them. Columns past its last are zeros."""

    name: str
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False


@dataclass(frozen=True)
class ResolvedSlice:
    """A part under its full name, with its extent settled."""

    name: str
    rows: range
    columns: range
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.columns), len(self.rows)) if self.transposed else (len(self.rows), len(self.columns))

    def read(self, checkpoint: Checkpoint, stored_columns: int) -> Iterator[Tensor]:
        for rows in [self.rows] if self.transposed else _pieces(self.rows, stored_columns):
            values = checkpoint.read(self.name, rows).flatten(1)[:, self.columns.start : self.columns.stop]
            if lacking := len(self.columns) - values.shape[1]:
                values = F.pad(values, (0, lacking))
            yield values.T if self.transposed else values


@dataclass(frozen=True)
class Weights:
    """Tensors are named relative to `prefix`. A label is the result's key in a packed copy, and must not change."""

    schema: Schema
    store: WeightStore
    ops: Ops
    precision: Format  # of ordinary matrices; INT4 is for the `narrow` ones, and leaves the others in INT8
    dtype: Format  # of what is not quantised
    prefix: str = ""

    def at(self, prefix: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def shape(self, name: str) -> tuple[int, ...]:
        return self.schema.tensors[self.prefix + name].shape

    def holds(self, name: str) -> bool:
        """Whether the checkpoint has this small tensor, of a part that it may leave out."""
        return self.prefix + name in self.schema.tensors and self.store.holds(self.prefix + name)

    def floats(self, name: str) -> Tensor:
        """A small tensor, in float32."""
        return self._plain(name, Format.FLOAT32)

    def table(self, name: str) -> Tensor:
        """An embedding table, in BF16 unless that would lose what `dtype` keeps."""
        key = self.prefix + name
        wide = self.dtype is Format.FLOAT32 and not self.store.fits_bfloat16(key, [key])
        return self._plain(name, Format.FLOAT32 if wide else Format.BFLOAT16)

    def matrix(self, label: str, *parts: str | WeightSlice, **kind: bool) -> Matrix:
        """The parts' rows, one after another."""
        return self.grouped(label, [parts], **kind)

    def grouped(
        self,
        label: str,
        groups: Sequence[Sequence[str | WeightSlice]],
        *,
        exact: bool = False,
        gated: bool = False,
        narrow: bool = False,
    ) -> Matrix:
        """Matrices of one shape that are multiplied together: experts, or heads.

        An `exact` one is multiplied in float32, whatever the options. A `narrow` one may be stored in 4 bits.
        """
        key = self.prefix + label
        fill = self._matrix_fill(key, groups, exact=exact, gated=gated, narrow=narrow)
        return self._place(key, fill.shape, self.store.blob(key, fill.shape.bytes, fill))

    def experts(self, experts: Sequence[tuple[WeightSlice, WeightSlice, WeightSlice]]) -> tuple[Matrix, Matrix]:
        """From each expert's gate, up and down projections, the grouped matrices `gate_up` and `down`."""
        key = self.prefix.removesuffix(".")
        gate_up = self._matrix_fill(f"{key}.gate_up", [parts[:2] for parts in experts], gated=True, narrow=True)
        down = self._matrix_fill(f"{key}.down", [parts[2:] for parts in experts], narrow=True)
        gate_up_blob, down_blob = self.store.experts(key, gate_up, down)
        gate_up_matrix = self._place(f"{key}.gate_up", gate_up.shape, gate_up_blob)
        down_matrix = self._place(f"{key}.down", down.shape, down_blob)
        return gate_up_matrix, down_matrix

    def _matrix_fill(
        self,
        key: str,
        groups: Sequence[Sequence[str | WeightSlice]],
        *,
        exact: bool = False,
        gated: bool = False,
        narrow: bool = False,
    ) -> MatrixFill:
        blocks = [[self.resolve(part) for part in group] for group in groups]
        storage = precision = Format.FLOAT32 if exact else self.precision
        if precision is Format.INT4:
            storage, precision = Format.INT4 if narrow else Format.INT8, Format.INT8
        if precision is Format.FLOAT32 and self.store.fits_bfloat16(key, [b.name for group in blocks for b in group]):
            storage = Format.BFLOAT16
        rows, columns = sum(block.shape[0] for block in blocks[0]), blocks[0][0].shape[1]
        if uneven := columns % STRIP or (gated and rows // 2 % STRIP):
            raise LoadError(f"{key} is {rows} x {columns}: a width leaves {uneven} over, and must be a multiple of 16")
        shape = MatrixShape(len(groups), rows, columns, storage, precision, gated)

        def fill(blob: Tensor, checkpoint: Checkpoint) -> None:
            matrix = Matrix.from_buffer(blob, shape)
            for index, group in enumerate(blocks):
                row = 0
                for block in group:
                    for values in block.read(checkpoint, self.schema.tensors[block.name].columns):
                        self.ops.pack_rows(matrix, index, shape.channel_indices(range(row, row + len(values))), values)
                        row += len(values)

        return MatrixFill(shape, fill)

    def _place(self, key: str, shape: MatrixShape, blob: Tensor | None) -> Matrix:
        if blob is None:
            return Matrix(shape, torch.empty(0), None, None, key)
        return replace(self.ops.place(Matrix.from_buffer(blob, shape)), name=key)

    def _plain(self, name: str, format: Format) -> Tensor:
        key, shape, dtype = self.prefix + name, self.shape(name), DTYPES[format]

        def fill(blob: Tensor, checkpoint: Checkpoint) -> None:
            for rows in _pieces(range(shape[0]), math.prod(shape[1:])):
                blob.view(dtype).view(shape)[rows.start : rows.stop] = checkpoint.read(key, rows)

        blob = self.store.blob(key, math.prod(shape) * format.bytes, TensorFill(dtype, fill))
        if blob is None:
            return torch.zeros((), dtype=dtype).expand(shape)
        return blob.view(dtype).view(shape).to(self.ops.device)

    def resolve(self, part: str | WeightSlice) -> ResolvedSlice:
        part = WeightSlice(part) if isinstance(part, str) else part
        spec = self.schema.tensors[self.prefix + part.name]
        rows, columns = range(spec.shape[0]), range(spec.columns)
        return ResolvedSlice(
            self.prefix + part.name,
            rows if part.rows is None else part.rows,
            columns if part.columns is None else part.columns,
            part.transposed,
        )


def _pieces(rows: range, width: int) -> Iterator[range]:
    step = max(STRIP, READ_VALUES // width // STRIP * STRIP)
    return (rows[first : first + step] for first in range(0, len(rows), step))
