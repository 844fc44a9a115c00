"""A folder of checksummed files under a size limit, of which the least recently used go first."""

import contextlib
import logging
import os
import re
import struct
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import xxhash

from headrace.core.errors import LoadError
from headrace.core.sizes import round_up
from headrace.core.state import BlockKind

log = logging.getLogger(__name__)

VERSION = 1
HEADER = struct.Struct("<8sI16s")  # magic, version, the key that the file was written under
MAKERS = struct.Struct("<BB?")  # then the ranks that computed it: tensor and context sizes, and Layer Split
MAGIC = b"HEADRACE"
CHECKSUM_BYTES = 16  # ends the file: XXH3-128 of all before it
DISK_BLOCK = 4096
RETRY_SECONDS = 30  # after a write has failed
ABANDONED_SECONDS = 600  # a temporary file this old has no live writer
_NAME = re.compile(r"([0-9a-f]{32})-(\d+)-([0-9a-f]{32})\.(page|state)(\.\d+\.tmp)?")


class FileName(NamedTuple):
    parent: str  # the key of the page before
    tokens: int
    key: str
    kind: BlockKind

    def __str__(self) -> str:
        return f"{self.parent}-{self.tokens}-{self.key}.{self.kind}"


class CacheFiles:
    """No failure here is an error: a file that cannot be written or trusted is only a miss.

    Files appear by rename and are not synced. One that a crash tears fails its checksum.
    """

    def __init__(self, folder: Path, limit: int, makers: tuple[int, int, bool] = (1, 1, False)) -> None:
        self._folder = folder
        self.limit = limit
        self._makers = MAKERS.pack(*makers)
        self._makers_match: dict[FileName, bool] = {}  # For the files whose headers have been read.
        self._sizes: dict[FileName, int] = {}  # least recently used first
        self._under: dict[str, set[FileName]] = defaultdict(set)
        self.bytes, self._retry_at, self._touched_at = 0, 0.0, 0
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._scan()
        except OSError as error:
            raise LoadError(f"cannot use {folder} as --cache-dir: {error.strerror}") from error
        self._shrink(limit)

    def __contains__(self, name: FileName) -> bool:
        return name in self._sizes

    def is_from_these_ranks(self, name: FileName) -> bool:
        """Whether the file exists, and was computed by this layout of ranks. It reads each file's header once."""
        if name not in self._sizes:
            return False
        if name not in self._makers_match:
            try:
                with (self._folder / str(name)).open("rb", buffering=0) as file:
                    self._makers_match[name] = file.read(HEADER.size + MAKERS.size)[HEADER.size :] == self._makers
            except OSError:
                self._makers_match[name] = False
        return self._makers_match[name]

    def lengths_under(self, parent: str) -> set[int]:
        return {name.tokens for name in self._under.get(parent, ())}

    @staticmethod
    def size_of(payload: int) -> int:
        return round_up(HEADER.size + MAKERS.size + payload + CHECKSUM_BYTES, DISK_BLOCK)

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._retry_at

    def touch(self, name: FileName) -> None:
        """Makes a file the most recently used, or forgets it if someone has deleted it."""
        if name not in self._sizes:
            return
        self._sizes[name] = self._sizes.pop(name)
        # The order survives a restart in the files' times, and the system's own clock for those is too coarse.
        self._touched_at = max(time.time_ns(), self._touched_at + 1000)
        try:
            os.utime(self._folder / str(name), ns=(self._touched_at, self._touched_at))
        except FileNotFoundError:
            self._remove(name)
        except OSError:
            pass  # a read-only folder can still be read

    def write(self, name: FileName, payload: int, pieces: Iterable[memoryview]) -> bool:
        if self.is_resting:
            return False
        self._shrink(self.limit - self.size_of(payload))
        path, checksum = self._folder / str(name), xxhash.xxh3_128()
        temporary = path.with_name(f"{name}.{os.getpid()}.tmp")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open(temporary, "wb", opener=lambda file, flags: os.open(file, flags, 0o600)) as file:
                for piece in chain([memoryview(_header(name) + self._makers)], pieces):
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
        self._add(name, self.size_of(payload))
        return True

    def read(self, name: FileName, payload: int) -> memoryview | None:
        data = memoryview(bytearray(HEADER.size + MAKERS.size + payload))
        try:
            with (self._folder / str(name)).open("rb") as file:
                is_whole = file.readinto(data) == len(data)
                if data[: HEADER.size] != _header(name):
                    raise ValueError("it was not written under this name by this version")
                if not is_whole:
                    raise ValueError("it is cut short")
                if file.read(CHECKSUM_BYTES + 1) != xxhash.xxh3_128_digest(data):
                    raise ValueError("its checksum is wrong")
        except (OSError, ValueError) as error:
            log.warning("Dropping %s from the disk cache: %s", name, getattr(error, "strerror", error))
            self._remove(name)
            return None
        if data[HEADER.size : HEADER.size + MAKERS.size] != self._makers:
            self._forget(name)  # Another server has replaced the file since its header was read, and may still want it.
            return None
        return data[HEADER.size + MAKERS.size :]

    def _scan(self) -> None:
        found, strangers = [], 0
        for entry in os.scandir(self._folder):
            if not (parts := _NAME.fullmatch(entry.name)) or not entry.is_file(follow_symlinks=False):
                strangers += 1
                continue
            with contextlib.suppress(OSError):
                name, status = FileName(parts[1], int(parts[2]), parts[3], cast(BlockKind, parts[4])), entry.stat()
                if not parts[5]:
                    found.append((status.st_mtime_ns, name, status.st_size))
                elif status.st_mtime < time.time() - ABANDONED_SECONDS:
                    Path(entry.path).unlink()
        if strangers:
            log.warning("%s holds %d files that are not the cache's; they are left alone", self._folder, strangers)
        for _, name, size in sorted(found):
            self._add(name, round_up(size, DISK_BLOCK))

    def _add(self, name: FileName, size: int) -> None:
        self._sizes[name] = size
        self._under[name.parent].add(name)
        self.bytes += size

    def _remove(self, name: FileName) -> None:
        self._forget(name)
        with contextlib.suppress(OSError):
            (self._folder / str(name)).unlink()

    def _forget(self, name: FileName) -> None:
        self._makers_match.pop(name, None)
        if name in self._sizes:
            self.bytes -= self._sizes.pop(name)
            self._under[name.parent].remove(name)
            if not self._under[name.parent]:
                del self._under[name.parent]

    def _shrink(self, size: int) -> None:
        while self._sizes and self.bytes > size:
            self._remove(next(iter(self._sizes)))


def _header(name: FileName) -> bytes:
    return HEADER.pack(MAGIC, VERSION, bytes.fromhex(name.key))
