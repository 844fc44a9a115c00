"""Packed copies: weights stored as the kernels read them. docs/models.md describes the format."""

import contextlib
import fcntl
import mmap
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from headrace.core.errors import LoadError, describe
from headrace.core.files import read_json
from headrace.core.options import Dtype, Quantization
from headrace.core.sizes import format_size
from headrace.core.state import CACHE_LINE
from headrace.ops.memory import prefer_huge_pages, reserve
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.folder import SMALL_FILES
from headrace.weights.stores import Fill, Packer

VERSION = 1
MANIFEST_FILE, BLOBS_FILE = "packed.json", "packed.bin"


class Manifest(BaseModel):
    format: Literal["headrace-packed"] = "headrace-packed"
    version: int = VERSION
    quantization: Quantization
    dtype: Dtype
    tensor_parallel_size: PositiveInt = 1
    source: str  # the checkpoint's fingerprint
    size: NonNegativeInt = 0  # of BLOBS_FILE
    blobs: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = {}  # offset and size
    float32: list[str] = []  # keys that BF16 would not have held without loss


def is_packed(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).exists()


class PackedCopy:
    """A store that maps a packed copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        fields = read_json(folder / MANIFEST_FILE)
        if (version := fields.get("version")) != VERSION:
            raise LoadError(f"{folder} is a packed copy of version {version}, and this Headrace reads {VERSION}")
        try:
            self.manifest = Manifest.model_validate(fields)
            with (folder / BLOBS_FILE).open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) != self.manifest.size:
                    raise self._damaged(f"{BLOBS_FILE} has {size:,} bytes, not {self.manifest.size:,}")
                self._region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except ValidationError as error:
            raise self._damaged(describe(error)) from error
        except (OSError, ValueError) as error:
            raise self._damaged(str(error)) from error
        prefer_huge_pages(self._region)
        with warnings.catch_warnings(action="ignore"):  # that the buffer is read-only, as weights should be
            self._bytes = torch.frombuffer(self._region, dtype=torch.uint8)

    def blob(self, key: str, size: int, fill: Fill) -> Tensor:
        offset, stored = self.manifest.blobs.get(key, (0, None))
        if stored != size or offset % CACHE_LINE or offset + size > self.manifest.size:
            raise self._damaged(f"{key} is not what its config.json calls for")
        blob = self._bytes[offset : offset + size]
        blob.numpy()[:: mmap.PAGESIZE].max()  # touches every page, so that the first requests do not wait for the disk
        return blob

    def holds(self, name: str) -> bool:
        return name in self.manifest.blobs

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        return key not in self.manifest.float32

    def _damaged(self, cause: str) -> LoadError:
        return LoadError(f"the packed copy {self._folder} is damaged ({cause}); run `headrace quantize` again")


class PackedWriter:
    """A store that writes each blob to disk as it is made, so a model larger than memory can be packed."""

    def __init__(self, checkpoint: Checkpoint, manifest: Manifest, file: BinaryIO) -> None:
        self._packer, self._manifest, self._file = Packer(checkpoint, reserve), manifest, file

    def blob(self, key: str, size: int, fill: Fill) -> None:
        self._file.write(bytes(-self._file.tell() % CACHE_LINE))
        self._manifest.blobs[key] = self._file.tell(), size
        self._file.write(self._packer.blob(key, size, fill).numpy().data)
        self._manifest.size = self._file.tell()

    def holds(self, name: str) -> bool:
        return self._packer.holds(name)

    def fits_bfloat16(self, key: str, names: Sequence[str]) -> bool:
        if not (fits := self._packer.fits_bfloat16(key, names)):
            self._manifest.float32.append(key)
        return fits


@contextlib.contextmanager
def write_copy(
    source: Path, checkpoint: Checkpoint, manifest: Manifest, out: Path, size: int
) -> Iterator[PackedWriter]:
    """Gives the store to build the model with. `out` appears, by one rename, only once all of it is on disk."""
    try:
        own_files = {MANIFEST_FILE, BLOBS_FILE, *SMALL_FILES} if is_packed(out) else set()
        if out.exists() and (out.is_file() or any(path.name not in own_files for path in out.iterdir())):
            raise LoadError(f"{out} already holds something other than a packed copy; choose another place")
        with _staging(out) as staging:
            if (free := shutil.disk_usage(staging).free) < size:
                raise LoadError(f"the packed copy needs {format_size(size)}, and {out.parent} has {format_size(free)}")
            with _durable(staging / BLOBS_FILE) as file:
                yield PackedWriter(checkpoint, manifest, file)
            contents = {name: (source / name).read_bytes() for name in SMALL_FILES if (source / name).exists()}
            for name, content in (contents | {MANIFEST_FILE: manifest.model_dump_json().encode()}).items():
                with _durable(staging / name) as file:
                    file.write(content)
    except OSError as error:
        raise LoadError(f"cannot write the packed copy {out}: {error}") from error


@contextlib.contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """An empty folder that becomes `out` if all goes well. The next writer clears what a killed one left."""
    work = out.with_name(f".{out.name}.partial")
    work.mkdir(parents=True, exist_ok=True)
    with _opened(work) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise LoadError(f"another process is writing {out}") from error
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
            if not out.exists() and (work / "old").exists():  # interrupted between the two renames
                (work / "old").rename(out)
            shutil.rmtree(work, ignore_errors=True)


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
    _sync(path)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
