"""Weight matrices that keep the bytes of a GGUF file: rows of quantisation blocks, one after another.

Nothing is repacked, so the kernels can multiply by an expert that has just been read from the file.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from headrace.ops.matrix import Matrix, MatrixShape

GgufType = GGMLQuantizationType

FLOAT_TYPES = (GgufType.F32, GgufType.F16, GgufType.BF16)
QUANTIZED_TYPES = (
    *(GgufType.Q8_0, GgufType.Q4_0, GgufType.Q4_1, GgufType.Q5_0, GgufType.Q5_1),
    *(GgufType.Q2_K, GgufType.Q3_K, GgufType.Q4_K, GgufType.Q5_K, GgufType.Q6_K),
    *(GgufType.IQ4_NL, GgufType.IQ4_XS, GgufType.IQ3_S, GgufType.IQ3_XXS),
    *(GgufType.IQ2_S, GgufType.IQ2_XS, GgufType.IQ2_XXS, GgufType.IQ1_S, GgufType.IQ1_M, GgufType.MXFP4),
)
SUPPORTED_TYPES = FLOAT_TYPES + QUANTIZED_TYPES

# Activations that multiply a quantised type are rounded to INT8, with a scale for each block of this many columns.
ACTIVATION_BLOCK = 32


def block_size(type: GgufType) -> int:
    """Returns the number of weights in one of this type's quantisation blocks."""
    return GGML_QUANT_SIZES[type][0]


def row_size(type: GgufType, columns: int) -> int:
    """Returns the bytes of this many weights, which must be whole blocks."""
    weights, size = GGML_QUANT_SIZES[type]
    return columns // weights * size


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a matrix that have one type. A fused matrix may have several, because files mix types."""

    type: GgufType
    rows: int  # This is a multiple of STRIP. A matrix's last segment is padded with zeros to make it so.
    offset: int  # Where its first row starts: in the matrix's data, or in the record of a streamed expert.
    stride: int  # The bytes from the start of one row to the next.


@dataclass(frozen=True, kw_only=True)
class GgufShape(MatrixShape):
    """The shape of a matrix whose `storage` is Format.GGUF.

    Quantised segments multiply INT8 activations, and the others float32 ones. `precision` is INT8 if any is quantised.
    """

    # Each group's segments, in the order of their rows. A gated matrix has two: the gate and the up projection.
    segments: tuple[tuple[Segment, ...], ...]
    # If the file has permuted the columns, this says which block of ACTIVATION_BLOCK input columns each stored one
    # multiplies. The input is permuted to match, because a quantisation block cannot be cut.
    column_order: tuple[int, ...] | None = None

    @cached_property
    def bytes(self) -> int:
        return sum(self.group_bytes(group) for group in range(self.groups))

    def group_bytes(self, group: int) -> int:
        return sum(segment.rows * row_size(segment.type, self.columns) for segment in self.segments[group])

    def view(self, blob: Tensor) -> Matrix:
        return Matrix(self, blob, None, None)

    def view_groups(self, matrix: Matrix, groups: range) -> Matrix:
        kept = self.segments[groups.start : groups.stop]
        start = min(each.offset for group in kept for each in group)
        end = max(each.offset + each.rows * each.stride for group in kept for each in group)
        segments = tuple(tuple(replace(each, offset=each.offset - start) for each in group) for group in kept)
        return replace(self, groups=len(groups), segments=segments).view(matrix.data[start:end])

    def view_records(self, records: list[Tensor], groups: list[int], offset: int) -> Matrix:
        """A segment's offset already counts from the start of its record, so `offset` is not needed."""
        segments = []
        start = 0
        for record, group in zip(records, groups, strict=True):
            segments.append(tuple(replace(each, offset=start + each.offset) for each in self.segments[group]))
            start += len(record)
        data = records[0] if len(records) == 1 else torch.cat(records)
        return replace(self, groups=len(groups), segments=tuple(segments)).view(data)

    def stored_rows(self, data: Tensor, segment: Segment) -> Tensor:
        """Views a segment within the matrix's data, as bytes: [rows, the bytes of a row]."""
        size = segment.rows, row_size(segment.type, self.columns)
        return data[segment.offset :].as_strided(size, (segment.stride, 1))
