"""Reads single rows of an embedding table that is too large for memory, straight from the files that hold it.

Reads go through the page cache, so the system keeps the rows of frequent n-grams in memory that nothing else needs.
"""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import LoadError
from headrace.ops.native.library import native_row_reader
from headrace.weights.stored_rows import StoredRows


class DiskRows:
    """A table whose rows are those of `shards`, one after another. Any thread may read it.

    The files stay open, so one that is replaced or removed meanwhile goes on serving its own bytes.
    """

    def __init__(self, name: str, shards: Sequence[StoredRows]) -> None:
        formats = {shard.format for shard in shards}
        if len(formats) > 1:
            types = sorted({each.type for each in formats})
            raise LoadError(f"the shards of {name} must all have one type, and they have {' and '.join(types)}")
        self._name = name
        self._format = shards[0].format
        self._files = {path: _OpenFile(path) for path in dict.fromkeys(shard.path for shard in shards)}
        self._read_rows = native_row_reader()
        # These have an entry for each shard.
        self._first_rows = np.cumsum([0, *(shard.count for shard in shards[:-1])])
        self._descriptors = np.array([self._files[shard.path].descriptor for shard in shards], np.int32)
        self._offsets = np.array([shard.offset for shard in shards], np.int64)
        self._scales = np.array([shard.scale for shard in shards], np.float32)

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Returns the values of these rows, [len(rows), columns]. It raises OSError if they cannot be trusted."""
        shards = np.searchsorted(self._first_rows, rows, side="right") - 1
        indices = rows - self._first_rows[shards]
        descriptors = self._descriptors[shards]
        offsets = self._offsets[shards] + indices * self._format.stride
        records = np.empty((len(rows), self._format.stride), np.uint8)
        error = self._read_rows(
            descriptors.ctypes.data, offsets.ctypes.data, len(rows), self._format.stride, records.ctypes.data
        )
        # A write sets the modification time before it changes any byte. So if the files are unchanged after the reads,
        # those gave the original bytes.
        used = set(descriptors.tolist())
        for path, file in self._files.items():
            if file.descriptor in used and file.has_changed():
                raise OSError(f"{path} has changed since the model was loaded; restart to use it")
        if error:
            raise OSError(f"cannot read a row of {self._name}: {os.strerror(error)}")
        scales = self._scales[shards]
        values = self._format.decode(records, scales)
        is_sound = self._format.matches_checksums(records, indices, scales) & np.isfinite(values).all(1)
        if not is_sound.all():
            first = int(is_sound.argmin())
            path = next(path for path, file in self._files.items() if file.descriptor == descriptors[first])
            raise OSError(f"{path} is damaged in row {rows[first]:,} of {self._name}")
        return values


class _OpenFile:
    def __init__(self, path: Path) -> None:
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        if hasattr(os, "posix_fadvise"):  # Without this, the system reads far more than a row.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self._version = self._current_version()

    def has_changed(self) -> bool:
        return self._current_version() != self._version

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns
