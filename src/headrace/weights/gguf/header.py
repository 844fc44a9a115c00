"""Parses the header of one GGUF file: its metadata, and the list of its tensors.

The gguf package's `GGUFReader` makes several NumPy arrays for each string, so a vocabulary of 150,000 tokens costs it
500 MB and many seconds, and it trusts every count. So this module parses the header itself, with the package's
constants. The layout is: magic, version, the counts of tensors and of keys, the keys, the tensors' descriptions,
padding, and the data.
"""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import xxhash
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFType, GGUFValueType, Keys

from headrace.core.errors import LoadError
from headrace.core.sizes import format_size, round_up
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufType, block_size
from headrace.weights.gguf.tensor import GgufTensor

MAGIC = b"GGUF"
LFS_POINTER = b"version https://git-lfs"
VERSIONS = (2, 3)  # They differ only in that version 3 may be big-endian.

# Real files stay far below these limits, which bound the time and memory that a corrupt header can cost.
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_ARRAY_VALUES = 1 << 22  # This counts the values of all arrays together.
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4

READ_BYTES = 1 << 18

# Each number type's code in the struct module.
_NUMBER_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")

# This adds the types that llama.cpp has dropped, and those that are newer than the gguf package.
_TYPE_NAMES = {type.value: type.name for type in GgufType} | {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
    42: "Q2_0",
    43: "F8_E4M3",
}
_NOT_MODELS = {GGUFType.ADAPTER: "a LoRA adapter", GGUFType.IMATRIX: "an importance matrix (imatrix)"}


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    checksum: str  # Of the header's bytes.


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            chunks = iter(partial(file.read, READ_BYTES), b"")
            return HeaderParser(path, chunks, os.fstat(file.fileno()).st_size).parse()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


def has_gguf_magic(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error


class HeaderParser:
    """Parses a file of `file_size` bytes. It takes only as many of the file's `chunks` as the header needs."""

    def __init__(self, path: Path, chunks: Iterator[bytes], file_size: int) -> None:
        self._path = path
        self._chunks = chunks
        self._file_size = file_size
        self._buffer = bytearray()  # The file's first bytes.
        self._position = 0
        self._num_array_values = 0

    def parse(self) -> Header:
        num_tensors, num_keys = self._preamble()
        metadata = {}
        for key, value in self._metadata(num_keys):
            if key in metadata:
                self._refuse(f"it has the key {key!r} twice")
            metadata[key] = value
        kind = _NOT_MODELS.get(str(metadata.get(Keys.General.TYPE)))
        if kind:
            raise LoadError(f"{self._path} is {kind}, not a model")

        tensors = [self._tensor() for _ in range(num_tensors)]
        alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self._refuse(f"{Keys.General.ALIGNMENT} is not a power of two")
        checksum = xxhash.xxh3_128_hexdigest(memoryview(self._buffer)[: self._position])
        return Header(metadata, self._place(tensors, alignment), checksum)

    def _preamble(self) -> tuple[int, int]:
        """Returns the numbers of tensors and of keys."""
        if self._file_size == 0:
            raise LoadError(f"{self._path} is empty; download it again")
        self._fill(min(self._file_size, len(LFS_POINTER)))
        if self._buffer.startswith(LFS_POINTER):
            raise LoadError(f"{self._path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if self._take(len(MAGIC)) != MAGIC:
            raise LoadError(f"{self._path} is not a GGUF file: it begins with {bytes(self._buffer[:16])!r}")
        version_bytes = self._take(4)
        version = int.from_bytes(version_bytes, "little")
        if int.from_bytes(version_bytes, "big") in VERSIONS:
            raise LoadError(f"{self._path} is a big-endian GGUF file, and Headrace reads little-endian ones")
        if version not in VERSIONS:
            raise LoadError(f"{self._path} has version {version} of the GGUF format, and Headrace reads 2 and 3")
        return self._count("tensors", MAX_TENSORS), self._count("keys", MAX_KEYS)

    def _metadata(self, num_keys: int) -> Iterator[tuple[str, Any]]:
        for _ in range(num_keys):
            key = self._name()
            value_type = self._value_type(key)
            if value_type is GGUFValueType.ARRAY:
                yield key, self._array(key)
            else:
                yield key, self._values(key, value_type, 1)[0]

    def _value_type(self, key: str) -> GGUFValueType:
        (number,) = self._numbers("I", 1)
        if number > max(GGUFValueType):
            self._refuse(f"the key {key!r} has the unknown value type {number}")
        return GGUFValueType(number)

    def _array(self, key: str) -> list[Any]:
        value_type = self._value_type(key)
        if value_type is GGUFValueType.ARRAY:
            self._refuse(f"the key {key!r} has nested arrays")  # llama.cpp refuses them too.
        count = self._count(f"values for the key {key!r}", MAX_ARRAY_VALUES - self._num_array_values)
        self._num_array_values += count
        return self._values(key, value_type, count)

    def _values(self, key: str, value_type: GGUFValueType, count: int) -> list[Any]:
        if value_type is GGUFValueType.STRING:
            # A damaged token must not pass for U+FFFD, which is a token too. The tokenizer refuses surrogates.
            return self._strings(count, "surrogateescape" if key.startswith("tokenizer.") else "replace")
        return self._numbers(_NUMBER_CODES[value_type], count)

    def _strings(self, count: int, errors: str) -> list[str]:
        """Nearly all of the time goes here, so the loop calls a method only when it reaches the end of the buffer."""
        buffer = self._buffer
        end = self._position
        strings = []
        for _ in range(count):
            start = end + _LENGTH.size
            if start > len(buffer):
                self._fill(start)
            end = start + _LENGTH.unpack_from(buffer, end)[0]
            if end > len(buffer):
                self._fill(end)
            strings.append(buffer[start:end].decode("utf-8", errors))
        self._position = end
        return strings

    def _tensor(self) -> GgufTensor:
        """Parses one description. Its offset still counts from the start of the data."""
        name = self._name()
        (num_dimensions,) = self._numbers("I", 1)
        if num_dimensions > MAX_DIMENSIONS:
            self._refuse(f"the tensor {name!r} has {num_dimensions:,} dimensions")
        shape = tuple(reversed(self._numbers("Q", num_dimensions))) or (1,)
        (type_number,) = self._numbers("I", 1)
        (offset,) = self._numbers("Q", 1)

        if type_number not in SUPPORTED_TYPES:
            type_name = _TYPE_NAMES.get(type_number, f"the unknown type {type_number}")
            raise LoadError(
                f"{self._path} stores {name!r} in {type_name}, which Headrace cannot run; it runs "
                + ", ".join(type.name for type in SUPPORTED_TYPES)
            )
        tensor = GgufTensor(self._path, name, GgufType(type_number), shape, offset)
        if 0 in shape or tensor.rows * tensor.columns >= 1 << 48:
            self._refuse(f"the tensor {name!r} has the impossible shape {list(shape)}")
        if tensor.columns % block_size(tensor.type):
            self._refuse(
                f"the rows of {name!r} have {tensor.columns:,} weights, which are not whole {tensor.type.name} blocks "
                f"of {block_size(tensor.type)}"
            )
        return tensor

    def _place(self, tensors: list[GgufTensor], alignment: int) -> dict[str, GgufTensor]:
        """Checks where the tensors lie, and returns them with offsets from the start of the file."""
        data_start = round_up(self._position, alignment)
        placed = {}
        for tensor in tensors:
            if tensor.name in placed:
                self._refuse(f"it has the tensor {tensor.name!r} twice")
            if tensor.offset % alignment:
                self._refuse(f"the tensor {tensor.name!r} is not aligned to {alignment} bytes")
            placed[tensor.name] = replace(tensor, offset=data_start + tensor.offset)

        in_order = sorted(placed.values(), key=lambda tensor: tensor.offset)
        for first, second in pairwise(in_order):
            if first.offset + first.size > second.offset:
                self._refuse(f"the tensors {first.name!r} and {second.name!r} overlap")
        end = in_order[-1].offset + in_order[-1].size if in_order else 0
        if end > self._file_size:
            raise LoadError(
                f"{self._path} is cut short: it has {self._file_size:,} bytes, and its tensors need {end:,}; "
                "download it again"
            )
        return placed

    def _name(self) -> str:
        return self._take(self._count("bytes for one name", MAX_NAME_BYTES)).decode("utf-8", "replace")

    def _count(self, what: str, limit: int) -> int:
        count: int = self._numbers("Q", 1)[0]
        if count > limit:
            self._refuse(f"its header claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _take(self, size: int) -> bytearray:
        start = self._position
        self._position += size
        self._fill(self._position)
        return self._buffer[start : self._position]

    def _fill(self, end: int) -> None:
        """Reads until the buffer has the file's first `end` bytes."""
        if end > MAX_HEADER_BYTES:
            self._refuse(f"its header claims to be longer than the limit of {format_size(MAX_HEADER_BYTES)}")
        while len(self._buffer) < end:
            chunk = next(self._chunks, None) if end <= self._file_size else None
            if chunk is None:
                raise LoadError(
                    f"{self._path} is cut short: its {self._file_size:,} bytes end within the header; download it again"
                )
            self._buffer += chunk

    def _refuse(self, cause: str) -> NoReturn:
        raise LoadError(f"{self._path} is not a valid GGUF file: {cause}")
