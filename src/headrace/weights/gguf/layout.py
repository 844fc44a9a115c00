"""Lays slices of a GGUF file's tensors out as one matrix, without changing any stored value."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.sizes import round_up
from headrace.core.state import Format
from headrace.ops.gguf_matrix import ACTIVATION_BLOCK, FLOAT_TYPES, GgufShape, GgufType, Segment, block_size, row_size
from headrace.ops.matrix import STRIP
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.gguf.tensor import Indices, StoredSlice
from headrace.weights.stores import MatrixFill

# A slice that cuts through quantisation blocks is kept in float32 if its whole tensor has at most this many values.
MAX_DEQUANTIZED_VALUES = 1 << 20
READ_BYTES = 4 << 20  # Rows from which only some columns are wanted are read about this many bytes at a time.


@dataclass(frozen=True, eq=False)
class SliceCopy:
    """How one slice gets into the matrix."""

    stored: StoredSlice
    type: GgufType  # This is the tensor's type, or F32 if the slice has to be dequantised.
    columns: Indices  # The tensor's columns, in the order in which the matrix has them.

    @property
    def first_byte(self) -> int | None:
        """Where the slice starts within a stored row. It is None unless its bytes are one unchanged run of each."""
        if self.type is not self.stored.tensor.type or not _is_consecutive(self.columns):
            return None
        return row_size(self.type, int(self.columns[0]))

    @property
    def is_unchanged_run(self) -> bool:
        """Whether the kernels can use the slice as it lies in the file: the same run of bytes in consecutive rows."""
        return self.first_byte is not None and _is_consecutive(self.stored.rows)

    def write(self, out: NDArray[np.uint8]) -> None:
        """Fills [rows, the bytes of a row]."""
        tensor = self.stored.tensor
        if self.first_byte == 0 and len(self.columns) == tensor.columns:
            tensor.read_bytes(self.stored.rows, out)
            return
        step = max(1, READ_BYTES // tensor.row_bytes)
        for first in range(0, len(out), step):
            out[first : first + step] = self._read_columns(self.stored.rows[first : first + step])

    def _read_columns(self, rows: Indices) -> NDArray[np.uint8]:
        tensor = self.stored.tensor
        if self.type is not tensor.type:
            return tensor.read(rows).numpy().take(self.columns, 1).view(np.uint8)
        whole_rows = np.empty((len(rows), tensor.row_bytes), np.uint8)
        tensor.read_bytes(rows, whole_rows)
        size = block_size(self.type)
        blocks = whole_rows.reshape(len(rows), tensor.columns // size, -1)
        return blocks[:, self.columns[::size] // size].reshape(len(rows), -1)


@dataclass(frozen=True)
class GgufFill(MatrixFill):
    shape: GgufShape
    copies: list[list[list[SliceCopy]]]  # For each group and each of its segments, the slices that make that up.


def lay_out(key: str, groups: Sequence[Sequence[StoredSlice]], gated: bool) -> GgufFill | None:
    """Returns None if a change of type falls within a strip, since the kernels multiply by whole strips."""
    columns = len(groups[0][0].columns)
    rows = sum(len(stored.rows) for stored in groups[0])
    column_order = None
    if len(groups) == 1 and len(groups[0]) == 1:
        column_order = _column_order(groups[0][0])

    copies = []
    segments = []
    offset = 0
    for group in groups:
        slice_copies = [_plan_copy(key, stored, sort_columns=column_order is not None) for stored in group]
        runs = [[copy] for copy in slice_copies] if gated or len(groups) > 1 else _runs_of_one_type(slice_copies)
        group_segments = []
        for run in runs:
            num_rows = sum(len(copy.stored.rows) for copy in run)
            if num_rows % STRIP and run is not runs[-1]:
                return None
            segment = Segment(run[0].type, round_up(num_rows, STRIP), offset, row_size(run[0].type, columns))
            group_segments.append(segment)
            offset += segment.rows * segment.stride
        copies.append(runs)
        segments.append(tuple(group_segments))

    is_quantized = any(segment.type not in FLOAT_TYPES for group in segments for segment in group)
    precision = Format.INT8 if is_quantized else Format.FLOAT32
    shape = GgufShape(
        len(groups), rows, columns, Format.GGUF, precision, gated, segments=tuple(segments), column_order=column_order
    )

    def write(blob: Tensor, _: Checkpoint) -> None:
        for group_segments, runs in zip(segments, copies, strict=True):
            for segment, run in zip(group_segments, runs, strict=True):
                out = shape.stored_rows(blob, segment).numpy()
                for copy in run:
                    copy.write(out[: len(copy.stored.rows)])
                    out = out[len(copy.stored.rows) :]

    return GgufFill(shape, write, copies)


def _plan_copy(key: str, stored: StoredSlice, sort_columns: bool) -> SliceCopy:
    tensor = stored.tensor
    columns = np.sort(stored.columns) if sort_columns else stored.columns
    size = block_size(tensor.type)
    if _are_whole_blocks(columns, size):
        return SliceCopy(stored, tensor.type, columns)
    if tensor.rows * tensor.columns > MAX_DEQUANTIZED_VALUES:
        raise LoadError(
            f"{key} takes {len(columns)} of the {tensor.columns} columns of {tensor.name}, which cuts through its "
            f"{tensor.type.name} blocks of {size} weights; use a --tensor-parallel-size that leaves whole blocks"
        )
    return SliceCopy(stored, GgufType.F32, columns)


def _column_order(stored: StoredSlice) -> tuple[int, ...] | None:
    """Returns the `column_order` that a slice needs, if it has whole quantisation blocks only in the file's order."""
    size = block_size(stored.tensor.type)
    columns = stored.columns
    if _are_whole_blocks(columns, size):
        return None
    if not (_are_whole_blocks(columns, ACTIVATION_BLOCK) and _are_whole_blocks(np.sort(columns), size)):
        return None
    return tuple(np.argsort(columns[::ACTIVATION_BLOCK]).tolist())


def _runs_of_one_type(copies: list[SliceCopy]) -> list[list[SliceCopy]]:
    return [list(run) for _, run in groupby(copies, lambda copy: copy.type)]


def _are_whole_blocks(columns: Indices, size: int) -> bool:
    if len(columns) % size:
        return False
    blocks = columns.reshape(-1, size)
    return bool((blocks == blocks[:, :1] // size * size + np.arange(size)).all())


def _is_consecutive(indices: Indices) -> bool:
    return bool((np.diff(indices) == 1).all())
