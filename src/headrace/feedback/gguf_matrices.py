"""Copies of parts of a GGUF matrix, and names for its types, which the instruments need and serving does not."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from headrace.core.sizes import round_up
from headrace.ops.gguf_matrix import GgufShape, row_size
from headrace.ops.matrix import STRIP, Matrix, MatrixShape


def type_names(shape: MatrixShape) -> list[str]:
    """Lists a matrix's GGUF types in the order of its rows, each once. A packed matrix has none."""
    if not isinstance(shape, GgufShape):
        return []
    return list(dict.fromkeys(segment.type.name for group in shape.segments for segment in group))


def contiguous_shape(shape: GgufShape, groups: Sequence[int]) -> GgufShape:
    """Returns the shape of these groups alone, with their rows one after another and no gaps."""
    segments = []
    offset = 0
    for group in groups:
        group_segments = []
        for segment in shape.segments[group]:
            stride = row_size(segment.type, shape.columns)
            group_segments.append(replace(segment, offset=offset, stride=stride))
            offset += segment.rows * stride
        segments.append(tuple(group_segments))
    return replace(shape, groups=len(groups), segments=tuple(segments))


def copy_groups(matrix: Matrix, groups: Sequence[int]) -> Matrix:
    """Returns a matrix with only these groups, such as the experts that a call uses."""
    shape = matrix.shape
    assert isinstance(shape, GgufShape)
    parts = [shape.stored_rows(matrix.data, segment).flatten() for group in groups for segment in shape.segments[group]]
    return replace(contiguous_shape(shape, groups).view(torch.cat(parts)), name=matrix.name)


def copy_table_rows(table: Matrix, rows: Sequence[int]) -> Matrix:
    """Returns an embedding table with only these rows."""
    shape = table.shape
    assert isinstance(shape, GgufShape)
    ((segment,),) = shape.segments
    stored = shape.stored_rows(table.data, segment)[list(rows)]
    padded = F.pad(stored, (0, 0, 0, round_up(len(rows), STRIP) - len(rows)))
    segment = replace(segment, rows=len(padded), offset=0, stride=padded.shape[1])
    return replace(replace(shape, rows=len(rows), segments=((segment,),)).view(padded.flatten()), name=table.name)
