"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
import logging
import secrets
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from headrace.core.errors import LoadError
from headrace.weights.gguf.source import GgufSource
from headrace.weights.hub_errors import hub_errors
from headrace.weights.shards import INDEX_FILE, fingerprint, shard_names

log = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
]


@dataclass(frozen=True)
class ModelFolder:
    """The folder that holds a model's files.

    For a model on the hub, only SMALL_FILES are downloaded at first. So a model that cannot run is refused before its
    weights are downloaded.

    For a GGUF model, `path` has only the small files that were derived from its metadata, and `hub_name` is None.
    """

    path: Path
    hub_name: str | None = None
    gguf: GgufSource | None = None

    @staticmethod
    def find(model: str | Path, revision: str | None = None) -> "ModelFolder":
        """Finds a safetensors checkpoint or a packed copy. `service.model_files.find_model` takes GGUF files too.

        `revision` is a branch, tag or commit of a hub model. It does not apply to a local folder.
        """
        path = Path(model).expanduser()
        if path.is_dir():
            return ModelFolder(path)
        if isinstance(model, Path) or model.startswith((".", "/", "~")):
            raise LoadError(f"there is no folder {model}")
        with disable_progress_bars():
            return ModelFolder(_download(model, [*SMALL_FILES, INDEX_FILE], _find_commit(model, revision)), model)

    @property
    def location(self) -> str:
        """A MODEL argument that, with `commit` as its revision, means these same files in any process."""
        if self.gguf:
            return self.gguf.location
        return self.hub_name or str(self.path.resolve())

    @property
    def commit(self) -> str | None:
        """The hub's cache names each folder for its commit."""
        if self.gguf:
            return self.gguf.hub.path.name if self.gguf.hub else None
        return self.path.name if self.hub_name else None

    def asset(self, kind: str, settings: str) -> Path:
        """Returns a path, beside the hub's cache, for something derived from this model, such as a packed copy.

        The path changes whenever the model's files or `settings` do.
        """
        identity = f"{settings} {self.path.resolve()}"
        # A hub model needs no more, since its path names its commit. Its weights need not even be on this disk.
        if self.gguf:
            identity += self.weights_version()
        elif not self.hub_name:
            identity += self._describe_weights_and(SMALL_FILES)
        digest = hashlib.sha256(identity.encode())
        name = Path(self.hub_name or self.path.resolve()).name
        return assets_folder(kind) / f"{name}-{digest.hexdigest()[:16]}"

    def weights_version(self) -> str:
        """Returns a value that changes whenever the weight files do. For a hub model, that is its commit."""
        if self.gguf:
            return hashlib.sha256(repr([_describe_file(path) for path in self.shards()]).encode()).hexdigest()
        if self.hub_name:
            return self.path.name
        return hashlib.sha256(f"{self.path.resolve()} {self._describe_weights_and([INDEX_FILE])}".encode()).hexdigest()

    def saved_fingerprint(self, purpose: str) -> str:
        """Returns a hash of every byte of the weight files. It is saved, so they are read again only if they change."""
        version = self.weights_version()
        saved = assets_folder("fingerprints") / version
        with contextlib.suppress(OSError, UnicodeError):
            if result := saved.read_text():  # A crash may have left the file empty.
                return result
        log.info("Reading the checkpoint once, %s", purpose)
        result = fingerprint(self.shards())
        if self.weights_version() == version:
            save_asset(saved, result.encode())
        return result

    def has_shards(self) -> bool:
        """Returns whether the weight files are on this disk."""
        if self.gguf:
            return not self.gguf.needs_download()
        return all((self.path / name).exists() for name in shard_names(self.path))

    def needs_download(self) -> bool:
        return self.commit is not None and not self.has_shards()

    def shards(self) -> list[Path]:
        """Returns the paths of the weight files, after downloading them if necessary."""
        if self.gguf:
            self.gguf.download()
            return self.gguf.paths
        names = shard_names(self.path)
        if self.hub_name and not self.has_shards():
            log.info("Downloading the weights of %s", self.hub_name)
            # In the hub's cache, a model's folder is named after its commit.
            _download(self.hub_name, names, commit=self.path.name)
        return [self.path / name for name in names]

    def _describe_weights_and(self, other_files: list[str]) -> str:
        description = ""
        for path in sorted(self.path.iterdir()):
            if path.name in other_files or path.suffix in (".safetensors", ".bin"):
                with contextlib.suppress(OSError):
                    status = path.stat()
                    description += f"{path.name} {status.st_size} {status.st_mtime_ns}"
        return description


def assets_folder(kind: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "headrace" / kind


def save_asset(path: Path, content: bytes) -> None:
    """Writes a small file in one step. Failing is only a warning, because its contents can be worked out again."""
    try:
        write_atomically(path, content)
    except OSError as error:
        log.warning("Cannot save %s: %s", path, error)


def write_atomically(path: Path, content: bytes) -> None:
    """Other threads, processes and machines may read or write the same file meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def _describe_file(path: Path) -> tuple[str, int, int, int, int]:
    """The change time is included because, unlike the modification time, no tool can put it back."""
    try:
        status = path.stat()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    return str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _find_commit(name: str, revision: str | None) -> str:
    """Returns the commit that config.json comes from. A mirror's API may name a newer one, whose files it lacks."""
    with hub_errors(name):
        try:
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        except RemoteEntryNotFoundError as error:
            raise LoadError(f"{name} has no config.json on the hub") from error


def _download(name: str, files: list[str], commit: str) -> Path:
    with hub_errors(name):
        return Path(snapshot_download(name, allow_patterns=files, revision=commit))
