"""Finding, opening and making the packed copies of one model."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.files import read_json
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.ops.memory import reserve
from headrace.service.progress import progress
from headrace.weights import packed_v1
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.folder import ModelFolder
from headrace.weights.manifest import (
    BLOBS_FILE,
    MANIFEST_FILE,
    VERSION,
    DamagedCopyError,
    Manifest,
    ManifestHeader,
    checksum_of,
    is_packed,
)
from headrace.weights.packed import BlobFile, PackedCopy
from headrace.weights.packed_v1 import InspectingStore, ManifestV1
from headrace.weights.packed_writer import write_copy, writer_lock
from headrace.weights.shards import fingerprint
from headrace.weights.stores import CountingStore, DiscardingStore, PackingStore, ProgressStore, WeightStore

log = logging.getLogger(__name__)

PACKING_FLAGS = ("quantization", "dtype", "tensor_parallel_size")


class PackedCopies:
    """The packed copies of the model in `folder`.

    `checkpoint` opens the model's checkpoint, which may download it. `request_all_weights` asks a store for every
    rank's weights, in the formats that a header names.
    """

    def __init__(
        self,
        folder: ModelFolder,
        options: Options,
        checkpoint: Callable[[], Checkpoint],
        request_all_weights: Callable[[ManifestHeader, WeightStore], None],
    ) -> None:
        self._folder = folder
        self._options = options
        self._checkpoint = checkpoint
        self._request_all_weights = request_all_weights

    def find(self, allocate: Callable[[int], Tensor]) -> PackedCopy | None:
        """Opens the model's folder if that is a packed copy, or else a usable copy in the default place, if any."""
        path = self._folder.path
        if is_packed(path):
            manifest = read_manifest(path)
            if (manifest.quantization, manifest.dtype) != (self._options.quantization, self._options.dtype):
                raise LoadError(
                    f"{path} was packed with --quantization {manifest.quantization} --dtype {manifest.dtype}"
                )
            return self._open(path, manifest, allocate)
        place = self._default_place()
        if not is_packed(place):
            return None
        try:
            copy = self._open(place, read_manifest(place), allocate)
        except LoadError as error:
            log.warning("Loading the checkpoint itself: %s", error)
            return None
        log.info("Using the packed copy in %s", place)
        return copy

    def require(self, allocate: Callable[[int], Tensor]) -> PackedCopy:
        """Opens a copy of the current version. If there is none, it makes one, or waits for the process that does."""
        path = self._folder.path
        if is_packed(path):
            if isinstance(read_manifest(path), ManifestV1):
                raise LoadError(
                    f"experts cannot be streamed from {path}, a packed copy of version 1; upgrade it with "
                    f"`headrace quantize {path}`"
                )
            return cast(PackedCopy, self.find(allocate))
        place = self._default_place()
        if not _is_current(place):
            with writer_lock(place, wait=True):
                if not _is_current(place):
                    log.info("The experts will be streamed from disk, which needs a packed copy")
                    if _version_1_at(place) and not self._folder.has_shards():
                        self._upgrade(place, place)
                    else:
                        self._pack(place)
        return self._open(place, read_manifest(place), allocate)

    def store(self, out: Path | None) -> Path:
        """Packs the checkpoint, or upgrades a copy of version 1. Returns the new copy's folder."""
        path = self._folder.path
        out = (out or (path if is_packed(path) else self._default_place())).expanduser().resolve()
        with writer_lock(out, wait=False):
            if is_packed(path):
                self._upgrade(path, out)
            else:
                self._pack(out)
        return out

    def _pack(self, out: Path) -> None:
        origin = self._packing_store()
        flags = {name: getattr(self._options, name) for name in PACKING_FLAGS}
        manifest = Manifest(**flags, source="")
        size = self._size_of(manifest, origin)  # This refuses a model that cannot be packed, before the slow steps.
        manifest.source = fingerprint(self._folder.shards())
        # Whether the copy that is replaced was damaged decides whether the state in old disk caches can be trusted.
        old = _version_1_at(out)
        if old and old.recipe == manifest.recipe:
            origin = InspectingStore(out, old, origin)
        self._write(origin, manifest, out, size)

    def _upgrade(self, path: Path, out: Path) -> None:
        old = read_manifest(path)
        if not isinstance(old, ManifestV1):
            raise LoadError(f"{path} is already a packed copy of the current version")
        for name in PACKING_FLAGS:
            if getattr(self._options, name) not in (getattr(old, name), Options.model_fields[name].default):
                flag = f"--{name.replace('_', '-')} {getattr(old, name)}"
                raise LoadError(f"{path} was packed with {flag}; another value needs its source")
        copy = self._open(path, old, reserve)
        header = old.model_dump(include={*PACKING_FLAGS, "source"})
        manifest = Manifest(**header, unverified=copy.manifest.unverified)
        self._write(copy, manifest, out, self._size_of(manifest, copy))

    def _write(self, origin: WeightStore, manifest: Manifest, out: Path, size: int) -> None:
        log.info("Writing a packed copy of %s to %s", format_size(size), out)
        with progress("Packing", size) as advance, write_copy(self._folder.path, origin, manifest, out, size) as writer:
            self._request_all_weights(manifest, ProgressStore(writer, advance))
            if isinstance(origin, InspectingStore) and origin.fault:
                log.warning("The copy of version 1 that this one replaces did not match the checkpoint")
            manifest.replaces_damaged = packed_v1.was_damaged(manifest.recipe)

    def _open(self, path: Path, manifest: Manifest | ManifestV1, allocate: Callable[[int], Tensor]) -> PackedCopy:
        if isinstance(manifest, Manifest):
            copy = PackedCopy(path, manifest, allocate)
        else:
            has_source = path != self._folder.path and self._folder.has_shards()
            source = self._packing_store if has_source else None
            copy = packed_v1.open_copy(path, manifest, source, partial(self._inspect, manifest), allocate)
        if copy.manifest.unverified:
            log.warning(
                "The weights in %s were packed without checksums, so earlier damage to a scale or a float may have "
                "gone unseen. To rule that out, run `headrace quantize SOURCE -o %s`.",
                path,
                path,
            )
        return copy

    def _inspect(self, header: ManifestHeader, inspector: WeightStore) -> None:
        with progress("Inspecting", header.size) as advance:
            self._request_all_weights(header, DiscardingStore(ProgressStore(inspector, advance)))

    def _size_of(self, header: ManifestHeader, store: WeightStore) -> int:
        counter = CountingStore(store)
        self._request_all_weights(header, counter)
        return counter.bytes

    def _packing_store(self) -> WeightStore:
        """This store frees each blob's memory once the blob is dropped, so it can pack a model larger than memory."""
        return PackingStore(self._checkpoint(), reserve)

    def _default_place(self) -> Path:
        settings = f"{self._options.quantization} {self._options.dtype}"
        if self._options.tensor_parallel_size > 1:
            settings += f" {self._options.tensor_parallel_size}"
        return self._folder.asset("packed", settings)


def verify_small_files(folder: Path) -> None:
    """Verifies the checksums of a packed copy's config.json and the like. Call it before any of them is read."""
    manifest = read_manifest(folder) if is_packed(folder) else None
    if not isinstance(manifest, Manifest):
        return
    for name, checksum in manifest.files.items():
        try:
            content = (folder / name).read_bytes()
        except OSError as error:
            raise DamagedCopyError(folder / name, str(error.strerror)) from error
        if checksum_of([content]) != checksum:
            raise DamagedCopyError(folder / name, "it has changed since the copy was made")


def read_manifest(folder: Path) -> Manifest | ManifestV1:
    path = folder / MANIFEST_FILE
    try:
        fields = read_json(path)
    except LoadError as error:
        raise DamagedCopyError(path, str(error)) from error
    version = fields.get("version")
    if version == 1:
        return ManifestV1.parse(fields, path)
    if isinstance(version, int) and version > VERSION:
        raise LoadError(
            f"{path} says version {version}, and this Headrace reads up to {VERSION}; upgrade Headrace, or run "
            "`headrace quantize` again"
        )
    return Manifest.parse(fields, path)


def _is_current(folder: Path) -> bool:
    """Returns whether the folder holds a copy of the current version, with a sound manifest and the right size."""
    try:
        manifest = read_manifest(folder)
        BlobFile(folder / BLOBS_FILE, manifest.size)
    except DamagedCopyError:
        return False
    return isinstance(manifest, Manifest)


def _version_1_at(folder: Path) -> ManifestV1 | None:
    try:
        manifest = read_manifest(folder)
    except LoadError:
        return None
    return manifest if isinstance(manifest, ManifestV1) else None
