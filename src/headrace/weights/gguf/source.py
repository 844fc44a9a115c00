"""Finds the GGUF files that a MODEL argument means, on this disk or on the Hugging Face hub."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gguf import Keys

from headrace.core.errors import LoadError
from headrace.core.model_names import HUB_ADDRESS
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.header import has_gguf_magic
from headrace.weights.gguf.hub import HubSnapshot, has_cached_safetensors
from headrace.weights.gguf.names import (
    DEFAULT_TAGS,
    choose_model,
    is_gguf_name,
    is_quantization_folder,
    list_models,
    model_words,
    rank_mmprojs,
    split_tag,
)
from headrace.weights.manifest import is_packed
from headrace.weights.shards import INDEX_FILE

log = logging.getLogger(__name__)

MMPROJ_ARCHITECTURE = "clip"


@dataclass(frozen=True)
class GgufSource:
    """A model's GGUF files. If they are on the hub, only their headers may have been read so far."""

    model: GgufFile
    mmproj_candidates: tuple[Path, ...]  # The files beside the model that may be its vision tower, likeliest first.
    hub: HubSnapshot | None = None
    mmproj: GgufFile | None = None

    def __post_init__(self) -> None:
        if self.model.metadata.get(Keys.General.ARCHITECTURE) == MMPROJ_ARCHITECTURE:
            raise LoadError(
                f"{self.model.paths[0]} is an mmproj, which has only a vision tower; give the model's own GGUF file, "
                "and keep this one beside it"
            )

    @property
    def paths(self) -> list[Path]:
        return [*self.model.paths, *(self.mmproj.paths if self.mmproj else ())]

    @property
    def location(self) -> str:
        """A MODEL argument that means these same files in any process."""
        first = self.model.paths[0]
        return f"{self.hub.repo}:{self.hub.name_of(first)}" if self.hub else str(first)

    def needs_download(self) -> bool:
        return self.hub is not None and not all(path.exists() for path in self.paths)

    def download(self) -> None:
        if self.hub:
            self.hub.download(self.paths)

    def open_mmprojs(self) -> Iterator[GgufFile]:
        """Yields the candidates that can be read. One folder may hold many models, so their names must agree too."""
        for path in self.mmproj_candidates:
            try:
                mmproj = self.hub.open(path) if self.hub else GgufFile.open(path)
            except LoadError as error:
                log.warning("Not using %s for images: %s", path.name, error)
                continue
            if self.hub or not _names_another_model(mmproj, self.model):
                yield mmproj
            else:
                log.info("Not using %s for images: it is named for another model", path.name)


def find_gguf(model: str | Path, revision: str | None = None) -> GgufSource | None:
    """Returns None if `model` does not mean GGUF files, so that it may be a safetensors checkpoint or a packed copy."""
    try:
        return _find(model, revision)
    except OSError as error:  # Even asking whether a file exists fails in a folder that this user may not enter.
        raise LoadError(f"cannot read {error.filename or model}: {error.strerror}") from error


def _find(model: str | Path, revision: str | None) -> GgufSource | None:
    path = Path(model).expanduser()
    if path.is_dir():
        return _find_in_folder_unless_safetensors(path)
    if path.exists():
        return _open_file(path)

    name, tag = split_tag(HUB_ADDRESS.sub("", str(model)))
    folder = Path(name).expanduser()
    if name and tag and folder.is_dir():
        source = _find_in_folder(folder, tag)
        if source is None:
            raise LoadError(f"the folder {folder} has no GGUF files, so the tag {tag!r} does not apply")
        return source
    if not tag and name.lower().endswith(".gguf"):
        raise LoadError(f"there is no file {model}; a GGUF file on the hub is given as owner/repo:{path.name}")
    if isinstance(model, Path) or name.startswith((".", "/", "~")):
        return None
    if tag and "/" not in name:
        raise LoadError(
            f"{model} looks like an Ollama name. Give a GGUF repository on the Hugging Face hub, as in "
            f"unsloth/Qwen3-8B-GGUF:Q4_K_M, or the file that `ollama show --modelfile {model}` names after FROM"
        )
    if tag:
        return _find_on_hub(name, None if tag == "latest" else tag, revision)
    return _find_on_hub_unless_safetensors(name, revision)


def without_hub_address(model: str) -> str:
    """Drops the `hf.co/` with which Ollama writes a hub name, or the start of the model's address in a browser."""
    return model if Path(model).exists() else HUB_ADDRESS.sub("", model)


def _find_in_folder_unless_safetensors(folder: Path) -> GgufSource | None:
    has_config = (folder / "config.json").exists()
    has_other_weights = any(folder.glob("*.safetensors")) or (folder / INDEX_FILE).exists() or is_packed(folder)
    if has_config and has_other_weights:
        return None
    source = _find_in_folder(folder, tag=None)
    if not (source or has_config or has_other_weights):
        raise LoadError(f"the folder {folder} has no config.json, and no GGUF file in it or one level down")
    return source


def _find_in_folder(folder: Path, tag: str | None) -> GgufSource | None:
    names = _gguf_names(folder, "*")
    if tag or not list_models(names):
        names += _gguf_names(folder, "*/*")
    else:
        names += [name for name in _gguf_names(folder, "*/*") if is_quantization_folder(name.partition("/")[0])]
    return _open_file(folder / choose_model(str(folder), names, tag)) if names else None


def _open_file(path: Path) -> GgufSource:
    if not path.is_file() or not (path.suffix.lower() == ".gguf" or has_gguf_magic(path)):
        raise LoadError(
            f"{path} is not a GGUF file; for a safetensors checkpoint, give the folder that holds its config.json"
        )
    path = path.absolute()  # Links are not followed, because their targets in the hub's cache have lost their names.
    model = GgufFile.open(path)
    top = path.parent
    names = _gguf_names(top, "*")
    if is_quantization_folder(top.name):
        names = [f"{top.name}/{name}" for name in names] + _gguf_names(top.parent, "*")
        top = top.parent
    mmprojs = rank_mmprojs(path.relative_to(top).as_posix(), names)
    return GgufSource(model, tuple(top / name for name in mmprojs))


def _gguf_names(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    return [name for name in names if is_gguf_name(name) and (folder / name).is_file()]


def _names_another_model(mmproj: GgufFile, model: GgufFile) -> bool:
    """Shapes cannot tell apart two models of one size, but the names of their files usually do."""
    model_name = model.metadata.get(Keys.General.NAME)
    if model_name and model_name == mmproj.metadata.get(Keys.General.NAME):
        return False
    return not model_words(mmproj.paths[0].name) <= model_words(model.paths[0].name) | model_words(str(model_name))


def _find_on_hub(repo: str, tag: str | None, revision: str | None) -> GgufSource:
    try:
        snapshot = HubSnapshot.fetch(repo, revision)
    except LoadError as error:
        source = _find_in_hub_cache(repo, tag, revision)
        if source is None:
            raise LoadError(f"{error}; the hub's cache has no GGUF file for {tag or 'it'} either") from error
        return source
    if not snapshot.sizes:
        raise LoadError(f"{repo} has no GGUF files; for its safetensors checkpoint, leave out the colon and the tag")
    return _open_on_hub(snapshot, choose_model(repo, list(snapshot.sizes), tag, DEFAULT_TAGS))


def _find_on_hub_unless_safetensors(repo: str, revision: str | None) -> GgufSource | None:
    if has_cached_safetensors(repo, revision):
        return None
    try:
        snapshot = HubSnapshot.fetch(repo, revision)
    except LoadError:
        return _find_in_hub_cache(repo, None, revision)  # If that has none, the search for safetensors says why.
    if snapshot.has_safetensors or not snapshot.sizes:
        return None
    return _open_on_hub(snapshot, choose_model(repo, list(snapshot.sizes), None, DEFAULT_TAGS))


def _find_in_hub_cache(repo: str, tag: str | None, revision: str | None) -> GgufSource | None:
    for snapshot in HubSnapshot.cached(repo, revision):
        name = None
        with contextlib.suppress(LoadError):
            name = choose_model(repo, list(snapshot.sizes), tag, DEFAULT_TAGS)
        if name:
            return _open_on_hub(snapshot, name)
    return None


def _open_on_hub(snapshot: HubSnapshot, name: str) -> GgufSource:
    mmprojs = tuple(snapshot.path / each for each in rank_mmprojs(name, snapshot.sizes))
    return GgufSource(snapshot.open(snapshot.path / name), mmprojs, snapshot)
