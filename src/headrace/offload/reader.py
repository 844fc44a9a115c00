"""Reads experts' records on a few threads, past the page cache, and verifies what it has read."""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from headrace.core.errors import LoadError
from headrace.weights.extents import Extent
from headrace.weights.manifest import RECORD_ALIGNMENT, DamagedCopyError, checksum_of

READ_THREADS = 4
# The threads share one record in chunks of this size. So records arrive one after another and not all at the end, and
# a prefetch that turns out wrong can be dropped half-way.
CHUNK_BYTES = 2 << 20
WRONG_CHECKSUM = "its checksum is wrong"
FILE_CHANGED = "the file has changed since the model was loaded; restart to use it"


class Chunk(NamedTuple):
    """One aligned read, which fills `buffer` from this offset of a file."""

    path: Path
    offset: int
    buffer: memoryview


@dataclass(frozen=True, slots=True)
class Record:
    """Where one expert lies on disk. In memory, it is the aligned reads that cover its extents, one after another.

    In a packed copy it is one aligned extent with a checksum. In a GGUF file it is three extents, and has none.
    """

    extents: tuple[Extent, ...]
    checksum: str | None = None

    @property
    def padded_size(self) -> int:
        return sum(extent.padded_size for extent in self.extents)

    def chunks(self, buffer: memoryview) -> Iterator[Chunk]:
        for extent in self.extents:
            first_offset = extent.offset - extent.leading_bytes
            for start in range(0, extent.padded_size, CHUNK_BYTES):
                end = min(start + CHUNK_BYTES, extent.padded_size)
                yield Chunk(extent.path, first_offset + start, buffer[start:end])
            buffer = buffer[extent.padded_size :]

    def matches(self, buffer: memoryview) -> bool:
        return checksum_of([buffer[: self.extents[0].size]]) == self.checksum


class ReadError(NamedTuple):
    path: Path
    cause: str

    def describe(self, expert_name: str) -> str:
        if self.cause == WRONG_CHECKSUM:
            return str(DamagedCopyError(self.path, f"{expert_name}: {self.cause}"))
        return f"cannot read {expert_name} from {self.path}: {self.cause}"


@dataclass(eq=False, slots=True)
class Read:
    """One record on its way into `buffer`, which must be aligned to RECORD_ALIGNMENT and hold the padded record."""

    key: int
    record: Record
    buffer: memoryview
    error: ReadError | None = None  # Why the buffer must not be used, once the read has finished.
    is_cancelled: bool = False
    unstarted_chunks: deque[Chunk] = field(init=False)
    chunks_in_flight: int = 0

    def __post_init__(self) -> None:
        self.unstarted_chunks = deque(self.record.chunks(self.buffer))


class DirectFile:
    """A file that is read with O_DIRECT. Where that is missing, the system is asked not to cache what is read.

    It stays open, so a file that is replaced or removed meanwhile goes on serving its own bytes.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            direct = _open_direct(path)
            self._descriptor = os.open(path, os.O_RDONLY) if direct is None else direct
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.is_direct = direct is not None
        self.version = self._current_version()
        if hasattr(fcntl, "F_NOCACHE"):  # This is what macOS has in place of O_DIRECT.
            fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, 1)

    def has_changed(self) -> bool:
        """Returns whether the file has been written to or truncated since it was opened.

        A write sets the modification time before it changes any byte. So if this is false after a read, the read gave
        the original bytes.
        """
        return self._current_version() != self.version

    def read(self, offset: int, buffer: memoryview) -> None:
        """The buffer may reach beyond the end of the file, since that need not be aligned."""
        _, file_size, _ = self.version
        wanted = min(len(buffer), max(1, file_size - offset))
        done = 0
        while done < wanted:
            count = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            done += count
            if not count or (self.is_direct and done < wanted and done % RECORD_ALIGNMENT):
                raise OSError(errno.EIO, "the file is cut short")
        if not self.is_direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, offset, len(buffer), os.POSIX_FADV_DONTNEED)

    def _current_version(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_ino, status.st_size, status.st_mtime_ns


def _open_direct(path: Path) -> int | None:
    """Returns None if the file system refuses O_DIRECT. Some refuse it only at the first read."""
    if not hasattr(os, "O_DIRECT"):
        return None
    with contextlib.ExitStack() as on_failure:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            on_failure.callback(os.close, descriptor)
            os.preadv(descriptor, [mmap.mmap(-1, RECORD_ALIGNMENT)], RECORD_ALIGNMENT)
        except OSError as error:
            if error.errno == errno.EINVAL:
                return None
            raise
        on_failure.pop_all()
    return descriptor


class RecordReader:
    """Runs reads in the order of their submission, and prefetches only while no other read waits.

    Every read that is submitted appears in `finished` exactly once, when no thread writes to its buffer any more.
    """

    def __init__(self) -> None:
        self.files: dict[Path, DirectFile] = {}
        self.finished: SimpleQueue[Read] = SimpleQueue()
        self.bytes_read = 0
        self._demanded: deque[Read] = deque()
        self._prefetches: deque[Read] = deque()
        self._has_work = threading.Condition()
        self._is_closed = False
        for _ in range(READ_THREADS):
            threading.Thread(target=self._run, name="headrace-expert-reader", daemon=True).start()

    def open_files(self, records: Iterable[Record]) -> None:
        """Call this before any of these records is read."""
        for path in dict.fromkeys(extent.path for record in records for extent in record.extents):
            if path not in self.files:
                self.files[path] = DirectFile(path)

    def submit(self, read: Read, is_prefetch: bool = False) -> None:
        with self._has_work:
            (self._prefetches if is_prefetch else self._demanded).append(read)
            self._has_work.notify_all()

    def promote(self, read: Read) -> None:
        """Turns a prefetch into a read that a step is waiting for."""
        with self._has_work:
            if read in self._prefetches:
                self._prefetches.remove(read)
                self._demanded.append(read)

    def cancel(self, read: Read) -> None:
        """Drops the chunks that have not started. If all have, the read finishes as usual."""
        with self._has_work:
            for queue in (self._demanded, self._prefetches):
                if read in queue:
                    queue.remove(read)
                    read.is_cancelled = True
                    if not read.chunks_in_flight:
                        self.finished.put(read)

    def read_now(self, read: Read) -> None:
        """Runs a read on the caller's thread. It does not appear in `finished` or in `bytes_read`."""
        for chunk in read.unstarted_chunks:
            self._read_chunk(read, chunk)
        self._verify(read)

    def close(self) -> None:
        with self._has_work:
            self._is_closed = True
            self._has_work.notify_all()

    def _run(self) -> None:
        while self._read_next_chunk():
            pass

    def _read_next_chunk(self) -> bool:
        """Returns False once the reader is closed."""
        with self._has_work:
            self._has_work.wait_for(lambda: self._demanded or self._prefetches or self._is_closed)
            if self._is_closed:
                return False
            queue = self._demanded or self._prefetches
            read = queue[0]
            chunk = read.unstarted_chunks.popleft()
            read.chunks_in_flight += 1
            if not read.unstarted_chunks:
                queue.popleft()

        self._read_chunk(read, chunk)

        with self._has_work:
            self.bytes_read += len(chunk.buffer)
            read.chunks_in_flight -= 1
            is_last = not read.chunks_in_flight and (read.is_cancelled or not read.unstarted_chunks)
        if is_last:
            self._verify(read)
            self.finished.put(read)
        return True

    def _read_chunk(self, read: Read, chunk: Chunk) -> None:
        file = self.files[chunk.path]
        try:
            file.read(chunk.offset, chunk.buffer)
            if read.record.checksum is None and file.has_changed():
                read.error = ReadError(chunk.path, FILE_CHANGED)
        except OSError as error:
            read.error = ReadError(chunk.path, str(error.strerror))

    def _verify(self, read: Read) -> None:
        record = read.record
        is_whole = not read.is_cancelled and not read.error
        if is_whole and record.checksum is not None and not record.matches(read.buffer):
            read.error = ReadError(record.extents[0].path, WRONG_CHECKSUM)
