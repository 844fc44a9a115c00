"""How one of the schema's tensors is found among a GGUF file's, which llama.cpp's converter has rearranged."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from headrace.weights.checkpoint import ResolvedSlice
from headrace.weights.gguf.tensor import GgufTensor, Indices, StoredSlice

Shape = tuple[int, ...]
StoredTensors = Mapping[str, GgufTensor]

MAX_SHARED_INDICES = 1 << 22  # A stack of experts has fewer rows than this, and an n-gram table has far more.


class Source(ABC):
    """In each method, `shape` is the tensor's shape in the schema, and `stored` has the file's tensors by name."""

    @abstractmethod
    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        """Returns the file's tensors that hold the values, and the shapes that they must have."""

    @abstractmethod
    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        """Returns a range of the tensor's first dimension, as the original checkpoint had it."""

    def locate(self, stored: StoredTensors, shape: Shape, weight_slice: ResolvedSlice) -> StoredSlice | None:
        return None


@dataclass(frozen=True)
class AxisSwap:
    """A permutation. It keeps the first `start` indices, views the rest as [a, b, c, d], and stores [a, c, b, d]."""

    shape: tuple[int, int, int, int]
    start: int = 0

    @cached_property
    def stored_indices(self) -> Indices:
        """Where each original index is stored. It is made only when needed, once the file has confirmed its size."""
        a, b, c, d = self.shape
        swapped = np.arange(a * b * c * d).reshape(a, c, b, d).swapaxes(1, 2).flatten()
        return np.concatenate([np.arange(self.start), self.start + swapped])


@dataclass(frozen=True)
class Rows(Source):
    """The tensor is the rows of one stored tensor from `first_row` on. Each element of a vector counts as a row."""

    name: str
    stored_shape: Shape | None = None  # This is None unless the stored tensor also holds others.
    first_row: int = 0
    row_order: AxisSwap | None = None
    column_order: AxisSwap | None = None
    unfold: Callable[[Tensor], Tensor] | None = None  # It inverts a function that the converter applied to each value.

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {self.name: self.stored_shape or shape}

    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        tensor = stored[self.name]
        stored_rows = _indices(rows, self.row_order, self.first_row)
        if len(shape) == 1:
            values = tensor.read(np.arange(tensor.rows)).flatten()[stored_rows.tolist()]
        else:
            values = _with_columns(tensor, math.prod(shape[1:])).read(stored_rows)
        if self.column_order:
            values = values[:, self.column_order.stored_indices]
        if self.unfold:
            values = self.unfold(values.float())
        return values.view(len(rows), *shape[1:])

    def locate(self, stored: StoredTensors, shape: Shape, weight_slice: ResolvedSlice) -> StoredSlice | None:
        tensor = stored[self.name]
        if self.unfold or weight_slice.transposed or shape[1:] != (tensor.columns,):
            return None
        if weight_slice.columns.stop > tensor.columns:
            return None
        rows = _indices(weight_slice.rows, self.row_order, self.first_row)
        return StoredSlice(tensor, rows, _indices(weight_slice.columns, self.column_order))


@dataclass(frozen=True)
class Columns(Source):
    """The matrix is some of the columns of a stored one, from `first_column` on."""

    name: str
    first_column: int
    stored_columns: int

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {self.name: (shape[0], self.stored_columns)}

    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        return stored[self.name].read(_indices(rows))[:, self.first_column : self.first_column + shape[1]]

    def locate(self, stored: StoredTensors, shape: Shape, weight_slice: ResolvedSlice) -> StoredSlice | None:
        if weight_slice.transposed or weight_slice.columns.stop > shape[1]:
            return None
        columns = _indices(weight_slice.columns, start=self.first_column)
        return StoredSlice(stored[self.name], _indices(weight_slice.rows), columns)


@dataclass(frozen=True)
class JoinedRows(Source):
    """The matrix has the rows of several `parts`, one after another. `sizes` has each part's number of rows.

    With `num_groups`, every part is cut into that many equal pieces. The matrix has each part's first piece, then each
    part's second piece, and so on.
    """

    parts: tuple[Source, ...]
    sizes: tuple[int, ...]
    num_groups: int = 1

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for part, size in zip(self.parts, self.sizes, strict=True):
            shapes |= part.stored_shapes((size, shape[1]))
        return shapes

    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        return torch.cat([part.read(stored, (size, shape[1]), run) for part, size, run in self._runs(rows)])

    def locate(self, stored: StoredTensors, shape: Shape, weight_slice: ResolvedSlice) -> StoredSlice | None:
        (part, size, run), *others = self._runs(weight_slice.rows)
        return None if others else part.locate(stored, (size, shape[1]), replace(weight_slice, rows=run))

    def _runs(self, rows: range) -> Iterator[tuple[Source, int, range]]:
        """Yields each part that these rows run through, with its size and the rows within it."""
        piece_start = 0
        for group in range(self.num_groups):
            for part, size in zip(self.parts, self.sizes, strict=True):
                piece_rows = size // self.num_groups
                piece = range(group * piece_rows, (group + 1) * piece_rows)
                run = piece[max(rows.start - piece_start, 0) : max(rows.stop - piece_start, 0)]
                if run:
                    yield part, size, run
                piece_start += piece_rows


@dataclass(frozen=True)
class Integers(Source):
    """A vector of 64-bit integers, which the file has in its metadata."""

    values: tuple[int, ...]

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {}

    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        return torch.tensor(self.values[rows.start : rows.stop], dtype=torch.int64)


@dataclass(frozen=True)
class SplitKeysAndValues(Source):
    """MLA's kv_b_proj, which has each head's key rows and then its value rows.

    The file has the keys' part transposed, [heads, rank, key_dim], and the values' part as [heads, value_dim, rank].
    """

    keys: str
    values: str
    key_dim: int
    value_dim: int

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        num_heads = shape[0] // (self.key_dim + self.value_dim)
        return {self.keys: (num_heads, shape[1], self.key_dim), self.values: (num_heads, self.value_dim, shape[1])}

    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        head_rows = self.key_dim + self.value_dim
        rank = shape[1]
        first_head, first_row = divmod(rows.start, head_rows)
        parts = []
        for head in range(first_head, rows[-1] // head_rows + 1):
            parts.append(stored[self.keys].read(_indices(range(rank), start=head * rank)).T)
            parts.append(stored[self.values].read(_indices(range(self.value_dim), start=head * self.value_dim)))
        return torch.cat(parts)[first_row : first_row + len(rows)]

    def locate(self, stored: StoredTensors, shape: Shape, weight_slice: ResolvedSlice) -> StoredSlice | None:
        rank = shape[1]
        head, first_row = divmod(weight_slice.rows.start, self.key_dim + self.value_dim)
        rows = range(first_row, first_row + len(weight_slice.rows))
        columns = weight_slice.columns
        if columns.stop > rank:
            return None
        if weight_slice.transposed and rows.stop <= self.key_dim:
            return StoredSlice(stored[self.keys], _indices(columns, start=head * rank), _indices(rows))
        if not weight_slice.transposed and self.key_dim <= rows.start and rows.stop <= self.key_dim + self.value_dim:
            value_rows = _indices(rows, start=head * self.value_dim - self.key_dim)
            return StoredSlice(stored[self.values], value_rows, _indices(columns))
        return None


@dataclass(frozen=True)
class SplitFrames(Source):
    """A 3D convolution's kernel, [out, channels, frames, height, width]. The file has a 2D kernel for each frame."""

    names: tuple[str, ...]

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(self.names, shape[:2] + shape[3:])

    def read(self, stored: StoredTensors, shape: Shape, rows: range) -> Tensor:
        frames = [Rows(name).read(stored, frame_shape, rows) for name, frame_shape in self.stored_shapes(shape).items()]
        return torch.stack(frames, 2)


def _with_columns(tensor: GgufTensor, columns: int) -> GgufTensor:
    """Views a tensor, such as a convolution's kernel, as a matrix of this width."""
    return replace(tensor, shape=(math.prod(tensor.shape) // columns, columns))


def _indices(original: range, order: AxisSwap | None = None, start: int = 0) -> Indices:
    """Returns where a range of rows or columns is stored, in a tensor that has `start` others before them."""
    if order:
        return start + order.stored_indices[original.start : original.stop]
    stop = start + original.stop
    if stop >= MAX_SHARED_INDICES:
        return np.arange(start + original.start, stop)
    return _shared_arange(1 << stop.bit_length())[start + original.start : stop]


@cache
def _shared_arange(size: int) -> Indices:
    """A model may have tens of thousands of expert slices, so their indices are views of a few arrays."""
    indices = np.arange(size)
    indices.flags.writeable = False
    return indices
