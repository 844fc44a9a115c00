"""Reads experts' records from a packed copy on a few threads, past the page cache, and verifies their checksums."""

import contextlib
import errno
import fcntl
import mmap
import os
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from headrace.core.errors import LoadError
from headrace.core.sizes import round_up
from headrace.weights.manifest import RECORD_ALIGNMENT, checksum_of

READ_THREADS = 4
# The threads share one record in chunks of this size. So records arrive one after another and not all at the end, and
# a prefetch that turns out wrong can be dropped half-way.
CHUNK_BYTES = 2 << 20
WRONG_CHECKSUM = "its checksum is wrong"


@dataclass(frozen=True, slots=True)
class Record:
    """Where one expert lies in the file."""

    offset: int
    size: int
    checksum: str

    @property
    def padded_size(self) -> int:
        return round_up(self.size, RECORD_ALIGNMENT)

    def matches(self, buffer: memoryview) -> bool:
        return checksum_of([buffer[: self.size]]) == self.checksum


@dataclass(eq=False, slots=True)
class Read:
    """One record on its way into `buffer`, which must be aligned to RECORD_ALIGNMENT and hold the padded record."""

    key: int
    record: Record
    buffer: memoryview
    error: str | None = None  # Why the buffer must not be used, once the read has finished.
    is_cancelled: bool = False
    bytes_started: int = 0
    chunks_in_flight: int = 0


class DirectFile:
    """A file that is read with O_DIRECT. Where that is missing, the system is asked not to cache what is read.

    It stays open, so a copy that is replaced or removed meanwhile goes on serving its own bytes.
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
        if hasattr(fcntl, "F_NOCACHE"):  # This is what macOS has in place of O_DIRECT.
            fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, 1)

    def read(self, offset: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            count = os.preadv(self._descriptor, [buffer[done:]], offset + done)
            done += count
            if not count or (self.is_direct and done % RECORD_ALIGNMENT):
                raise OSError(errno.EIO, "the file is cut short")
        if not self.is_direct and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, offset, len(buffer), os.POSIX_FADV_DONTNEED)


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

    def __init__(self, file: DirectFile) -> None:
        self.file = file
        self.finished: SimpleQueue[Read] = SimpleQueue()
        self.bytes_read = 0
        self._demanded: deque[Read] = deque()
        self._prefetches: deque[Read] = deque()
        self._has_work = threading.Condition()
        self._is_closed = False
        for _ in range(READ_THREADS):
            threading.Thread(target=self._run, name="headrace-expert-reader", daemon=True).start()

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
            record = read.record
            start = read.bytes_started
            end = min(start + CHUNK_BYTES, record.padded_size)
            read.bytes_started = end
            read.chunks_in_flight += 1
            if end == record.padded_size:
                queue.popleft()

        try:
            self.file.read(record.offset + start, read.buffer[start:end])
        except OSError as error:
            read.error = str(error.strerror)

        with self._has_work:
            self.bytes_read += end - start
            read.chunks_in_flight -= 1
            is_last = not read.chunks_in_flight and (read.is_cancelled or read.bytes_started == record.padded_size)
        if is_last:
            is_whole = not read.is_cancelled and not read.error
            if is_whole and not record.matches(read.buffer):
                read.error = WRONG_CHECKSUM
            self.finished.put(read)
        return True
