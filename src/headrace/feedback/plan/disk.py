"""Measures how fast experts could be read on this machine, from the disk of their GGUF file or packed copy."""

import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace.core.errors import LoadError
from headrace.offload.reader import CHUNK_BYTES, READ_THREADS, DirectFile
from headrace.offload.store import PROBE_SECONDS
from headrace.weights.folder import ModelFolder, assets_folder
from headrace.weights.manifest import BLOBS_FILE, is_packed

log = logging.getLogger(__name__)

PROBE_BYTES = 256 << 20


def measure_bandwidth_for(folder: ModelFolder) -> float:
    """Return the bytes a second of the disk from which this model's experts would be read."""
    return measure_gguf_bandwidth(folder.shards()) if folder.gguf else measure_disk_bandwidth(folder.path)


def measure_gguf_bandwidth(paths: Sequence[Path]) -> float:
    """Return bytes a second, from the largest of a GGUF model's files. If that is too small, as for any other model."""
    largest = max(paths, key=lambda path: path.stat().st_size)
    if largest.stat().st_size < PROBE_BYTES:
        return measure_disk_bandwidth(largest.parent)
    log.info("Measuring the disk under %s", largest.parent)
    try:
        return _read_bandwidth(largest)
    except OSError as error:
        raise LoadError(f"cannot read {largest}: {error.strerror}; give a --profile with disk_bandwidth") from error


def measure_disk_bandwidth(model_folder: Path) -> float:
    """Return bytes a second. Any packed copy on the same disk will do, and without one a temporary file is read."""
    default_place = assets_folder("packed")
    is_own_copy = is_packed(model_folder)
    place = model_folder if is_own_copy else _nearest_existing(default_place)
    log.info("Measuring the disk under %s", place)
    try:
        copies = [model_folder] if is_own_copy else filter(is_packed, sorted(default_place.glob("*")))
        for copy in copies:
            path = copy / BLOBS_FILE
            if path.exists() and path.stat().st_size >= PROBE_BYTES:
                return _read_bandwidth(path)
        with tempfile.NamedTemporaryFile(dir=place, prefix=".headrace-disk-probe-") as file:
            for _ in range(PROBE_BYTES // CHUNK_BYTES):
                file.write(os.urandom(CHUNK_BYTES))  # A file system cannot compress these bytes.
            file.flush()
            os.fsync(file.fileno())
            return _read_bandwidth(Path(file.name))
    except OSError as error:
        raise LoadError(
            f"cannot measure the disk under {place}: {error.strerror}; give a --profile with disk_bandwidth"
        ) from error


def free_bytes_for_packed_copies() -> int:
    return shutil.disk_usage(_nearest_existing(assets_folder("packed"))).free


def _nearest_existing(folder: Path) -> Path:
    return next(each for each in (folder, *folder.parents) if each.exists())


def _read_bandwidth(path: Path) -> float:
    """Read chunks from all over the file, with the expert cache's chunk size and number of threads."""
    file = DirectFile(path)
    num_chunks = path.stat().st_size // CHUNK_BYTES
    spacing = path.stat().st_size // PROBE_BYTES
    chunks = range(0, num_chunks, spacing)
    buffers = [mmap.mmap(-1, CHUNK_BYTES) for _ in range(READ_THREADS)]
    started_at = time.perf_counter()

    def read_share(thread: int) -> int:
        num_bytes = 0
        for chunk in chunks[thread::READ_THREADS]:
            file.read(chunk * CHUNK_BYTES, memoryview(buffers[thread]))
            num_bytes += CHUNK_BYTES
            if time.perf_counter() - started_at > PROBE_SECONDS:
                break
        return num_bytes

    with ThreadPoolExecutor(READ_THREADS) as pool:
        total_bytes = sum(pool.map(read_share, range(READ_THREADS)))
    return total_bytes / (time.perf_counter() - started_at)
