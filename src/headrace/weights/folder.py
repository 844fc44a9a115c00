"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from headrace.core.errors import LoadError
from headrace.weights.shards import INDEX_FILE, shard_names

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
    """

    path: Path
    hub_name: str | None = None

    @staticmethod
    def find(model: str | Path, revision: str | None = None) -> "ModelFolder":
        """`revision` is a branch, tag or commit of a hub model. It does not apply to a local folder."""
        path = Path(model).expanduser()
        if path.is_dir():
            return ModelFolder(path)
        if path.exists():
            raise LoadError(f"{model} is a file; give the folder that holds config.json and the safetensors files")
        if isinstance(model, Path) or model.startswith((".", "/", "~")):
            raise LoadError(f"there is no folder {model}")
        with disable_progress_bars():
            return ModelFolder(_download(model, [*SMALL_FILES, INDEX_FILE], revision), model)

    def asset(self, kind: str, settings: str) -> Path:
        """Returns a path, beside the hub's cache, for something derived from this model, such as a packed copy.

        The path changes whenever the model's files or `settings` do.
        """
        identity = f"{settings} {self.path.resolve()}"
        # A hub model needs no more, since its path names its commit. Its weights need not even be on this disk.
        if not self.hub_name:
            identity += self._describe_weights_and(SMALL_FILES)
        digest = hashlib.sha256(identity.encode())
        name = Path(self.hub_name or self.path.resolve()).name
        return assets_folder(kind) / f"{name}-{digest.hexdigest()[:16]}"

    def weights_version(self) -> str:
        """Returns a value that changes whenever the weight files do. For a hub model, that is its commit."""
        if self.hub_name:
            return self.path.name
        return hashlib.sha256(f"{self.path.resolve()} {self._describe_weights_and([INDEX_FILE])}".encode()).hexdigest()

    def has_shards(self) -> bool:
        """Returns whether the weight files are on this disk."""
        return all((self.path / name).exists() for name in shard_names(self.path))

    def needs_download(self) -> bool:
        return self.hub_name is not None and not self.has_shards()

    def shards(self) -> list[Path]:
        """Returns the paths of the weight files, after downloading them if necessary."""
        names = shard_names(self.path)
        if self.hub_name and not self.has_shards():
            # In the hub's cache, a model's folder is named after its commit.
            _download(self.hub_name, names, revision=self.path.name)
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
    temporary = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        temporary.rename(path)
    except OSError as error:
        log.warning("Cannot save %s: %s", path, error)


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    with hub_errors(name):
        return Path(snapshot_download(name, allow_patterns=files, revision=revision))


@contextlib.contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turns whatever the hub's client raises about the model `name` into a LoadError."""
    try:
        yield
    except GatedRepoError as error:
        raise LoadError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise LoadError(f"{name} is neither a folder nor a model on the Hugging Face hub") from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise LoadError(f"{name} is not a folder, and fetching it from the hub failed: {error}") from error
