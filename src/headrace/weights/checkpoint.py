"""A checkpoint, which supplies tensors by the schema's names whatever its file format, and slices of those tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from headrace.ops.matrix import STRIP
from headrace.weights.gguf.tensor import StoredSlice
from headrace.weights.stored_rows import RowFormat, StoredRows

# Checkpoints are read this many values at a time, which bounds the memory that loading adds to the packed size.
READ_VALUES = 1 << 20
MAX_LISTED_TENSORS = 3


@dataclass(frozen=True)
class WeightSlice:
    """Some rows and columns of a checkpoint's matrix. None means all of them, and columns past the last are zeros."""

    name: str
    rows: range | None = None
    columns: range | None = None
    transposed: bool = False


@dataclass(frozen=True)
class ResolvedSlice:
    """A `WeightSlice` with the tensor's full name, and with explicit rows and columns."""

    name: str
    rows: range
    columns: range
    transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        if self.transposed:
            return len(self.columns), len(self.rows)
        return len(self.rows), len(self.columns)

    def read(self, checkpoint: "Checkpoint", stored_columns: int) -> Iterator[Tensor]:
        """Yields the slice's values a few rows at a time. `stored_columns` is the width of the whole tensor."""
        chunks = [self.rows] if self.transposed else row_chunks(self.rows, stored_columns)
        for rows in chunks:
            values = checkpoint.read(self.name, rows).flatten(1)[:, self.columns.start : self.columns.stop]
            padding = len(self.columns) - values.shape[1]
            if padding:
                values = F.pad(values, (0, padding))
            yield values.T if self.transposed else values


class Checkpoint(ABC):
    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def is_bfloat16(self, name: str) -> bool:
        """Returns whether BF16 holds the tensor's values without loss."""

    @abstractmethod
    def read(self, name: str, rows: range) -> Tensor:
        """Reads a range of a tensor's first dimension, in BF16 or int64 if it is stored so, and else in float32."""

    def row_format(self, name: str) -> RowFormat:
        """Returns how a matrix's rows are stored. This needs only the files' headers."""
        raise NotImplementedError(f"{type(self).__name__} has no tensors that stay on disk")

    def stored_rows(self, name: str) -> StoredRows:
        """Returns where the rows of a matrix lie, so that they can be read one at a time."""
        raise NotImplementedError(f"{type(self).__name__} has no tensors that stay on disk")


class QuantizedCheckpoint(Checkpoint):
    """A GGUF checkpoint. Its matrices keep their stored values, and are never quantised again."""

    @abstractmethod
    def locate(self, weight_slice: ResolvedSlice) -> StoredSlice | None:
        """Returns where a slice's values lie. Returns None if `read` has to compute them, or to pad them."""


def row_chunks(rows: range, columns: int) -> Iterator[range]:
    """Cuts the rows into chunks of about READ_VALUES values, each a multiple of 16 rows."""
    step = max(STRIP, READ_VALUES // columns // STRIP * STRIP)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def describe_mismatches(problems: dict[str, list[str]]) -> str:
    """Takes lists of tensors by what is wrong with them. Returns text such as `5 missing tensors (a, b, c, ...)`."""
    summaries = []
    for adjective, items in problems.items():
        if not items:
            continue
        listed = ", ".join(items[:MAX_LISTED_TENSORS])
        if len(items) > MAX_LISTED_TENSORS:
            listed += ", ..."
        noun = "tensor" if len(items) == 1 else "tensors"
        summaries.append(f"{len(items):,} {adjective} {noun} ({listed})")
    return "; ".join(summaries)
