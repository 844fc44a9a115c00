"""Packs a hub model while it downloads, so that only two of its shards are on disk at a time.

The shards are taken in name order, as the fingerprint needs. Each matrix is packed, for every rank, at the last shard
that it is made from. Tensors that must wait for a later shard are copied aside, so that their own can be deleted. A
journal is saved after each shard, and an interrupted run resumes from it.
"""

import contextlib
import logging
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError
from headrace.core.sizes import format_size
from headrace.weights.hub import HubShards
from headrace.weights.manifest import checksum_of
from headrace.weights.packed_writer import Staging, open_and_sync, sync
from headrace.weights.packing_plan import Entry, PackingPlan, Piece
from headrace.weights.safetensors_checkpoint import SafetensorsCheckpoint
from headrace.weights.shards import StoredTensor, read_header
from headrace.weights.xxh3 import ResumableXxh3

log = logging.getLogger(__name__)

CHUNK_BYTES = 64 << 10  # The hash's arrays for this many bytes stay in the CPU's cache.


class Journal(BaseModel):
    job: str  # A hash of everything that decides the copy's bytes.
    num_packed_shards: int = 0
    fingerprint: ResumableXxh3 = ResumableXxh3()
    checksums: dict[int, str] = {}  # The checksum of each finished entry of the plan, by its index.


class HubPacker:
    """Writes the weights that `plan` lays out, and completes its manifest.

    `open_checkpoint` makes a checkpoint from the places of its tensors. `config` is the contents of config.json.
    """

    def __init__(
        self,
        shards: HubShards,
        plan: PackingPlan,
        staging: Staging,
        open_checkpoint: Callable[[dict[str, StoredTensor]], SafetensorsCheckpoint],
        config: bytes,
    ) -> None:
        self._shards = shards
        self._plan = plan
        self._staging = staging
        self._open_checkpoint = open_checkpoint
        self._downloads = staging.work / "downloads"
        self._kept_folder = staging.work / "kept"
        self._cancelled = threading.Event()
        versions = [metadata.version("headrace"), *(shards.files[name] for name in shards.names)]
        self._journal = Journal(job=checksum_of([repr(versions).encode(), config, plan.manifest.serialize()]))

        # These are keyed by a shard's index: what is packed at it, and which entries are complete after that.
        self._pieces: dict[int, list[Piece]] = defaultdict(list)
        self._entries: dict[int, dict[int, Entry]] = defaultdict(dict)
        # The tensors that are copied aside, keyed by the index of their own shard and of the last that needs them.
        self._kept: dict[tuple[int, int], list[str]] = defaultdict(list)
        self._schedule()

    def run(self) -> None:
        self._start_or_resume()
        names = self._shards.names
        # The downloads are in this thread, because Ctrl-C reaches only the main thread and must stop them.
        with self._staging.blobs.open("r+b") as file, ThreadPoolExecutor(1) as packer:
            try:
                packing = packer.submit(lambda: None)
                for index in range(self._journal.num_packed_shards, len(names)):
                    log.info("Shard %d of %d: %s", index + 1, len(names), names[index])
                    path = self._shards.fetch(names[index], self._downloads)
                    packing.result()
                    packing = packer.submit(self._pack_shard, index, path, file)
                packing.result()
            except KeyboardInterrupt:
                self._cancelled.set()
                raise
        self._plan.set_checksums([checksum for _, checksum in sorted(self._journal.checksums.items())])
        self._plan.manifest.source = self._journal.fingerprint.hexdigest()

    def _schedule(self) -> None:
        checkpoint = self._open_checkpoint(self._shards.tensors)
        indices = {name: index for index, name in enumerate(self._shards.names)}
        shard_of = {name: indices[tensor.path.name] for name, tensor in self._shards.tensors.items()}
        last_use = dict(shard_of)
        for entry_index, entry in enumerate(self._plan.entries):
            complete_at = 0
            for piece in entry.pieces:
                stored_names = [stored for name in piece.tensors for stored in checkpoint.stored_names(name)]
                ready_at = max(shard_of[name] for name in stored_names)
                self._pieces[ready_at].append(piece)
                complete_at = max(complete_at, ready_at)
                for name in stored_names:
                    last_use[name] = max(last_use[name], ready_at)
            self._entries[complete_at][entry_index] = entry
        for name in sorted(shard_of):
            if last_use[name] > shard_of[name]:
                self._kept[shard_of[name], last_use[name]].append(name)

    def _start_or_resume(self) -> None:
        saved = self._resumable_journal()
        if saved:
            self._journal = saved
            log.info("Resuming after %d of %d shards", saved.num_packed_shards, len(self._shards.names))
        else:
            self._staging.clear()
        self._delete_unneeded_files()
        shutil.rmtree(self._downloads / ".cache", ignore_errors=True)  # It holds a killed run's unfinished download.

        first = self._journal.num_packed_shards
        extra = max(map(self._extra_bytes_at, range(first, len(self._shards.names))), default=0)
        self._staging.check_space(self._plan.manifest.size, extra)
        log.info("The shards need up to %s more while it is written. If interrupted, it resumes.", format_size(extra))
        if not saved:
            self._staging.create_blobs(self._plan.manifest.size)
            self._downloads.mkdir()
            self._kept_folder.mkdir()
            self._save_journal()

    def _resumable_journal(self) -> Journal | None:
        with contextlib.suppress(FileNotFoundError, ValidationError):
            saved = Journal.model_validate_json(self._staging.journal.read_bytes())
            if saved.job != self._journal.job and saved.num_packed_shards:
                raise LoadError(
                    f"{self._staging.work} holds {saved.num_packed_shards} shards of a copy that was begun with other "
                    "flags, weights or another version of Headrace. Repeat that command, or delete the folder"
                )
            sizes = {self._staging.blobs: self._plan.manifest.size}
            for (shard, last_use), names in self._kept.items():
                if shard < saved.num_packed_shards <= last_use:
                    sizes[self._kept_path(shard, last_use)] = self._size_of(names)
            if saved.job == self._journal.job and all(path.stat().st_size == size for path, size in sizes.items()):
                return saved
        return None

    def _extra_bytes_at(self, index: int) -> int:
        """Returns the disk space that the checkpoint takes while this shard is packed and the next is downloaded."""
        downloaded = [name for name in self._shards.names[index : index + 2] if not self._shards.is_cached(name)]
        kept = [self._size_of(names) for (shard, last_use), names in self._kept.items() if shard <= index <= last_use]
        return sum(self._shards.files[name].size for name in downloaded) + sum(kept)

    def _pack_shard(self, index: int, path: Path, file: BinaryIO) -> None:
        tensors = self._shards.tensors | read_header(path)
        for (shard, last_use), names in self._kept.items():
            if shard == index:
                self._copy_aside([tensors[name] for name in names], self._kept_path(shard, last_use))
            elif shard < index <= last_use:
                offset = 0
                for name in names:
                    tensors[name] = replace(tensors[name], path=self._kept_path(shard, last_use), offset=offset)
                    offset += tensors[name].size
        checkpoint = self._open_checkpoint(tensors)

        for piece in self._pieces[index]:
            self._stop_if_cancelled()
            piece.write(file, checkpoint)
        for entry_index, entry in self._entries[index].items():
            self._journal.checksums[entry_index] = entry.read_checksum(file)
        with path.open("rb") as shard_file:
            while chunk := shard_file.read(CHUNK_BYTES):
                self._stop_if_cancelled()
                self._journal.fingerprint.update(chunk)

        # The journal may count a shard only once all that came from it is on disk.
        file.flush()
        sync(self._staging.blobs)
        sync(self._kept_folder)
        self._journal.num_packed_shards = index + 1
        self._save_journal()
        self._delete_unneeded_files()

    def _copy_aside(self, tensors: list[StoredTensor], target: Path) -> None:
        with tensors[0].path.open("rb") as source, open_and_sync(target) as file:
            for tensor in tensors:
                source.seek(tensor.offset)
                for done in range(0, tensor.size, CHUNK_BYTES):
                    file.write(source.read(min(CHUNK_BYTES, tensor.size - done)))

    def _save_journal(self) -> None:
        temporary = self._staging.journal.with_suffix(".tmp")
        with open_and_sync(temporary) as file:
            file.write(self._journal.model_dump_json().encode())
        temporary.rename(self._staging.journal)
        sync(self._staging.work)

    def _delete_unneeded_files(self) -> None:
        num_packed = self._journal.num_packed_shards
        for name in self._shards.names[:num_packed]:
            (self._downloads / name).unlink(missing_ok=True)
        for shard, last_use in self._kept:
            if last_use < num_packed:
                self._kept_path(shard, last_use).unlink(missing_ok=True)

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def _kept_path(self, shard: int, last_use: int) -> Path:
        return self._kept_folder / f"{shard}-{last_use}"

    def _size_of(self, names: list[str]) -> int:
        return sum(self._shards.tensors[name].size for name in names)
