"""One tensor of a GGUF file, and a choice of its rows and columns."""

import math
import os
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from gguf import dequantize
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.ops.gguf_matrix import GgufType, row_size

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class GgufTensor:
    """A tensor whose bytes start at `offset` in a file. As a matrix, its rows run through all but its last axis."""

    path: Path
    name: str
    type: GgufType
    shape: tuple[int, ...]  # This is in torch's order, which is the reverse of the file's.
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return row_size(self.type, self.columns)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def read_bytes(self, rows: Indices, out: NDArray[np.uint8]) -> None:
        """Reads these rows into a contiguous array of [len(rows), row_bytes]. Consecutive rows take one read."""
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        try:
            with self.path.open("rb") as file:
                for start, end in pairwise([0, *breaks.tolist(), len(rows)]):
                    file.seek(self.offset + int(rows[start]) * self.row_bytes, os.SEEK_SET)
                    if file.readinto(out[start:end].data) != (end - start) * self.row_bytes:
                        raise LoadError(f"{self.path} was cut short while it was being read")
        except OSError as error:
            raise LoadError(f"cannot read {self.path}: {error.strerror}") from error

    def read(self, rows: Indices) -> Tensor:
        """Returns the values of these rows, in BF16 if they are stored so, and otherwise in float32."""
        stored = np.empty((len(rows), self.row_bytes), np.uint8)
        self.read_bytes(rows, stored)
        if self.type is GgufType.BF16:
            return torch.from_numpy(stored).view(torch.bfloat16)
        return torch.from_numpy(dequantize(stored, self.type))


@dataclass(frozen=True, eq=False)
class StoredSlice:
    """Where the values of a weight slice lie: its element [i, j] is the tensor's [rows[i], columns[j]]."""

    tensor: GgufTensor
    rows: Indices
    columns: Indices
