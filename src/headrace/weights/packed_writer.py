"""Writing a packed copy, so that an interrupted run leaves any older copy whole."""

import contextlib
import fcntl
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from headrace.core.errors import LoadError
from headrace.core.sizes import format_size
from headrace.core.state import CACHE_LINE
from headrace.weights.folder import SMALL_FILES
from headrace.weights.manifest import (
    BLOBS_FILE,
    CHECKSUMMED_FILES,
    MANIFEST_FILE,
    RECORD_ALIGNMENT,
    BlobEntry,
    ExpertTable,
    Manifest,
    checksum_of,
    is_packed,
)
from headrace.weights.packed import expert_records, record_size
from headrace.weights.stores import Fill, MatrixFill, WeightStore

log = logging.getLogger(__name__)


class PackedWriter(WeightStore):
    """A store that writes each of another store's blobs to disk as it is made, and keeps none in memory."""

    def __init__(self, origin: WeightStore, manifest: Manifest, file: BinaryIO) -> None:
        self._origin = origin
        self._manifest = manifest
        self._file = file

    def blob(self, key: str, size: int, fill: Fill) -> None:
        if key in self._manifest.blobs:  # Several layers may ask for the same tensor.
            return
        blob = self._origin.blob(key, size, fill)
        assert blob is not None
        buffers = [blob.numpy().data]
        self._manifest.blobs[key] = BlobEntry(self._append(buffers, CACHE_LINE), size, checksum_of(buffers))

    def experts(self, key: str, gate_up: MatrixFill, down: MatrixFill) -> tuple[None, None]:
        gate_up_blob, down_blob = self._origin.experts(key, gate_up, down)
        assert gate_up_blob is not None and down_blob is not None
        shapes = gate_up.shape, down.shape
        table = ExpertTable(record_size=record_size(shapes))
        for record in expert_records([gate_up_blob, down_blob], shapes):
            table.offsets.append(self._append(record, RECORD_ALIGNMENT))
            table.checksums.append(checksum_of(record))
        self._manifest.experts[key] = table
        return None, None

    def has_tensor(self, name: str) -> bool:
        return self._origin.has_tensor(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        fits = self._origin.fits_bfloat16(key, names)
        if not fits:
            self._manifest.float32.append(key)
        return fits

    def _append(self, buffers: Sequence[memoryview], alignment: int) -> int:
        """Writes the buffers, padded with zeros at both ends to multiples of `alignment`. Returns their offset."""
        self._file.write(bytes(-self._file.tell() % alignment))
        offset = self._file.tell()
        for buffer in buffers:
            self._file.write(buffer)
        self._file.write(bytes(-self._file.tell() % alignment))
        self._manifest.size = self._file.tell()
        return offset


@contextlib.contextmanager
def write_copy(source: Path, origin: WeightStore, manifest: Manifest, out: Path, size: int) -> Iterator[PackedWriter]:
    """Provides the store to build the model with. `out` appears, by one rename, only once all of it is on disk.

    The weights come from `origin`, and the small files from the folder `source`.
    """
    try:
        own_files = {MANIFEST_FILE, BLOBS_FILE, *SMALL_FILES} if is_packed(out) else set()
        if out.exists() and (out.is_file() or any(path.name not in own_files for path in out.iterdir())):
            raise LoadError(f"{out} already holds something other than a packed copy; choose another place")
        with _staging(out) as staging:
            free = shutil.disk_usage(staging).free
            if free < size:
                raise LoadError(f"the packed copy needs {format_size(size)}, and {out.parent} has {format_size(free)}")
            with _open_and_sync(staging / BLOBS_FILE) as file:
                yield PackedWriter(origin, manifest, file)
            contents = {name: (source / name).read_bytes() for name in SMALL_FILES if (source / name).exists()}
            manifest.files = {name: checksum_of([contents[name]]) for name in CHECKSUMMED_FILES if name in contents}
            contents[MANIFEST_FILE] = manifest.serialize()
            for name, content in contents.items():
                with _open_and_sync(staging / name) as file:
                    file.write(content)
    except OSError as error:
        raise LoadError(f"cannot write the packed copy {out}: {error}") from error


@contextlib.contextmanager
def writer_lock(out: Path, wait: bool) -> Iterator[None]:
    """Keeps other processes from writing `out`. If one is writing it, this waits or raises."""
    work = out.with_name(f".{out.name}.partial")
    while True:
        try:
            work.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LoadError(f"cannot write the packed copy {out}: {error}") from error
        with _open_descriptor(work) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                if not wait:
                    raise LoadError(f"another process is writing {out}") from error
                log.info("Waiting for another process, which is writing %s", out)
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not work.exists() or not os.path.samestat(work.stat(), os.fstat(lock)):
                continue  # The last holder removed the folder that was locked.
            try:
                yield
            finally:
                shutil.rmtree(work, ignore_errors=True)
            return


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """Provides an empty folder that becomes `out` if all goes well. It first clears what a killed writer left."""
    work = out.with_name(f".{out.name}.partial")
    try:
        for leftover in work.iterdir():
            shutil.rmtree(leftover)
        (work / "new").mkdir()
        yield work / "new"
        _sync(work / "new")
        if out.exists():
            out.rename(work / "old")
        (work / "new").rename(out)
        _sync(out.parent)
    finally:
        if not out.exists() and (work / "old").exists():  # It was interrupted between the two renames.
            (work / "old").rename(out)


@contextlib.contextmanager
def _open_and_sync(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
    _sync(path)


def _sync(path: Path) -> None:
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
