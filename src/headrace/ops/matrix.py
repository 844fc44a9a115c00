"""Packed weight matrices. native/kernels/arguments.h gives the reason for the layout."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format
from headrace.ops.memory import DTYPES

STRIP = 16


def rotation_of(width: int) -> int:
    """The size of the Hadamard blocks that a row of this width is rotated by, before it is rounded to INT8."""
    return min(64, width & -width)


@dataclass(frozen=True)
class MatrixShape:
    """`groups` matrices of [rows, columns]: experts, heads, or just one."""

    groups: int
    rows: int
    columns: int
    storage: Format
    precision: Format  # of the activations; float32 ones may meet weights stored in BF16, and INT8 ones in INT4
    gated: bool = False  # the rows are a gate's and then an up projection's

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, STRIP)

    @property
    def channels(self) -> int:
        """The rows, padded with zeros to whole strips."""
        return self.strips * STRIP

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[Format.INT8 if self.storage is Format.INT4 else self.storage]

    @property
    def row_bytes(self) -> int:
        """4-bit codes are followed by two bytes for each run of columns, in whole words."""
        if self.storage is Format.INT4:
            return self.columns // 2 + 4 * ceil_div(self.columns // rotation_of(self.columns), 2)
        return self.columns * self.storage.bytes

    @property
    def data_bytes(self) -> int:
        return self.groups * self.channels * self.row_bytes

    @property
    def bytes(self) -> int:
        return self.data_bytes + (8 * self.groups * self.channels if self.precision is Format.INT8 else 0)

    def channels_of(self, rows: range) -> Tensor:
        """Where these rows are stored. A gated matrix alternates strips of gate and up."""
        row = torch.arange(rows.start, rows.stop)
        if not self.gated:
            return row
        is_up, within = row // (self.rows // 2), row % (self.rows // 2)
        return (within // STRIP * 2 + is_up) * STRIP + within % STRIP


@dataclass(frozen=True)
class Matrix:
    shape: MatrixShape
    data: Tensor  # as packed: [groups, strips, lines, 16, one word of columns]; `Ops.place` may rearrange it
    scales: Tensor | None  # [groups, channels], for INT8 activations
    sums: Tensor | None  # likewise: each channel's sum of weights
    name: str = ""

    @property
    def is_packed(self) -> bool:
        return self.data.dim() == 5

    @staticmethod
    def over(blob: Tensor, shape: MatrixShape) -> "Matrix":
        """Views `shape.bytes` bytes as the weights, then the scales, then the sums."""
        data = blob[: shape.data_bytes].view(shape.dtype)
        data = data.view(shape.groups, shape.strips, -1, STRIP, 4 // shape.storage.bytes)
        if shape.precision is not Format.INT8:
            return Matrix(shape, data, None, None)
        scales, sums = blob[shape.data_bytes :].view(2, shape.groups, -1)
        return Matrix(shape, data, scales.view(torch.float32), sums.view(torch.int32))
