"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import hashlib
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from headrace.core.errors import LoadError
from headrace.weights.shards import INDEX_FILE, shard_names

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
        digest = hashlib.sha256(f"{settings} {self.path.resolve()}".encode())
        # A hub model needs no more, since its path names its commit. Its weights need not even be on this disk.
        if not self.hub_name:
            for path in sorted(self.path.iterdir()):
                if path.name in SMALL_FILES or path.suffix in (".safetensors", ".bin"):
                    with contextlib.suppress(OSError):
                        status = path.stat()
                        digest.update(f"{path.name} {status.st_size} {status.st_mtime_ns}".encode())
        name = Path(self.hub_name or self.path.resolve()).name
        return assets_folder(kind) / f"{name}-{digest.hexdigest()[:16]}"

    def has_shards(self) -> bool:
        """Returns whether the weight files are on this disk."""
        return all((self.path / name).exists() for name in shard_names(self.path))

    def shards(self) -> list[Path]:
        """Returns the paths of the weight files, after downloading them if necessary."""
        names = shard_names(self.path)
        if self.hub_name and not self.has_shards():
            # In the hub's cache, a model's folder is named after its commit.
            _download(self.hub_name, names, revision=self.path.name)
        return [self.path / name for name in names]


def assets_folder(kind: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "headrace" / kind


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except GatedRepoError as error:
        raise LoadError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (HFValidationError, RepositoryNotFoundError) as error:
        raise LoadError(f"{name} is neither a folder nor a model on the Hugging Face hub") from error
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise LoadError(f"{name} is not a folder, and fetching it from the hub failed: {error}") from error
