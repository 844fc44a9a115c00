"""Packed weight matrices. native/kernels/arguments.h explains why they are laid out in strips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format
from headrace.ops.expert_stream import ExpertStream
from headrace.ops.memory import DTYPES

STRIP = 16  # Weights are packed in strips of this many output channels.


def hadamard_size(width: int) -> int:
    """Returns the size of the Hadamard matrix that rotates a row of this width before it is rounded to INT8.

    It is the largest power of two that divides the width, up to 64. It is also the size of an INT4 quantisation group.
    """
    return min(64, width & -width)


@dataclass(frozen=True)
class MatrixShape:
    """The shape and number formats of `groups` matrices of [rows, columns], such as a layer's experts or heads."""

    groups: int
    rows: int
    columns: int
    storage: Format  # The format of the weights.
    # The format of the activations. It equals `storage`, except that float32 activations may be multiplied by BF16
    # weights, and INT8 activations by INT4 weights.
    precision: Format
    gated: bool = False  # If set, the first half of the rows is a gate projection, and the second an up projection.

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, STRIP)

    @property
    def channels(self) -> int:
        """The number of output channels as stored: the rows, padded with zeros to whole strips."""
        return self.strips * STRIP

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[Format.INT8 if self.storage is Format.INT4 else self.storage]

    @property
    def row_bytes(self) -> int:
        """The size of one channel's weights.

        INT4 codes are followed by each quantisation group's scale and zero point, a byte each, padded to whole 4-byte
        words.
        """
        if self.storage is Format.INT4:
            return self.columns // 2 + 4 * ceil_div(self.columns // hadamard_size(self.columns), 2)
        return self.columns * self.storage.bytes

    @property
    def data_bytes(self) -> int:
        return self.groups * self.channels * self.row_bytes

    @property
    def bytes(self) -> int:
        """The size of the packed matrix.

        With INT8 activations, each channel also has a float32 scale and an int32 sum.
        """
        if self.precision is Format.INT8:
            return self.data_bytes + 8 * self.groups * self.channels
        return self.data_bytes

    def group_bytes(self, group: int) -> int:
        return self.bytes // self.groups

    def channel_indices(self, rows: range) -> Tensor:
        """Returns the channel in which each of these rows is stored.

        A gated matrix alternates strips of gate and up.
        """
        row = torch.arange(rows.start, rows.stop)
        if not self.gated:
            return row
        half = row // (self.rows // 2)  # This is 0 for the gate's rows and 1 for the up projection's.
        within = row % (self.rows // 2)
        return (within // STRIP * 2 + half) * STRIP + within % STRIP

    def view(self, blob: Tensor) -> "Matrix":
        """Views a buffer of `bytes` bytes as a matrix: the weights, then the scales, then the sums."""
        data = blob[: self.data_bytes].view(self.dtype)
        data = data.view(self.groups, self.strips, -1, STRIP, 4 // self.storage.bytes)
        if self.precision is not Format.INT8:
            return Matrix(self, data, None, None)
        scales, sums = blob[self.data_bytes :].view(2, self.groups, -1)
        return Matrix(self, data, scales.view(torch.float32), sums.view(torch.int32))

    def view_groups(self, matrix: "Matrix", groups: range) -> "Matrix":
        part = slice(groups.start, groups.stop)
        scales = None if matrix.scales is None else matrix.scales[part]
        sums = None if matrix.sums is None else matrix.sums[part]
        return Matrix(replace(self, groups=len(groups)), matrix.data[part], scales, sums)

    def view_records(self, records: list[Tensor], groups: list[int], offset: int) -> "Matrix":
        """Returns a matrix of these groups, each of which starts at `offset` in its record. One alone is not copied."""
        one_group = replace(self, groups=1)
        parts = [one_group.view(record[offset : offset + one_group.bytes]) for record in records]
        if len(parts) == 1:
            return parts[0]
        scales = [part.scales for part in parts if part.scales is not None]
        sums = [part.sums for part in parts if part.sums is not None]
        return Matrix(
            replace(self, groups=len(groups)),
            torch.cat([part.data for part in parts]),
            torch.cat(scales) if scales else None,
            torch.cat(sums) if sums else None,
        )


@dataclass(frozen=True)
class Matrix:
    """A weight matrix in the form that a back end multiplies by."""

    shape: MatrixShape
    # As packed, this is [groups, strips, lines, 16, the columns in a 4-byte word]. `Ops.place` may rearrange it.
    # With a `GgufShape` it is plain bytes.
    data: Tensor
    scales: Tensor | None  # Each channel's scale, [groups, channels], if the activations are INT8.
    sums: Tensor | None  # Each channel's sum of integer weights, in the same shape and in the same case.
    name: str = ""
    # Experts that are read from disk have a stream and no data. Only the `experts` op takes such a matrix.
    stream: ExpertStream | None = None

    @property
    def is_packed(self) -> bool:
        return self.data.dim() == 5

    @staticmethod
    def from_buffer(blob: Tensor, shape: MatrixShape) -> "Matrix":
        return shape.view(blob)

    def select_groups(self, groups: range) -> "Matrix":
        """Returns a matrix of only these consecutive groups. It copies nothing."""
        return replace(self.shape.view_groups(self, groups), name=self.name)


# An embedding table, [vocabulary, hidden]. That of a GGUF file is a matrix, so that it can stay quantised.
Table = Tensor | Matrix


def table_width(table: Table) -> int:
    return table.shape.columns if isinstance(table, Matrix) else table.shape[1]


def matrices_of_records(
    records: list[Tensor], experts: list[int], gate_up: MatrixShape, down: MatrixShape
) -> tuple[Matrix, Matrix]:
    """Views these experts' records as the groups of two matrices. The shapes are those of the whole layer."""
    down_offset = gate_up.bytes // gate_up.groups
    return gate_up.view_records(records, experts, 0), down.view_records(records, experts, down_offset)


def load_experts(gate_up: Matrix, down: Matrix, experts: Sequence[int]) -> tuple[Matrix, Matrix]:
    """Reads some experts of two streamed matrices, and returns them as the groups of two packed matrices."""
    assert gate_up.stream
    records = [gate_up.stream.load(expert) for expert in experts]
    own_gate_up, own_down = matrices_of_records(records, list(experts), gate_up.shape, down.shape)
    return replace(own_gate_up, name=gate_up.name), replace(own_down, name=down.name)
