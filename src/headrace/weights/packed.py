"""Reading a packed copy, which stores weights as the kernels read them.

Weights are read into the process's own memory and verified there. A mapped file would save that copy, but whatever
later changed or truncated the file would change or kill a running server.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from headrace.core.errors import LoadError
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.weights.manifest import (
    BLOBS_FILE,
    BlobEntry,
    DamagedCopyError,
    ExpertTable,
    Manifest,
    checksum_of,
    new_digest,
)
from headrace.weights.stored_rows import RowFormat, StoredRows
from headrace.weights.stores import Fill, MatrixFill, TensorFill, WeightStore

READ_THREADS = 8
READ_BYTES = 4 << 20  # A larger blob is read by several threads, in chunks of this size.


class PackedCopy(WeightStore):
    """A store that reads a packed copy, and returns no byte that it has not verified."""

    def __init__(self, folder: Path, manifest: Manifest, allocate: Callable[[int], Tensor]) -> None:
        self.manifest = manifest
        self._allocate = allocate
        self.blobs_path = folder / BLOBS_FILE
        self._file = BlobFile(self.blobs_path, manifest.size)

    def blob(self, key: str, size: int, fill: Fill) -> Tensor:
        entry = self._entry(key, size)
        blob = self._allocate(size)
        if self._file.read_blob(entry.offset, blob) != entry.checksum:
            raise self._damaged(f"the checksum of {key} is wrong")
        return blob

    def chunks(self, key: str, size: int, fill: TensorFill) -> Iterator[memoryview]:
        """The pieces are verified only after the last one, so the caller must take them all before it uses any."""
        entry = self._entry(key, size)
        digest = new_digest()
        for chunk in self._file.read_chunks(entry.offset, size):
            digest.update(chunk)
            yield chunk
        if digest.hexdigest() != entry.checksum:
            raise self._damaged(f"the checksum of {key} is wrong")

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        shapes = gate_up.shape, down.shape
        count = gate_up.shape.groups
        table = self.expert_table(key, *shapes)
        blobs = self._allocate(gate_up.shape.bytes), self._allocate(down.shape.bytes)
        checksums = self._file.read_records(table.offsets, expert_records(blobs, shapes))
        for expert in range(count):
            if checksums[expert] != table.checksums[expert]:
                raise self._damaged(f"the checksum of expert {expert} of {key} is wrong")
        return blobs

    def expert_table(self, key: str, gate_up: MatrixShape, down: MatrixShape) -> ExpertTable:
        table = self.manifest.experts.get(key)
        if table is None or len(table.offsets) != gate_up.groups or table.record_size != record_size([gate_up, down]):
            raise self._damaged(f"the experts of {key} are not what its config.json calls for")
        return table

    def row_format(self, name: str, columns: int) -> RowFormat:
        if name not in self.manifest.row_types:
            raise self._damaged(f"{name} is not what its config.json calls for")
        return RowFormat(self.manifest.row_types[name], columns, has_checksums=True)

    def stored_rows(self, name: str, count: int, columns: int) -> StoredRows:
        """Each row is verified when it is read."""
        format = self.row_format(name, columns)
        entry = self._entry(name, format.packed_bytes(count))
        return StoredRows.in_packed_copy(self.blobs_path, entry.offset, count, format)

    def has_tensor(self, name: str) -> bool:
        return name in self.manifest.blobs

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return key not in self.manifest.float32

    def _entry(self, key: str, size: int) -> BlobEntry:
        entry = self.manifest.blobs.get(key)
        if entry is None or entry.size != size:
            raise self._damaged(f"{key} is not what its config.json calls for")
        return entry

    def _damaged(self, cause: str) -> LoadError:
        return DamagedCopyError(self._file.path, cause)


class BlobFile:
    """Reads ranges of a copy's packed.bin with several threads. It does not keep the file open between reads."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        with self._open() as file:
            found = os.fstat(file.fileno()).st_size
        if found != size:
            raise DamagedCopyError(path, f"it has {found:,} bytes, not {size:,}")

    def read_blob(self, offset: int, blob: Tensor) -> str:
        """Fills the blob, and returns its checksum."""
        buffer = blob.numpy().data
        with self._open() as file:
            if len(buffer) <= READ_BYTES:
                return checksum_of([self._read(file, offset, buffer)])

            def read_chunk(start: int) -> memoryview:
                return self._read(file, offset + start, buffer[start : start + READ_BYTES])

            with ThreadPoolExecutor(READ_THREADS) as threads:
                return checksum_of(threads.map(read_chunk, range(0, len(buffer), READ_BYTES)))

    def read_chunks(self, offset: int, size: int) -> Iterator[memoryview]:
        """Yields a range of the file in consecutive pieces, which share one buffer."""
        buffer = memoryview(bytearray(READ_BYTES))
        with self._open() as file:
            for start in range(0, size, READ_BYTES):
                yield self._read(file, offset + start, buffer[: size - start])

    def read_records(self, offsets: Sequence[int], records: Sequence[Sequence[memoryview]]) -> list[str]:
        """Fills each record's buffers from consecutive bytes at its offset, and returns the records' checksums."""

        def read_buffers(offset: int, buffers: Sequence[memoryview]) -> Iterator[memoryview]:
            for buffer in buffers:
                yield self._read(file, offset, buffer)
                offset += len(buffer)

        with self._open() as file, ThreadPoolExecutor(READ_THREADS) as threads:
            return list(threads.map(checksum_of, map(read_buffers, offsets, records)))

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb", buffering=0)
        except FileNotFoundError as error:
            raise DamagedCopyError(self.path, "it is missing") from error
        except OSError as error:
            raise LoadError(f"cannot read {self.path}: {error.strerror}") from error

    def _read(self, file: BinaryIO, offset: int, buffer: memoryview) -> memoryview:
        done = 0
        while done < len(buffer):
            try:
                count = os.preadv(file.fileno(), [buffer[done:]], offset + done)
            except OSError as error:
                raise DamagedCopyError(self.path, f"reading it failed: {error.strerror}") from error
            if not count:
                raise DamagedCopyError(self.path, "it was cut short while it was being read")
            done += count
        return buffer


def record_size(shapes: Sequence[MatrixShape]) -> int:
    return sum(shape.bytes // shape.groups for shape in shapes)


def expert_records(blobs: Sequence[Tensor], shapes: Sequence[MatrixShape]) -> list[list[memoryview]]:
    """For each expert, the parts of a layer's blobs that make up its record, in the record's order.

    In memory, a blob holds all experts' weights, then all their scales, then all their sums. A record holds one
    expert's matrices one after another, each laid out like a blob with a single group.
    """
    records: list[list[memoryview]] = [[] for _ in range(shapes[0].groups)]
    for blob, shape in zip(blobs, shapes, strict=True):
        matrix = Matrix.from_buffer(blob, shape)
        for array in (matrix.data, matrix.scales, matrix.sums):
            if array is not None:
                rows = array.view(blob.dtype).view(shape.groups, -1).numpy()
                for record, row in zip(records, rows, strict=True):
                    record.append(row.data)
    return records
