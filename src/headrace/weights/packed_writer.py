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
        offset = self._manifest.append(sum(map(len, buffers)), alignment)
        self._file.seek(offset)
        self._file.writelines(buffers)
        self._file.truncate(self._manifest.size)
        return offset


class Staging:
    """The hidden folder in which a copy is made. Whoever writes to it must hold the `writer_lock`."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.work = out.with_name(f".{out.name}.partial")
        self.new = self.work / "new"  # This folder becomes `out`.
        self.blobs = self.new / BLOBS_FILE
        self.journal = self.work / "journal.json"  # While this file exists, the work is kept for a run that resumes it.

    def clear(self) -> None:
        """Deletes what an earlier run left."""
        self.journal.unlink(missing_ok=True)
        for leftover in self.work.iterdir():
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()

    def check_space(self, copy_bytes: int, shard_bytes: int = 0) -> None:
        available = shutil.disk_usage(self.work).free + disk_bytes(self.work)
        if available < copy_bytes + shard_bytes:
            needed = format_size(copy_bytes)
            if shard_bytes:
                needed += f", and {format_size(shard_bytes)} more for shards while it is written"
            raise LoadError(f"the packed copy needs {needed}, and {self.out.parent} has {format_size(available)}")

    def create_blobs(self, size: int) -> None:
        """Creates a file of zeros, which on most file systems takes no space until it is written."""
        self.new.mkdir()
        with self.blobs.open("wb") as file:
            file.truncate(size)
        sync(self.new)

    def publish(self, source: Path, manifest: Manifest) -> None:
        """Adds the manifest and the small files of the folder `source`. `out` then appears by one rename."""
        sync(self.blobs)
        contents = {name: (source / name).read_bytes() for name in SMALL_FILES if (source / name).exists()}
        manifest.files = {name: checksum_of([contents[name]]) for name in CHECKSUMMED_FILES if name in contents}
        contents[MANIFEST_FILE] = manifest.serialize()
        for name, content in contents.items():
            with open_and_sync(self.new / name) as file:
                file.write(content)
        sync(self.new)
        old = self.work / "old"
        try:
            if self.out.exists():
                self.out.rename(old)
            self.new.rename(self.out)
            sync(self.out.parent)
        finally:
            if not self.out.exists() and old.exists():  # It was interrupted between the two renames.
                old.rename(self.out)
        self.journal.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(out: Path, wait: bool) -> Iterator[Staging]:
    """Takes the `writer_lock` for a new copy, and turns the file system's errors into a LoadError."""
    try:
        if holds_other_files(out):
            raise LoadError(f"{out} already holds something other than a packed copy; choose another place")
        with writer_lock(out, wait):
            yield Staging(out)
    except OSError as error:
        raise LoadError(f"cannot write the packed copy {out}: {error}") from error


@contextlib.contextmanager
def writer_lock(out: Path, wait: bool) -> Iterator[None]:
    """Keeps other processes from writing or removing `out`. If one is writing it, this waits or raises."""
    staging = Staging(out)
    descriptor = None
    while descriptor is None:
        descriptor = _lock_work_folder(staging, wait)
    try:
        yield
    finally:
        if not staging.journal.exists():
            shutil.rmtree(staging.work, ignore_errors=True)
        os.close(descriptor)


def _lock_work_folder(staging: Staging, wait: bool) -> int | None:
    """Returns the descriptor that holds the lock, or None if the last holder has removed the folder meanwhile."""
    staging.out.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):  # `exist_ok` would raise if the folder were removed at this moment.
        staging.work.mkdir()
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as on_failure:
        descriptor = os.open(staging.work, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        on_failure.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            if not wait:
                raise LoadError(f"another process is writing {staging.out}") from error
            log.info("Waiting for another process, which is writing %s", staging.out)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.path.samestat(staging.work.stat(), os.fstat(descriptor)):
            on_failure.pop_all()
            return descriptor
    return None


def holds_other_files(out: Path) -> bool:
    """Returns whether replacing `out` would lose anything but a packed copy."""
    names = set()
    with contextlib.suppress(FileNotFoundError):  # One listing decides, because another process may be renaming it.
        if out.is_file():
            return True
        names = {path.name for path in out.iterdir()}
    own_files = {MANIFEST_FILE, BLOBS_FILE, *SMALL_FILES} if MANIFEST_FILE in names else set()
    return not names <= own_files


def disk_bytes(folder: Path) -> int:
    """Returns the space that a folder's files take, which leaves out the parts of them that were never written."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # A writer may have deleted it since.
                total += 512 * Path(parent, name).lstat().st_blocks
    return total


@contextlib.contextmanager
def open_and_sync(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
    sync(path)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
