"""A folder of checksummed files under a size limit. The least recently used files are evicted first."""

import contextlib
import logging
import os
import re
import struct
import time
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import xxhash

from headrace.core.errors import LoadError
from headrace.core.sizes import round_up
from headrace.core.state import BlockKind

log = logging.getLogger(__name__)

VERSION = 1
MAGIC = b"HEADRACE"
HEADER = struct.Struct("<8sI16s")  # The magic, the version, and the key that the file was written under.
# This follows the header: the tensor size, the context size and the Layer Split setting that computed the state.
RANK_LAYOUT = struct.Struct("<BB?")
CHECKSUM_BYTES = 16  # A file ends with the XXH3-128 of all its other bytes.
FILE_SYSTEM_BLOCK_BYTES = 4096
RETRY_SECONDS = 30  # After a write has failed, nothing is written for this long.
ABANDONED_SECONDS = 600  # A temporary file this old has no live writer.
_FILE_NAME = re.compile(r"([0-9a-f]{32})-(\d+)-([0-9a-f]{32})\.(page|state)(\.\d+\.tmp)?")


class FileName(NamedTuple):
    parent: str  # The key of the previous page.
    tokens: int  # How many tokens the page holds.
    key: str
    kind: BlockKind

    def __str__(self) -> str:
        return f"{self.parent}-{self.tokens}-{self.key}.{self.kind}"


class CacheFiles:
    """No failure here is an error: a file that cannot be written or trusted is only a cache miss.

    Files appear by rename and are not synced, so one that a crash tears fails its checksum. Only one thread may read,
    write and touch files. Other threads may look names up meanwhile.
    """

    def __init__(self, folder: Path, limit: int, rank_layout: tuple[int, int, bool] = (1, 1, False)) -> None:
        self.limit = limit
        self.bytes = 0
        self._folder = folder
        self._rank_layout = RANK_LAYOUT.pack(*rank_layout)
        self._has_own_rank_layout: dict[FileName, bool] = {}  # For the files whose headers have been read.
        self._sizes: OrderedDict[FileName, int] = OrderedDict()  # The least recently used come first.
        self._children: dict[str, set[FileName]] = defaultdict(set)  # By the key of their parent page.
        self._retry_at = 0.0
        self._last_touch_ns = 0
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._scan()
        except OSError as error:
            raise LoadError(f"cannot use {folder} as --cache-dir: {error.strerror}") from error
        self._evict_down_to(limit)

    def __contains__(self, name: FileName) -> bool:
        return name in self._sizes

    def is_from_these_ranks(self, name: FileName) -> bool:
        """Whether the file exists, and was computed by this layout of ranks. It reads each file's header once."""
        if name not in self._sizes:
            return False
        matches = self._has_own_rank_layout.get(name)
        if matches is None:
            try:
                with (self._folder / str(name)).open("rb", buffering=0) as file:
                    matches = file.read(HEADER.size + RANK_LAYOUT.size)[HEADER.size :] == self._rank_layout
            except OSError:
                matches = False
            self._has_own_rank_layout[name] = matches
        return matches

    def lengths_under(self, parent: str) -> set[int]:
        """The numbers of tokens of the pages that follow the page with this key."""
        names = list(self._children.get(parent, ()))  # The copy is atomic, and the I/O thread may change the set.
        return {name.tokens for name in names}

    @staticmethod
    def size_on_disk(payload_bytes: int) -> int:
        return round_up(HEADER.size + RANK_LAYOUT.size + payload_bytes + CHECKSUM_BYTES, FILE_SYSTEM_BLOCK_BYTES)

    @property
    def is_backing_off(self) -> bool:
        """Whether a write has failed so recently that no other is tried yet."""
        return time.monotonic() < self._retry_at

    def touch(self, name: FileName) -> None:
        """Makes a file the most recently used, or forgets it if someone has deleted it."""
        if name not in self._sizes:
            return
        self._sizes.move_to_end(name)
        # The order survives a restart in the files' times, and the system's own clock for those is too coarse.
        self._last_touch_ns = max(time.time_ns(), self._last_touch_ns + 1000)
        try:
            os.utime(self._folder / str(name), ns=(self._last_touch_ns, self._last_touch_ns))
        except FileNotFoundError:
            self._delete(name)
        except OSError:
            pass  # A read-only folder can still be read.

    def write(self, name: FileName, payload: bytes | memoryview) -> bool:
        if self.is_backing_off:
            return False
        size = self.size_on_disk(len(payload))
        self._evict_down_to(self.limit - size)
        path = self._folder / str(name)
        temporary = path.with_name(f"{name}.{os.getpid()}.tmp")
        checksum = xxhash.xxh3_128()
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(temporary, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                for piece in (_header(name) + self._rank_layout, payload):
                    file.write(piece)
                    checksum.update(piece)
                file.write(checksum.digest())
            temporary.rename(path)
        except OSError as error:
            log.warning("Cannot write to the disk cache (%s); trying again in %d s", error.strerror, RETRY_SECONDS)
            self._retry_at = time.monotonic() + RETRY_SECONDS
            with contextlib.suppress(OSError):
                temporary.unlink()
            return False
        self._add(name, size)
        return True

    def read(self, name: FileName, payload_bytes: int) -> memoryview | None:
        """Returns the payload, or None after it has dropped a file that is missing or damaged."""
        if name not in self._sizes:
            return None  # It was evicted after it was looked up.
        start = HEADER.size + RANK_LAYOUT.size
        data = np.empty(start + payload_bytes, np.uint8).data  # Zeroing a large buffer would hold the GIL.
        checksum = xxhash.xxh3_128()
        try:
            with (self._folder / str(name)).open("rb") as file:
                num_read = file.readinto(data)
                if num_read < HEADER.size or data[: HEADER.size] != _header(name):
                    raise ValueError("it was not written under this name by this version")
                if num_read < len(data):
                    raise ValueError("it is cut short")
                checksum.update(data)
                if file.read(CHECKSUM_BYTES + 1) != checksum.digest():
                    raise ValueError("its checksum is wrong")
        except (OSError, ValueError) as error:
            log.warning("Dropping %s from the disk cache: %s", name, getattr(error, "strerror", error))
            self._delete(name)
            return None
        if data[HEADER.size : start] != self._rank_layout:
            self._forget(name)  # Another server has replaced the file since its header was read, and may still want it.
            return None
        return data[start:]

    def _scan(self) -> None:
        found = []
        num_foreign = 0
        for entry in os.scandir(self._folder):
            match = _FILE_NAME.fullmatch(entry.name)
            if not match or not entry.is_file(follow_symlinks=False):
                num_foreign += 1
                continue
            parent, tokens, key, kind, temporary_suffix = match.groups()
            with contextlib.suppress(OSError):
                status = entry.stat()
                if not temporary_suffix:
                    name = FileName(parent, int(tokens), key, cast(BlockKind, kind))
                    found.append((status.st_mtime_ns, name, status.st_size))
                elif status.st_mtime < time.time() - ABANDONED_SECONDS:
                    Path(entry.path).unlink()
        if num_foreign:
            log.warning("%s holds %d files that are not the cache's; they are left alone", self._folder, num_foreign)
        for _, name, size in sorted(found):
            self._add(name, round_up(size, FILE_SYSTEM_BLOCK_BYTES))

    def _add(self, name: FileName, size: int) -> None:
        self._sizes[name] = size
        self._children[name.parent].add(name)
        self.bytes += size

    def _delete(self, name: FileName) -> None:
        self._forget(name)
        with contextlib.suppress(OSError):
            (self._folder / str(name)).unlink()

    def _forget(self, name: FileName) -> None:
        self._has_own_rank_layout.pop(name, None)
        if name in self._sizes:
            self.bytes -= self._sizes.pop(name)
            self._children[name.parent].remove(name)
            if not self._children[name.parent]:
                del self._children[name.parent]

    def _evict_down_to(self, size: int) -> None:
        while self._sizes and self.bytes > size:
            self._delete(next(iter(self._sizes)))


def _header(name: FileName) -> bytes:
    return HEADER.pack(MAGIC, VERSION, bytes.fromhex(name.key))
