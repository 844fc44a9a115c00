"""Finding, opening and making the packed copies of one model."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.files import read_json
from headrace.core.options import Options
from headrace.core.sizes import format_size
from headrace.models.registry import Architecture
from headrace.ops.memory import reserve
from headrace.service.progress import progress
from headrace.weights import packed_v1
from headrace.weights.default_place import DefaultPlace
from headrace.weights.folder import ModelFolder
from headrace.weights.hub import HubShards
from headrace.weights.hub_packing import HubPacker
from headrace.weights.manifest import (
    BLOBS_FILE,
    MANIFEST_FILE,
    VERSION,
    DamagedCopyError,
    Manifest,
    ManifestHeader,
    PackingFlags,
    checksum_of,
    is_packed,
)
from headrace.weights.packed import BlobFile, PackedCopy
from headrace.weights.packed_v1 import InspectingStore, ManifestV1
from headrace.weights.packed_writer import PackedWriter, Staging, writing
from headrace.weights.packing_plan import PackingPlan, PlanningWeights
from headrace.weights.safetensors_checkpoint import SafetensorsCheckpoint
from headrace.weights.shards import StoredTensor, fingerprint, list_tensors
from headrace.weights.stores import PackingStore, ProgressStore, WeightStore
from headrace.weights.weights import Weights

log = logging.getLogger(__name__)


class PackedCopies:
    """The packed copies of the model in `folder`.

    `request_all_weights` asks a store for every rank's weights, in the formats that the flags name, through a class of
    `Weights`.
    """

    def __init__(
        self,
        folder: ModelFolder,
        architecture: Architecture,
        options: Options,
        request_all_weights: Callable[[PackingFlags, WeightStore, type[Weights]], None],
    ) -> None:
        self._folder = folder
        self._architecture = architecture
        self._flags = PackingFlags.model_validate(options, from_attributes=True)
        self._request_all_weights = request_all_weights

    def find(self, allocate: Callable[[int], Tensor]) -> PackedCopy | None:
        """Opens the model's folder if that is a packed copy, or else a usable copy in the default place, if any."""
        if is_packed(self._folder.path):
            return self._open_given_copy(allocate)
        place = self._default_place.find()
        if not is_packed(place):
            self._mention_other_copies()
            return None
        try:
            copy = self._open(place, read_manifest(place), allocate)
        except LoadError as error:
            log.warning("Loading the checkpoint itself: %s", error)
            return None
        self._default_place.write_note(place)
        log.info("Using the packed copy in %s", place)
        return copy

    def require(self, allocate: Callable[[int], Tensor]) -> PackedCopy:
        """Opens a copy of the current version. If there is none, it makes one, or waits for the process that does."""
        path = self._folder.path
        if is_packed(path):
            if _version_1_at(path):
                raise LoadError(
                    f"experts cannot be streamed from {path}, a packed copy of version 1; upgrade it with "
                    f"`headrace quantize {path}`"
                )
            return self._open_given_copy(allocate)
        place = self._default_place.find()
        if not _current_version_at(place):
            with writing(place.resolve(), wait=True) as staging:
                if not _current_version_at(place):
                    self._mention_other_copies()
                    log.info("The experts will be streamed from disk, which needs a packed copy")
                    self._default_place.write_note(place)
                    if _version_1_at(place) and self._folder.needs_download():
                        self._upgrade(place, staging)
                    else:
                        self._pack(staging)
        return self._open(place, read_manifest(place), allocate)

    def store(self, out: Path | None) -> Path:
        """Packs the checkpoint, or upgrades a copy of version 1. Returns the new copy's folder."""
        path = self._folder.path
        if is_packed(path):
            with writing((out or path).expanduser().resolve(), wait=False) as staging:
                self._upgrade(path, staging)
            return staging.out
        if out is None:
            out = self._default_place.find()
            existing = _current_version_at(out)
            if existing and not existing.unverified and self._folder.needs_download():
                log.info("These weights are packed already. To download and pack them again, add -o %s", out)
                return out
            self._default_place.write_note(out)
        with writing(out.expanduser().resolve(), wait=False) as staging:
            self._pack(staging)
        return staging.out

    def checkpoint_headers(self) -> SafetensorsCheckpoint:
        """Returns the checkpoint without downloading it. It knows its tensors, but may be unable to read them."""
        return self._open_checkpoint(
            self._hub_shards.tensors if self._folder.needs_download() else list_tensors(self._folder.shards())
        )

    def _pack(self, staging: Staging) -> None:
        # Planning refuses a model that cannot be packed, before the slow steps.
        needs_download = self._folder.needs_download()
        checkpoint = self.checkpoint_headers()
        manifest = Manifest(**self._flags.model_dump(), source="")
        plan = PackingPlan(checkpoint, manifest)
        self._request_all_weights(self._flags, plan, PlanningWeights)
        log.info("Writing a packed copy of %s to %s", format_size(manifest.size), staging.out)
        if needs_download:
            config = repr(self._architecture.fields).encode()
            HubPacker(self._hub_shards, plan, staging, self._open_checkpoint, config).run()
        else:
            staging.clear()
            staging.check_space(manifest.size)
            staging.create_blobs(manifest.size)
            manifest.source = fingerprint(self._folder.shards())
            with progress("Packing", manifest.size) as advance, staging.blobs.open("r+b") as file:
                plan.write_all(file, checkpoint, advance)

        # Whether the copy that is replaced was damaged decides whether the state in old disk caches can be trusted.
        old = _version_1_at(staging.out)
        if old and old.recipe == manifest.recipe:
            inspector = InspectingStore(staging.out, old, PackedCopy(staging.new, manifest, reserve))
            self._inspect(old, inspector)
            if inspector.fault:
                log.warning("The copy of version 1 that this one replaces did not match the checkpoint")
        manifest.replaces_damaged = packed_v1.was_damaged(manifest.recipe)
        staging.publish(self._folder.path, manifest)

    def _upgrade(self, path: Path, staging: Staging) -> None:
        old = read_manifest(path)
        if not isinstance(old, ManifestV1):
            raise LoadError(f"{path} is already a packed copy of the current version")
        for name, value in old.flags:
            if getattr(self._flags, name) != value:
                flag = f"--{name.replace('_', '-')} {value}"
                raise LoadError(f"{path} was packed with {flag}; another value needs its source")
        log.info("Writing a packed copy of %s to %s", format_size(old.size), staging.out)
        staging.clear()
        staging.check_space(old.size)
        copy = self._open(path, old, reserve)
        manifest = Manifest(**old.flags.model_dump(), source=old.source, unverified=copy.manifest.unverified)
        staging.create_blobs(0)
        with progress("Packing", old.size) as advance, staging.blobs.open("r+b") as file:
            self._request_all_weights(old.flags, ProgressStore(PackedWriter(copy, manifest, file), advance), Weights)
        manifest.replaces_damaged = packed_v1.was_damaged(manifest.recipe)
        staging.publish(self._folder.path, manifest)

    def _mention_other_copies(self) -> None:
        """A user who forgot a flag would otherwise learn of it only after a long download."""
        if self._folder.needs_download():
            for flags in self._default_place.other_flags():
                log.warning("These flags need a download. To use the packed copy that you have, give %s", flags)

    def _open_given_copy(self, allocate: Callable[[int], Tensor]) -> PackedCopy:
        path = self._folder.path
        manifest = read_manifest(path)
        if (manifest.quantization, manifest.dtype) != (self._flags.quantization, self._flags.dtype):
            raise LoadError(f"{path} was packed with --quantization {manifest.quantization} --dtype {manifest.dtype}")
        return self._open(path, manifest, allocate)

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
            self._request_all_weights(header.flags, ProgressStore(inspector, advance), Weights)

    def _packing_store(self) -> WeightStore:
        """This store frees each blob's memory once the blob is dropped, so it can pack a model larger than memory."""
        return PackingStore(self.checkpoint_headers(), reserve)

    def _open_checkpoint(self, tensors: dict[str, StoredTensor]) -> SafetensorsCheckpoint:
        return SafetensorsCheckpoint(tensors, self._architecture.schema, self._architecture.fp8_block)

    @cached_property
    def _hub_shards(self) -> HubShards:
        return HubShards(self._folder)

    @cached_property
    def _default_place(self) -> DefaultPlace:
        return DefaultPlace(self._folder, self._flags)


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


def _current_version_at(folder: Path) -> Manifest | None:
    """Returns the manifest of a copy of the current version, unless it is damaged or the copy has the wrong size."""
    try:
        manifest = read_manifest(folder)
        BlobFile(folder / BLOBS_FILE, manifest.size)
    except DamagedCopyError:
        return None
    return manifest if isinstance(manifest, Manifest) else None


def _version_1_at(folder: Path) -> ManifestV1 | None:
    try:
        manifest = read_manifest(folder)
    except LoadError:
        return None
    return manifest if isinstance(manifest, ManifestV1) else None
