"""The GGUF files of a repository on the Hugging Face hub. Their headers can be read before they are downloaded."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from headrace.core.errors import LoadError
from headrace.core.sizes import format_size
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.header import MAX_HEADER_BYTES, Header, HeaderParser, read_header
from headrace.weights.gguf.names import is_gguf_name, split_names
from headrace.weights.hub_errors import hub_errors
from headrace.weights.shards import INDEX_FILE, SINGLE_FILE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HubSnapshot:
    """One commit of a repository."""

    repo: str
    revision: str | None  # The branch, tag or commit that was asked for.
    path: Path  # Where the hub's cache keeps its files, whether or not they are there. The name is the commit.
    sizes: dict[str, int]  # Of each GGUF file, by its path in the repository.
    has_safetensors: bool

    @staticmethod
    def fetch(repo: str, revision: str | None) -> "HubSnapshot":
        """Asks the hub for the list of files."""
        with hub_errors(repo):
            commit = _find_commit(repo, revision)
            entries = HfApi().list_repo_tree(repo, revision=commit, recursive=True)
            sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
            return _snapshot(repo, revision, _cache_folder(repo) / "snapshots" / commit, sizes)

    @staticmethod
    def cached(repo: str, revision: str | None) -> list["HubSnapshot"]:
        """Returns what is on this disk. Without a revision, older commits follow the main branch, the newest first."""
        with hub_errors(repo):
            folder = _cache_folder(repo)
            reference = folder / "refs" / (revision or constants.DEFAULT_REVISION)
            commit = reference.read_text().strip() if reference.is_file() else revision
            paths = [path for path in folder.glob("snapshots/*") if revision is None or path.name == commit]
            paths.sort(key=lambda path: (path.name != commit, -path.stat().st_mtime))
            return [_snapshot(repo, revision, path, _sizes_on_disk(path)) for path in paths]

    def open(self, path: Path) -> GgufFile:
        """Opens a file or a set of splits. Tensors can be read only after `download`."""
        names = split_names(self.name_of(path))
        for name in names:
            if name not in self.sizes:
                raise LoadError(f"the split {name} of {self.repo} is missing")
        return GgufFile.from_headers({self.path / name: self._read_header(name) for name in names})

    def download(self, paths: Sequence[Path]) -> None:
        names = [self.name_of(path) for path in paths if not path.exists()]
        if not names:
            return
        log.info("Downloading %s from %s", format_size(sum(self.sizes[name] for name in names)), self.repo)
        # Asking for the branch, and not for its commit, lets the cache record that the branch uses these files.
        # snapshot_download would take the branch's commit from the API, and a mirror may lack that commit's files.
        with hub_errors(self.repo):
            for name in names:
                hf_hub_download(self.repo, name, revision=self.revision)
        if not all(path.exists() for path in paths):
            raise LoadError(f"{self.repo} changed on the hub while it was being loaded; start again")

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _read_header(self, name: str) -> Header:
        path = self.path / name
        if path.exists():
            return read_header(path)
        url = hf_hub_url(self.repo, name, revision=self.path.name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES - 1}"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        # The response is dropped as soon as the header has been parsed.
        with (
            hub_errors(self.repo),
            get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as response,
        ):
            hf_raise_for_status(response)
            return HeaderParser(path, response.iter_bytes(), self.sizes[name]).parse()


def has_cached_safetensors(repo: str, revision: str | None) -> bool:
    with hub_errors(repo):
        found = (try_to_load_from_cache(repo, name, revision=revision) for name in (INDEX_FILE, SINGLE_FILE))
        return any(isinstance(path, str) for path in found)


def _find_commit(repo: str, revision: str | None) -> str:
    """Returns the commit that the files come from. A mirror's API may name a newer one, whose files it lacks."""
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    files = HfApi().model_info(repo, revision=revision, timeout=timeout).siblings
    if not files:
        raise LoadError(f"{repo} has no files on the hub")
    url = hf_hub_url(repo, files[0].rfilename, revision=revision)
    return str(get_hf_file_metadata(url, timeout=timeout).commit_hash)


def _snapshot(repo: str, revision: str | None, path: Path, sizes: dict[str, int]) -> HubSnapshot:
    gguf_sizes = {name: size for name, size in sizes.items() if is_gguf_name(name)}
    return HubSnapshot(repo, revision, path, gguf_sizes, has_safetensors=INDEX_FILE in sizes or SINGLE_FILE in sizes)


def _sizes_on_disk(snapshot: Path) -> dict[str, int]:
    files = filter(Path.is_file, snapshot.rglob("*"))
    return {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in files}


def _cache_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / repo_folder_name(repo_id=repo, repo_type="model")
