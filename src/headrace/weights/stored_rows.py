"""Where a matrix's rows lie in a file, and how their values are stored. Such rows are read one at a time.

A packed copy keeps the checkpoint's bytes, and adds a checksum to each row. Verifying the whole of a table of 50 to
100 GB would add minutes to every start.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gguf import dequantize
from numpy.typing import NDArray

from headrace.core.errors import LoadError
from headrace.ops.gguf_matrix import GgufType, row_size

CHECKSUM_BYTES = 4
SCALE_BYTES = 4  # In a packed copy, the rows follow their scale, which is a float32.
COPY_BYTES = 4 << 20
# The value of every byte, in the two types of safetensors that GGUF does not have.
EIGHT_BIT_VALUES = {
    "F8_E4M3": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy(),
    "I8": np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32),
}
_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # It is odd, so multiplying by it loses no bit.


@dataclass(frozen=True)
class RowFormat:
    type: str  # A type of safetensors or of GGUF, such as BF16, F8_E4M3 or IQ4_NL.
    columns: int
    has_checksums: bool = False

    @property
    def _gguf_type(self) -> GgufType:
        return GgufType.__members__[self.type]

    @property
    def row_bytes(self) -> int:
        return self.columns if self.type in EIGHT_BIT_VALUES else row_size(self._gguf_type, self.columns)

    @property
    def stride(self) -> int:
        """The size of a row's record: its values, and then its checksum if it has one."""
        return self.row_bytes + (CHECKSUM_BYTES if self.has_checksums else 0)

    def packed_bytes(self, count: int) -> int:
        """Returns the size of this many rows in a packed copy."""
        return SCALE_BYTES + count * (self.row_bytes + CHECKSUM_BYTES)

    def decode(self, records: NDArray[np.uint8], scales: NDArray[np.float32]) -> NDArray[np.float32]:
        """Turns [rows, stride] bytes into [rows, columns] values. `scales` has one for each row."""
        stored = np.ascontiguousarray(records[:, : self.row_bytes])
        with np.errstate(invalid="ignore", over="ignore"):  # The caller reports values that are not finite.
            if self.type in EIGHT_BIT_VALUES:
                values = EIGHT_BIT_VALUES[self.type].take(stored) * scales[:, None]
            else:
                values = dequantize(stored, self._gguf_type)
        return np.asarray(values, np.float32)

    def matches_checksums(
        self, records: NDArray[np.uint8], indices: NDArray[np.int64], scales: NDArray[np.float32]
    ) -> NDArray[np.bool_]:
        if not self.has_checksums:
            return np.ones(len(records), np.bool_)
        words = records.view(np.uint32)
        return np.equal(words[:, -1], _checksums(words[:, :-1], indices, scales))


@dataclass(frozen=True)
class StoredRows:
    """Consecutive rows that start at `offset` in a file."""

    path: Path
    offset: int
    count: int
    format: RowFormat
    scale: float = 1.0  # The values of an 8-bit type are multiplied by this.

    def packed_chunks(self) -> Iterator[NDArray[np.uint8]]:
        """Yields the rows as a packed copy has them, in consecutive pieces."""
        scale = np.array([self.scale], np.float32)
        yield scale.view(np.uint8)
        stride = self.format.stride
        step = max(1, COPY_BYTES // stride)
        for first in range(0, self.count, step):
            indices = np.arange(first, min(first + step, self.count))
            words = _read(self.path, self.offset + first * stride, len(indices) * stride).view(np.uint32)
            words = words.reshape(len(indices), -1)
            yield np.column_stack([words, _checksums(words, indices, scale)]).view(np.uint8)

    @staticmethod
    def in_packed_copy(path: Path, offset: int, count: int, format: RowFormat) -> "StoredRows":
        """Describes what `packed_chunks` has written at this offset."""
        scale = float(_read(path, offset, SCALE_BYTES).view(np.float32)[0])
        return StoredRows(path, offset + SCALE_BYTES, count, format, scale)


def _checksums(
    words: NDArray[np.uint32], indices: NDArray[np.int64], scales: NDArray[np.float32]
) -> NDArray[np.uint32]:
    """A weighted sum of a row's words, its number in the shard and its scale, modulo 2^32.

    Every weight is odd, so a change in any one of those always changes the sum.
    """
    weights = np.cumprod(np.full(words.shape[1] + 2, _GOLDEN_RATIO), dtype=np.uint32)
    others = (indices.astype(np.uint32) + np.uint32(1)) * weights[0] + scales.view(np.uint32) * weights[1]
    return np.asarray(words @ weights[2:] + others, np.uint32)


def _read(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    try:
        data = np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    if len(data) != size:
        raise LoadError(f"{path} was cut short while it was being read")
    return data
