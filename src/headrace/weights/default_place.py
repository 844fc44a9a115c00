"""The default place of packed copies, beside the hub's cache: finding a model's copy, listing copies and removing one.

A copy's name is a hash of its source as it was then, small files included. A note beside the copy says which weights it
holds, so that it is still found when only a file such as the chat template has changed.
"""

import contextlib
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError
from headrace.core.files import read_json
from headrace.weights.folder import ModelFolder, assets_folder, save_asset
from headrace.weights.hub import list_weight_files
from headrace.weights.manifest import MANIFEST_FILE, ManifestHeader, PackingFlags, checksum_of, is_packed
from headrace.weights.packed_writer import Staging, disk_bytes, holds_other_files, writer_lock

log = logging.getLogger(__name__)

NAME_HASH_LENGTH = 16


class Note(BaseModel):
    """What a copy in the default place, finished or not, is made from."""

    model: str  # A hub name, or a folder.
    weights_version: str
    config_checksum: str
    flags: PackingFlags


@dataclass(frozen=True)
class ListedCopy:
    path: Path
    model: str
    commit: str | None  # Of a model on the hub.
    flags: PackingFlags | None  # None if neither the manifest nor a note can be read.
    disk_bytes: int
    is_finished: bool


class DefaultPlace:
    """The default place for the copy of one model with one set of flags."""

    def __init__(self, folder: ModelFolder, flags: PackingFlags) -> None:
        self._folder = folder
        self._flags = flags
        self._note = Note(
            model=folder.hub_name or str(folder.path.resolve()),
            weights_version=folder.weights_version(),
            config_checksum=_config_checksum(folder.path),
            flags=flags,
        )

    def find(self) -> Path:
        """Returns the folder of the copy of these weights. If there is none, it returns where one is to be written."""
        own = self._named_for(self._folder)
        if is_packed(own):
            return own
        others = [place for place in _places() if _model_name(place) == _model_name(own)]
        for place in sorted(others, key=is_packed, reverse=True):
            try:
                if self._holds_these_weights(place):
                    return place
            except LoadError as error:
                log.warning("Cannot tell whether %s is a copy of these weights: %s", place, error)
        return own

    def other_flags(self) -> list[PackingFlags]:
        """Returns the flags of this model's finished copies that were made with other flags."""
        copies = [copy for copy in list_copies() if copy.model == self._note.model and copy.is_finished]
        return [copy.flags for copy in copies if copy.flags and copy.flags != self._flags]

    def write_note(self, place: Path) -> None:
        if _read_note(place) != self._note:
            save_asset(_note_path(place), self._note.model_dump_json().encode())

    def _holds_these_weights(self, place: Path) -> bool:
        note = _read_note(place)
        if note is None:
            return self._earlier_copy_holds_these_weights(place)
        if note.model_copy(update={"weights_version": self._note.weights_version}) != self._note:
            return False
        return self._has_same_weights_as(note.weights_version)

    def _has_same_weights_as(self, version: str) -> bool:
        if version == self._note.weights_version:
            return True
        name = self._folder.hub_name
        if name is None:
            return False
        return list_weight_files(name, version) == list_weight_files(name, self._note.weights_version)

    def _earlier_copy_holds_these_weights(self, place: Path) -> bool:
        """Judges a copy that has no note, because an earlier release made it."""
        header = _read_header(place)
        if header is None or header.flags != self._flags or _config_checksum(place) != self._note.config_checksum:
            return False
        if not self._folder.hub_name:
            purpose = "to see whether an earlier packed copy was made from it"
            return header.source == self._folder.saved_fingerprint(purpose)
        for snapshot in self._folder.path.parent.iterdir():
            if self._named_for(ModelFolder(snapshot, self._folder.hub_name)) == place:
                return self._has_same_weights_as(snapshot.name)
        return False

    def _named_for(self, folder: ModelFolder) -> Path:
        settings = f"{self._flags.quantization} {self._flags.dtype}"
        if self._flags.tensor_parallel_size > 1:
            settings += f" {self._flags.tensor_parallel_size}"
        return folder.asset("packed", settings)


def list_copies() -> list[ListedCopy]:
    copies = []
    for place in _places():
        note = _read_note(place)
        header = _read_header(place) or note
        copies.append(
            ListedCopy(
                place,
                model=note.model if note else _model_name(place),
                commit=note.weights_version if note and not Path(note.model).is_absolute() else None,
                flags=header.flags if header else None,
                disk_bytes=disk_bytes(place) + disk_bytes(Staging(place).work),
                is_finished=is_packed(place),
            )
        )
    return copies


def remove_copy(name: str) -> ListedCopy:
    """Removes the listed copy that has this name or path, and whatever an unfinished run left for it.

    Files are only unlinked, so a server that has one open can go on reading it.
    """
    matches = [copy for copy in list_copies() if name == copy.path.name or Path(name) == copy.path]
    if not matches:
        raise LoadError(f"there is no packed copy {name} in {assets_folder('packed')}; `headrace copies` lists them")
    place = matches[0].path
    try:
        with writer_lock(place, wait=False):
            if place.is_symlink() or holds_other_files(place):
                raise LoadError(f"{place} is a link, or holds something other than a packed copy; remove it by hand")
            staging = Staging(place)
            staging.clear()
            if place.exists():
                place.rename(staging.work / "removed")  # No start can then find half of a copy.
                shutil.rmtree(staging.work / "removed")
            _note_path(place).unlink(missing_ok=True)
    except OSError as error:
        raise LoadError(f"cannot remove {place}: {error}") from error
    return matches[0]


def _places() -> list[Path]:
    """Returns the folder of each copy, whether it is finished or not."""
    places = set()
    with contextlib.suppress(OSError):
        for path in assets_folder("packed").iterdir():
            if path.name.startswith(".") and path.suffix == ".partial":
                places.add(path.with_name(path.stem.removeprefix(".")))
            elif is_packed(path):
                places.add(path)
    return sorted(places)


def _model_name(place: Path) -> str:
    return place.name[: -NAME_HASH_LENGTH - 1]


def _note_path(place: Path) -> Path:
    return assets_folder("notes") / f"{place.name}.json"


def _read_note(place: Path) -> Note | None:
    with contextlib.suppress(OSError, ValidationError):
        return Note.model_validate_json(_note_path(place).read_bytes())
    return None


def _read_header(place: Path) -> ManifestHeader | None:
    with contextlib.suppress(LoadError, ValidationError):
        return ManifestHeader.model_validate(read_json(place / MANIFEST_FILE))
    return None


def _config_checksum(folder: Path) -> str:
    return checksum_of([repr(read_json(folder / "config.json")).encode()])
