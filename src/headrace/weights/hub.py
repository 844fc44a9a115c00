"""The weight files of a model on the Hugging Face hub: their list, their headers, and the download of one of them."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.weights.folder import ModelFolder, assets_folder, save_asset
from headrace.weights.hub_errors import hub_errors
from headrace.weights.shards import INDEX_FILE, StoredTensor, merge_headers, read_header, shard_names
from headrace.weights.stored_rows import StoredRows
from headrace.weights.stores import Fill, ForwardingStore, TensorFill, WeightStore

log = logging.getLogger(__name__)

DOWNLOAD_ATTEMPTS = 2  # This counts downloads with wrong contents. The hub's client itself retries lost connections.
HEADER_THREADS = 8


class HubFile(NamedTuple):
    size: int
    sha256: str | None  # The hub gives none for a small file, which git itself stores.
    git_id: str


_LISTING = TypeAdapter(dict[str, HubFile])


def list_weight_files(hub_name: str, commit: str) -> dict[str, HubFile]:
    """Returns a commit's shards and their index. The answer is saved, so that later calls work offline."""
    saved = assets_folder("listings") / f"{hub_name.replace('/', '--')}-{commit}.json"
    with contextlib.suppress(OSError, ValidationError):
        return _LISTING.validate_json(saved.read_bytes())
    with hub_errors(hub_name):
        files = {
            file.path: HubFile(file.size, file.lfs.sha256 if file.lfs else None, file.blob_id)
            for file in HfApi().list_repo_tree(hub_name, revision=commit)
            if isinstance(file, RepoFile) and (file.path.endswith(".safetensors") or file.path == INDEX_FILE)
        }
    save_asset(saved, _LISTING.dump_json(files))
    return files


class HubShards:
    """The shards of a hub model, of which any number may be in the hub's cache already."""

    def __init__(self, folder: ModelFolder) -> None:
        assert folder.hub_name
        self._hub_name = folder.hub_name
        self._snapshot = folder.path
        self._commit = folder.path.name
        self.names = shard_names(folder.path)
        self.files = list_weight_files(self._hub_name, self._commit)
        for name in self.names:
            if name not in self.files:
                raise LoadError(f"{self._hub_name} has no {name}; Headrace reads weights in the safetensors format")
        with ThreadPoolExecutor(HEADER_THREADS) as threads:
            # A tensor's path is where the hub's cache would hold its shard, whether or not it is there.
            self.tensors = merge_headers(threads.map(self._header, self.names))

    def is_cached(self, name: str) -> bool:
        return (self._snapshot / name).exists()

    def fetch(self, name: str, folder: Path) -> Path:
        """Returns the shard's path in the hub's cache if it is there, and otherwise downloads it into `folder`."""
        if self.is_cached(name):
            return self._snapshot / name
        path = folder / name
        for _ in range(DOWNLOAD_ATTEMPTS):
            if not path.exists():  # An interrupted run may have left it.
                with hub_errors(self._hub_name):
                    hf_hub_download(self._hub_name, name, revision=self._commit, local_dir=folder)
            if _matches(path, self.files[name]):
                return path
            log.warning("The download of %s does not match the hub's checksum", name)
            path.unlink()
        raise LoadError(f"{name} of {self._hub_name} was corrupt in each of {DOWNLOAD_ATTEMPTS} downloads")

    def _header(self, name: str) -> dict[str, StoredTensor]:
        path = self._snapshot / name
        if self.is_cached(name):
            return read_header(path)
        with hub_errors(self._hub_name):
            tensors = HfApi().parse_safetensors_file_metadata(self._hub_name, name, revision=self._commit).tensors
        # The format allows nothing after the last tensor, so the file's size gives the length of the header.
        data_start = self.files[name].size - max((each.data_offsets[1] for each in tensors.values()), default=0)
        header = {}
        for tensor_name, info in tensors.items():
            start, end = info.data_offsets
            header[tensor_name] = StoredTensor(path, info.dtype, tuple(info.shape), data_start + start, end - start)
        return header


class DownloadingStore(ForwardingStore):
    """Puts off a checkpoint's download until a blob is needed, so that sizing the model downloads only headers.

    `headers` knows the checkpoint's tensors, and `download` returns a store that can read them.
    """

    def __init__(self, headers: WeightStore, download: Callable[[], WeightStore]) -> None:
        super().__init__(headers)
        self._download = download

    def blob(self, key: str, size: int, fill: Fill) -> Tensor | None:
        return self._download().blob(key, size, fill)

    def chunks(self, key: str, size: int, fill: TensorFill) -> Iterator[memoryview]:
        return self._download().chunks(key, size, fill)

    def stored_rows(self, name: str, count: int, columns: int) -> StoredRows | None:
        return self._download().stored_rows(name, count, columns)


def _matches(path: Path, expected: HubFile) -> bool:
    if path.stat().st_size != expected.size:
        return False
    with path.open("rb") as file:
        return expected.sha256 in (None, hashlib.file_digest(file, "sha256").hexdigest())
