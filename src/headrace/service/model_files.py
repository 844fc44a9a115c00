"""Turns a MODEL argument into a `ModelFolder`.

A GGUF file has no config.json or tokenizer.json. Those are derived from its metadata and written to a folder of their
own, so the rest of Headrace reads them as it does a checkpoint's.
"""

import atexit
import contextlib
import json
import logging
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import xxhash
from gguf import Keys

from headrace.core.errors import LoadError
from headrace.core.files import read_json
from headrace.models.gguf import config_files
from headrace.models.registry import Architecture
from headrace.text import gguf as gguf_text
from headrace.weights.folder import ModelFolder, assets_folder, write_atomically
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.source import GgufSource, find_gguf, without_hub_address

log = logging.getLogger(__name__)

SIZES_FILE = "sizes.json"  # The size of each derived file. It is written last, and shows that the folder is whole.

# These take tens of megabytes as Python objects, and only the tokenizer's derivation needs them.
VOCABULARY_KEYS = (Keys.Tokenizer.LIST, Keys.Tokenizer.MERGES, Keys.Tokenizer.SCORES, Keys.Tokenizer.TOKEN_TYPE)


def find_model(model: str | Path, revision: str | None = None) -> ModelFolder:
    """Finds a model in any format. Of one on the hub, it downloads no weights yet.

    `revision` is a branch, tag or commit of a hub model.
    """
    folder = _find(model, revision)
    if revision and folder.commit is None:
        log.warning("--revision has no effect, because %s is on this disk and not on the hub", model)
    elif revision and revision != folder.commit:
        log.info("Revision %s is commit %s", revision, folder.commit)
    return folder


def _find(model: str | Path, revision: str | None) -> ModelFolder:
    source = find_gguf(model, revision)
    if source is None:
        return ModelFolder.find(without_hub_address(model) if isinstance(model, str) else model, revision)
    folder = _derive_with_images(source) or _derive(source)
    for key in VOCABULARY_KEYS:
        source.model.metadata.pop(key, None)
    return folder


def _derive_with_images(source: GgufSource) -> ModelFolder | None:
    """Uses the first mmproj that fits the model. One that does not is no reason to refuse the model itself."""
    for mmproj in source.open_mmprojs():
        try:
            folder = _derive(replace(source, mmproj=mmproj))
            _check_image_token(folder.path, source.model)
            return folder
        except LoadError as error:
            _derive(source)  # If the fault is the model's own, this raises it.
            log.warning("Not using %s for images: %s", mmproj.paths[0].name, error)
    return None


def _check_image_token(folder: Path, model: GgufFile) -> None:
    """A text model may have the shapes of a vision model that was made from it, as SmolLM2 has SmolVLM's."""
    processor = Architecture.read(folder).multimodal_processor(folder)
    if processor and processor.placeholders["image"] not in model.metadata[Keys.Tokenizer.LIST]:
        raise LoadError(f"the model's vocabulary has no {processor.placeholders['image']}")


def _derive(source: GgufSource) -> ModelFolder:
    """Headers are usually enough. A model is downloaded now only if a part of its configuration is in a tensor."""
    try:
        return _write_folder(source)
    except LoadError as error:
        if not (source.needs_download() and isinstance(error.__cause__, FileNotFoundError)):
            raise
    source.download()
    return _write_folder(source)


def _write_folder(source: GgufSource) -> ModelFolder:
    """The configuration is cheap, and is derived at each start. The tokenizer is derived only if its folder is new."""
    model = source.model
    files = {name: json.dumps(fields, indent=2) for name, fields in config_files(model, source.mmproj).items()}
    key = xxhash.xxh3_128_hexdigest(json.dumps([files, model.metadata_checksum, _tokenizer_code_version()]).encode())
    path = assets_folder("gguf") / key
    if not _is_whole(path):
        path = _save(path, files | gguf_text.tokenizer_files(model.metadata))
    return ModelFolder(path, gguf=source)


@cache
def _tokenizer_code_version() -> str:
    """Hashes the code that derives the tokenizer, so that no other version's result is ever reused."""
    modules = sorted(Path(gguf_text.__file__).parent.glob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in modules))


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(LoadError, OSError):
        sizes = read_json(folder / SIZES_FILE)
        return bool(sizes) and all((folder / name).stat().st_size == size for name, size in sizes.items())
    return False


def _save(folder: Path, files: dict[str, str]) -> Path:
    """Returns the folder, or a temporary one if that cannot be written. Concurrent starts write the same bytes."""
    contents = {name: text.encode() for name, text in files.items()}
    contents[SIZES_FILE] = json.dumps({name: len(content) for name, content in contents.items()}).encode()
    try:
        _write_all(folder, contents)
        return folder
    except OSError as error:
        log.warning("Cannot save the model's tokenizer in %s (%s), so each start derives it", folder, error.strerror)
    try:
        folder = Path(tempfile.mkdtemp(prefix="headrace-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _write_all(folder, contents)
    except OSError as error:
        raise LoadError(f"cannot write the model's tokenizer to a temporary folder either: {error.strerror}") from error
    return folder


def _write_all(folder: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        write_atomically(folder / name, content)
