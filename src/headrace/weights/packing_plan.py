"""Plans a packed copy before any weight is read: where each matrix will lie, and which tensors it is made from.

With that plan, the matrices can be packed in any order, and a layer's experts one at a time.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import torch
from torch import Tensor

from headrace.core.state import CACHE_LINE
from headrace.ops.memory import reserve
from headrace.weights.checkpoint import Checkpoint, WeightSlice
from headrace.weights.manifest import RECORD_ALIGNMENT, BlobEntry, ExpertTable, Manifest, checksum_of
from headrace.weights.packed import READ_BYTES, record_size
from headrace.weights.stores import Fill, MatrixFill, PackingStore, TensorFill, WeightStore
from headrace.weights.weights import Weights


@dataclass(frozen=True)
class Piece:
    """A blob, or one of the two matrices in an expert's record."""

    offset: int
    size: int
    tensors: tuple[str, ...]  # The schema's names for the tensors that it is made from.
    make_fill: Callable[[], Fill]

    def write(self, file: BinaryIO, checkpoint: Checkpoint) -> None:
        fill = self.make_fill()
        file.seek(self.offset)
        if isinstance(fill, TensorFill):
            file.writelines(chunk.numpy().data for chunk in fill.chunks(checkpoint))
            return
        blob = reserve(self.size, huge=self.size > READ_BYTES)
        fill.write(blob, checkpoint)
        file.write(blob.numpy().data)


@dataclass(frozen=True)
class Entry:
    """Consecutive pieces that have one checksum: a blob, or an expert's record."""

    key: str
    pieces: tuple[Piece, ...]

    def read_checksum(self, file: BinaryIO) -> str:
        file.flush()
        end = self.pieces[-1].offset + self.pieces[-1].size
        starts = range(self.pieces[0].offset, end, READ_BYTES)
        return checksum_of(os.pread(file.fileno(), min(READ_BYTES, end - start), start) for start in starts)


@dataclass(frozen=True)
class _GroupedFill(MatrixFill):
    group_tensors: list[tuple[str, ...]]
    make_group_fill: Callable[[int], MatrixFill]  # Returns the fill of one group alone.


class PlanningWeights(Weights):
    """Tells a `PackingPlan` which tensors each group of a matrix is made from, and how to pack that group alone."""

    def _matrix_fill(self, key: str, groups: Sequence[Sequence[str | WeightSlice]], **options: bool) -> MatrixFill:
        make_fill = super()._matrix_fill
        fill = make_fill(key, groups, **options)
        tensors = [tuple(self.resolve(weight_slice).name for weight_slice in group) for group in groups]
        return _GroupedFill(fill.shape, fill.write, tensors, lambda index: make_fill(key, [groups[index]], **options))


class PackingPlan(WeightStore):
    """A store that lays out the blobs it is asked for. The model must be built with `PlanningWeights`.

    It asks the checkpoint only for names and types, so the shards need not be on this disk.
    """

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        self._origin = PackingStore(checkpoint, reserve)
        self._fits_bfloat16: dict[str, bool] = {}
        self.manifest = manifest  # It has no checksums until `set_checksums` is called.
        self.entries: list[Entry] = []

    def blob(self, key: str, size: int, fill: Fill) -> None:
        if key in self.manifest.blobs:  # Several layers may ask for the same tensor.
            return
        if isinstance(fill, _GroupedFill):
            tensors = tuple(name for group in fill.group_tensors for name in group)
        else:
            tensors = (key.rpartition("/")[2],)  # A plain tensor's key is its name, after the rank.
        offset = self.manifest.append(size, CACHE_LINE)
        self.manifest.blobs[key] = BlobEntry(offset, size, checksum="")
        self.entries.append(Entry(key, (Piece(offset, size, tensors, lambda: fill),)))

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[None, None]:
        assert isinstance(gate_up, _GroupedFill) and isinstance(down, _GroupedFill)
        table = ExpertTable(record_size=record_size([gate_up.shape, down.shape]))
        for expert in range(gate_up.shape.groups):
            offset = self.manifest.append(table.record_size, RECORD_ALIGNMENT)
            table.offsets.append(offset)
            pieces = []
            for fill in (gate_up, down):
                size = record_size([fill.shape])
                pieces.append(Piece(offset, size, fill.group_tensors[expert], partial(fill.make_group_fill, expert)))
                offset += size
            self.entries.append(Entry(key, tuple(pieces)))
        self.manifest.experts[key] = table
        return None, None

    def stored_rows(self, name: str, count: int, columns: int) -> None:
        def read(checkpoint: Checkpoint) -> Iterator[Tensor]:
            return map(torch.from_numpy, checkpoint.stored_rows(name).packed_chunks())

        format = self._origin.row_format(name, columns)
        self.manifest.row_types[name] = format.type
        self.blob(name, format.packed_bytes(count), TensorFill(torch.uint8, read))

    def has_tensor(self, name: str) -> bool:
        return self._origin.has_tensor(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        """The answer for a whole matrix is kept, because it holds for each of its groups too."""
        if key not in self._fits_bfloat16:
            self._fits_bfloat16[key] = self._origin.fits_bfloat16(key, names)
            if not self._fits_bfloat16[key]:
                self.manifest.float32.append(key)
        return self._fits_bfloat16[key]

    def write_all(self, file: BinaryIO, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
        """Packs a checkpoint that is all on this disk, and completes the manifest's checksums."""
        checksums = []
        for entry in self.entries:
            for piece in entry.pieces:
                piece.write(file, checkpoint)
                advance(piece.size)
            checksums.append(entry.read_checksum(file))
        self.set_checksums(checksums)

    def set_checksums(self, checksums: Sequence[str]) -> None:
        """Takes a checksum for each of `entries`."""
        for entry, checksum in zip(self.entries, checksums, strict=True):
            if entry.key in self.manifest.experts:
                self.manifest.experts[entry.key].checksums.append(checksum)
            else:
                self.manifest.blobs[entry.key] = self.manifest.blobs[entry.key]._replace(checksum=checksum)
