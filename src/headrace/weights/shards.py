"""Reads safetensors files a few rows at a time.

The safetensors library either maps a whole shard or reads a whole tensor. Both would add gigabytes to the peak
memory of loading, so this reads byte ranges itself.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MAX_HEADER_BYTES = 100_000_000  # This is the safetensors format's own limit.
DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, which takes `size` bytes from `offset` on."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def read(self, first: int = 0, count: int | None = None) -> Tensor:
        """Reads `count` elements from `first` on, or all the rest, as a flat tensor."""
        if count is None:
            count = math.prod(self.shape) - first
        out = torch.empty(count, dtype=DTYPES[self.dtype])
        buffer = out.view(torch.uint8).numpy().data
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first * out.itemsize)
                if file.readinto(buffer) != len(buffer):
                    raise LoadError(f"{self.path} was cut short while it was being read")
        except OSError as error:
            raise LoadError(f"cannot read {self.path}: {error.strerror}") from error
        return out


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(_is_file_name(name) for name in weight_map.values()):
        raise LoadError(f"{folder / INDEX_FILE} must have a weight_map from tensors to files in the same folder")
    return sorted(set(weight_map.values()))


def list_tensors(paths: list[Path]) -> dict[str, StoredTensor]:
    return merge_headers(map(read_header, paths))


def merge_headers(headers: Iterable[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for header in headers:
        for name, tensor in header.items():
            if name in tensors:
                raise LoadError(f"{name} is in both {tensors[name].path.name} and {tensor.path.name}")
            tensors[name] = tensor
    return tensors


def fingerprint(paths: list[Path]) -> str:
    """Returns a hash of every byte of these files."""
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 20))
    for path in paths:
        try:
            with path.open("rb", buffering=0) as file:
                while size := file.readinto(buffer):
                    digest.update(buffer[:size])
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()


def file_versions(paths: list[Path]) -> list[tuple[int, int, int]]:
    """Returns a value that changes whenever one of these files is written to or replaced."""
    try:
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from error


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def read_header(path: Path) -> dict[str, StoredTensor]:
    """A safetensors file has 8 bytes that give the header's length, then the header in JSON, and then the data."""
    try:
        file_size = path.stat().st_size
        with path.open("rb") as file:
            first_bytes = file.read(8)
            if first_bytes == b"version ":
                raise LoadError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
            header_size = int.from_bytes(first_bytes, "little")
            if header_size > min(MAX_HEADER_BYTES, file_size - 8):
                raise ValueError("its header is longer than the file")
            header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            start, end = map(int, entry["data_offsets"])
            shape = tuple(map(int, entry["shape"]))
            dtype = DTYPES.get(entry["dtype"])
            if not 0 <= start <= end or (dtype and end - start != math.prod(shape) * dtype.itemsize):
                raise ValueError(f"the size of {name} does not match its shape")
            if 8 + header_size + end > file_size:
                raise LoadError(f"{path} is cut short: {name} ends past its {file_size:,} bytes; download it again")
            tensors[name] = StoredTensor(path, entry["dtype"], shape, offset=8 + header_size + start, size=end - start)
    except FileNotFoundError as error:
        raise LoadError(f"{path} is missing; Headrace reads weights in the safetensors format") from error
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise LoadError(f"{path} is not a valid safetensors file: {error}") from error
    return tensors
