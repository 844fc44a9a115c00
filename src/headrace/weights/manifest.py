"""The manifest of a packed copy: where each weight lies, and its checksum. docs/formats.md describes the format."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError, model_validator

from headrace.core.errors import LoadError, describe_validation_error
from headrace.core.options import Dtype, Quantization
from headrace.core.sizes import round_up

VERSION = 2
MANIFEST_FILE = "packed.json"
BLOBS_FILE = "packed.bin"
RECORD_ALIGNMENT = 4096  # O_DIRECT needs offsets and lengths that are whole disk blocks.
# Users may edit the other small files, which hold the chat template and the sampling defaults.
CHECKSUMMED_FILES = (
    "config.json",
    "tokenizer.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


class DamagedCopyError(LoadError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"{path} is damaged ({cause}); restore it from a backup, or run `headrace quantize SOURCE -o "
            f"{path.parent}` with the checkpoint and the flags that made this copy"
        )


class BlobEntry(NamedTuple):
    offset: NonNegativeInt
    size: NonNegativeInt
    checksum: str


class ExpertTable(BaseModel):
    """Locates the records of one layer's experts on one rank. Flat lists keep a large manifest quick to parse."""

    record_size: PositiveInt  # In bytes, without the padding up to RECORD_ALIGNMENT.
    offsets: list[NonNegativeInt] = []
    checksums: list[str] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.offsets) != len(self.checksums):
            raise ValueError("every record needs an offset and a checksum")
        if any(offset % RECORD_ALIGNMENT for offset in self.offsets):
            raise ValueError(f"the offsets of records must be multiples of {RECORD_ALIGNMENT}")
        return self


class PackingFlags(BaseModel):
    """The options that decide the bytes of a packed copy."""

    quantization: Quantization
    dtype: Dtype
    tensor_parallel_size: PositiveInt

    def __str__(self) -> str:
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in self)


class ManifestHeader(BaseModel):
    """The fields that every version of the manifest has."""

    format: Literal["headrace-packed"] = "headrace-packed"
    version: int = VERSION
    quantization: Quantization
    dtype: Dtype
    tensor_parallel_size: PositiveInt = 1
    source: str  # The fingerprint of the checkpoint's shards.
    size: NonNegativeInt = 0  # The size of BLOBS_FILE.
    float32: list[str] = []  # The keys of weights that BF16 would not have held without loss.

    @property
    def flags(self) -> PackingFlags:
        return PackingFlags.model_validate(self, from_attributes=True)

    @property
    def recipe(self) -> tuple[str, str, str, int]:
        """The checkpoint and the flags that made the copy. Undamaged copies with one recipe hold the same weights."""
        return self.source, self.quantization, self.dtype, self.tensor_parallel_size


class Manifest(ManifestHeader):
    blobs: dict[str, BlobEntry] = {}
    experts: dict[str, ExpertTable] = {}
    # The blobs that stay on disk, with the type of each one's values. Every row of these has a checksum of its own.
    row_types: dict[str, str] = {}
    files: dict[str, str] = {}  # The checksum of each of CHECKSUMMED_FILES that the source had.
    # A hash of the weights, if they come from a version 1 copy that was never compared with its checkpoint.
    unverified: str | None = None
    replaces_damaged: bool = False  # Whether a version 1 copy of the same recipe was found to be damaged.

    @staticmethod
    def parse(fields: dict[str, Any], path: Path) -> "Manifest":
        contents = {name: value for name, value in fields.items() if name != "checksum"}
        if fields.get("checksum") != _json_checksum(contents):
            raise DamagedCopyError(path, "its checksum is wrong")
        try:
            return Manifest.model_validate(contents)
        except ValidationError as error:
            raise DamagedCopyError(path, describe_validation_error(error)) from error

    def append(self, size: int, alignment: int) -> int:
        """Adds room for `size` bytes, padded at both ends to multiples of `alignment`. Returns their offset."""
        offset = round_up(self.size, alignment)
        self.size = round_up(offset + size, alignment)
        return offset

    def serialize(self) -> bytes:
        contents = self.model_dump(mode="json", exclude=None if self.row_types else {"row_types"})
        return json.dumps(contents | {"checksum": _json_checksum(contents)}, separators=(",", ":")).encode()


def is_packed(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST_FILE)  # noqa: PTH110  # Path.exists raises if the folder is forbidden.


def new_digest() -> xxhash.xxh3_128:
    return xxhash.xxh3_128()


def checksum_of(pieces: Iterable[bytes | memoryview]) -> str:
    digest = new_digest()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _json_checksum(contents: dict[str, Any]) -> str:
    return checksum_of([json.dumps(contents, sort_keys=True, separators=(",", ":")).encode()])
