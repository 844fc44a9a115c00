"""Packed copies of version 1, which have no checksums and keep a layer's experts in two ordinary blobs.

The first start inspects such a copy as closely as it can. It saves checksums of what it found beside the hub's cache,
and leaves the copy as it is. From then on the copy is read and verified like one of the current version.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, ValidationError
from torch import Tensor

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.files import read_json
from headrace.core.state import CACHE_LINE, Format
from headrace.ops.matrix import STRIP, Matrix, MatrixShape, hadamard_size
from headrace.ops.memory import reserve
from headrace.weights.folder import assets_folder, save_asset
from headrace.weights.manifest import (
    BLOBS_FILE,
    MANIFEST_FILE,
    BlobEntry,
    DamagedCopyError,
    Manifest,
    ManifestHeader,
    checksum_of,
)
from headrace.weights.packed import BlobFile, PackedCopy
from headrace.weights.stores import Fill, MatrixFill, WeightStore

log = logging.getLogger(__name__)

CHECKED_BYTES = 1 << 20  # Weights are checked in slices of about this size, which bounds the memory that it takes.
EXPONENT_MASK = 0x7F80


class ManifestV1(ManifestHeader):
    blobs: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = {}  # Each blob's offset and size.

    @staticmethod
    def parse(fields: dict[str, Any], path: Path) -> "ManifestV1":
        try:
            return ManifestV1.model_validate(fields)
        except ValidationError as error:
            raise DamagedCopyError(path, describe_validation_error(error)) from error


class PackedCopyV1(PackedCopy):
    """Reads a version 1 copy, and verifies it against the checksums that an `InspectingStore` recorded."""

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[Tensor | None, Tensor | None]:
        return WeightStore.experts(self, key, gate_up, down)

    def _damaged(self, cause: str) -> LoadError:
        record_damage(self.manifest)
        return super()._damaged(cause)


class InspectingStore(WeightStore):
    """A store that checks each blob of a version 1 copy, and takes its checksum.

    Given a `source` of the checkpoint's blobs, it compares every byte. Without one, it can check only that sums match
    their weights and that floats are finite. It keeps no blob, so it can check a model that is larger than memory.
    """

    def __init__(self, folder: Path, manifest: ManifestV1, source: WeightStore | None) -> None:
        self._folder = folder
        self._manifest = manifest
        self._source = source
        self._entries: dict[str, BlobEntry] = {}
        self.fault: DamagedCopyError | None = None  # The first damage that was found.
        self._file: BlobFile | None = None
        try:
            self._file = BlobFile(folder / BLOBS_FILE, manifest.size)
        except DamagedCopyError as error:
            self._report_damage(error)
        if not _blobs_are_disjoint(manifest):
            self._file = None
            self._report_damage(DamagedCopyError(folder / MANIFEST_FILE, "its blobs overlap or are misaligned"))

    def blob(self, key: str, size: int, fill: Fill) -> None:
        self._inspect(key, size, fill, self._source.blob(key, size, fill) if self._source else None)

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[None, None]:
        expected = self._source.experts(key, gate_up, down) if self._source else (None, None)
        self._inspect(f"{key}.gate_up", gate_up.shape.bytes, gate_up, expected[0])
        self._inspect(f"{key}.down", down.shape.bytes, down, expected[1])
        return None, None

    def has_tensor(self, name: str) -> bool:
        return self._source.has_tensor(name) if self._source else name in self._manifest.blobs

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return self._source.fits_bfloat16(key, names) if self._source else key not in self._manifest.float32

    def finish(self) -> Manifest:
        """Call this once the whole model has been built. It raises `fault`, or returns a manifest with checksums."""
        unread = self._manifest.blobs.keys() - self._entries.keys()
        if unread:
            cause = f"its config.json does not call for {min(unread)}"
            self.fault = self.fault or DamagedCopyError(self._folder / MANIFEST_FILE, cause)
        if self.fault:
            raise self.fault
        manifest = Manifest(**self._manifest.model_dump(exclude={"blobs"}), blobs=self._entries)
        if not self._source:
            manifest.unverified = checksum_of(entry.checksum.encode() for entry in self._entries.values())
        return manifest

    def _inspect(self, key: str, size: int, fill: Fill, expected: Tensor | None) -> None:
        stored = self._read(key, size)
        if stored is None:
            return
        if expected is None:
            if not _is_consistent(stored, fill):
                self._report_damaged_blob(key, f"{key} fails its sums, or holds values that are not finite")
        elif checksum_of([expected.numpy().data]) != self._entries[key].checksum:
            self._report_damaged_blob(key, f"{key} differs from the checkpoint")

    def _read(self, key: str, size: int) -> Tensor | None:
        if not self._file:
            return None
        offset, stored_size = self._manifest.blobs.get(key, (0, None))
        if stored_size != size:
            self._report_damaged_blob(key, f"{key} is not what its config.json calls for")
            return None
        blob = reserve(size, huge=size > CHECKED_BYTES)
        try:
            self._entries[key] = BlobEntry(offset, size, self._file.read_blob(offset, blob))
        except DamagedCopyError as error:
            self._report_damage(error)
            return None
        return blob

    def _report_damaged_blob(self, key: str, cause: str) -> None:
        # Version 1 packed the embedding as the head of a tied model that had its own. No state depends on the head.
        is_head = key.rpartition("/")[2] == "head"
        self._report_damage(DamagedCopyError(self._folder / BLOBS_FILE, cause), taints_state=not is_head)

    def _report_damage(self, fault: DamagedCopyError, taints_state: bool = True) -> None:
        """With a source, the inspection goes on after damage, since later damage may taint cached state."""
        self.fault = self.fault or fault
        if taints_state:
            record_damage(self._manifest)
        if not self._source:
            raise fault


def open_copy(
    folder: Path,
    manifest: ManifestV1,
    source: Callable[[], WeightStore] | None,
    build: Callable[[WeightStore], None],
    allocate: Callable[[int], Tensor],
) -> PackedCopy:
    """Opens a version 1 copy, and inspects it unless an earlier start has.

    `source` makes a store that packs the checkpoint, if that is on this disk. `build` asks a store for all the weights
    of every rank.
    """
    status = (folder / MANIFEST_FILE).stat()
    name = checksum_of([os.fsencode(folder.resolve()), f"{status.st_mtime_ns} {manifest.model_dump_json()}".encode()])
    path = assets_folder("checksums") / f"{name}.json"
    checked = None
    with contextlib.suppress(LoadError):
        checked = Manifest.parse(read_json(path), path)
    if checked is None or (checked.unverified and source):
        log.info("%s is a packed copy of version 1, which has no checksums. It is inspected once.", folder)
        inspector = InspectingStore(folder, manifest, source() if source else None)
        build(inspector)
        checked = inspector.finish()
        save_asset(path, checked.serialize())
    return PackedCopyV1(folder, checked, allocate)


def record_damage(header: ManifestHeader) -> None:
    """Leaves a marker file, so that the first release's disk caches for these weights are no longer trusted.

    That release ran damaged copies, and filed their state as if the weights had been sound.
    """
    if not was_damaged(header.recipe):
        save_asset(_damage_marker(header.recipe), b"")


def was_damaged(recipe: tuple[str, str, str, int]) -> bool:
    """Returns whether a version 1 copy with this `ManifestHeader.recipe` was ever found to be damaged."""
    return os.path.exists(_damage_marker(recipe))  # noqa: PTH110  # Path.exists raises if the folder is forbidden.


def _damage_marker(recipe: tuple[str, str, str, int]) -> Path:
    return assets_folder("damaged") / checksum_of([repr(recipe).encode()])


def _blobs_are_disjoint(manifest: ManifestV1) -> bool:
    end = 0
    for offset, size in sorted(manifest.blobs.values()):
        if offset < end or offset % CACHE_LINE:
            return False
        end = offset + size
    return end == manifest.size


def _is_consistent(blob: Tensor, fill: Fill) -> bool:
    """Returns whether all the blob's floats are finite, and its integer weights add up to their stored sums."""
    if not isinstance(fill, MatrixFill):
        return _is_finite(blob.view(fill.dtype))
    matrix = Matrix.from_buffer(blob, fill.shape)
    if matrix.scales is None or matrix.sums is None:
        return _is_finite(matrix.data.flatten())
    if not _is_finite(matrix.scales.flatten()) or matrix.scales.min() < 0:
        return False
    strips = matrix.data.flatten(0, 1).numpy()
    stored_sums = matrix.sums.view(-1, STRIP).numpy()
    step = max(1, CHECKED_BYTES // (STRIP * fill.shape.row_bytes))
    for first in range(0, len(strips), step):
        sums = _channel_sums(strips[first : first + step], fill.shape)
        if not np.array_equal(sums, stored_sums[first : first + step]):
            return False
    return True


def _is_finite(values: Tensor) -> bool:
    """Infinity and NaN have every bit of the exponent set. In BF16 and float32, that lies in the upper 16 bits."""
    halves = values.view(torch.int16).numpy().reshape(len(values), -1)[:, -1]
    for first in range(0, len(halves), CHECKED_BYTES):
        if (halves[first : first + CHECKED_BYTES] & EXPONENT_MASK).max() == EXPONENT_MASK:
            return False
    return True


def _channel_sums(strips: NDArray[np.int8], shape: MatrixShape) -> NDArray[np.int32]:
    """Maps packed weights, [strips, lines, 16 channels, 4 bytes], to each channel's sum as INT8, [strips, 16]."""
    if shape.storage is not Format.INT4:
        return np.asarray(strips.sum(1, dtype=np.int32).sum(2, dtype=np.int32))
    group_size = hadamard_size(shape.columns)
    groups = shape.columns // group_size
    code_lines = shape.columns // 8
    codes = strips[:, :code_lines].view(np.uint8)
    pair_sums = ((codes & 15) + (codes >> 4)).reshape(len(strips), groups, -1, STRIP, 4)
    code_sums = pair_sums.sum(2, dtype=np.uint8).sum(3, dtype=np.int32)  # At most 8 lines of 30 fit in a byte.
    # Each word after the codes holds the scale and the zero point of two groups.
    words = strips[:, code_lines:].astype(np.int32).reshape(len(strips), -1, STRIP, 2, 2)
    parameters = words.swapaxes(2, 3).reshape(len(strips), -1, STRIP, 2)[:, :groups]
    group_sums = code_sums * parameters[..., 0] + group_size * parameters[..., 1]
    return np.asarray(group_sums.sum(1, dtype=np.int32))
