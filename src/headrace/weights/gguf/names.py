"""Chooses a model and its mmproj among the GGUF files of a folder or a hub repository, by their names alone.

A name is a path from the top of that folder or repository, such as `UD-Q2_K_XL/GLM-UD-Q2_K_XL-00001-of-00003.gguf`.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from headrace.core.errors import LoadError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # As in llama.cpp, a hub name without a tag means the first of these that exists.
MMPROJ_TYPES = ("bf16", "f16", "f32", "q8_0")  # From the most wanted to the least. A vision tower runs in BF16.
MAX_LISTED = 40

_SPLIT = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
# These are published beside models: vision towers, importance matrices, and llama.cpp's separate draft models.
_COMPANION = re.compile(r"mmproj|(^|[-._])imatrix([-._]\w+)?\.gguf$|^(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
_VARIANT_WORDS = ("ud", "i1", "imat", "imatrix")  # These say how a file was quantised, and not which model it is.
_VARIANT = re.compile(rf"(^|[-./])({'|'.join(_VARIANT_WORDS)})[-.]", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])((ud-)?[it]?q\d(_[a-z0-9]+)+|b?fp?(16|32)|mxfp4(_moe)?)(?![a-z0-9])", re.IGNORECASE)


def split_tag(model: str) -> tuple[str, str]:
    """Splits `owner/repo:TAG` or `FOLDER:TAG`. The tag is empty if there is none."""
    name, colon, tag = model.rpartition(":")
    return (name, tag) if colon else (model, "")


def is_gguf_name(name: str) -> bool:
    """Hidden files are left out, because macOS puts a `._NAME` beside each file on some disks."""
    return name.lower().endswith(".gguf") and not any(part.startswith(".") for part in name.split("/"))


def split_names(name: str) -> list[str]:
    """Returns the names of all the splits in a file's set, in order. A file that is not a split is a set of one."""
    match = _SPLIT.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def list_models(names: Iterable[str]) -> list[str]:
    """Returns one name for each model. That is its merged file if there is one, or else its first split."""
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (_stem(name), len(name), name)):
        if not _is_companion(name):
            models.setdefault(_stem(name), name)
    return list(models.values())


def choose_model(where: str, names: Sequence[str], tag: str | None, default_tags: Sequence[str] = ()) -> str:
    """Returns the model that `tag` names. Without one, it is the only model, or the first that a default tag names."""
    models = list_models(names)
    if not models:
        raise LoadError(f"{where} has no GGUF model, only {_listed(sorted(names))}")
    if tag:
        matches = _match_tag(models, tag)
        if not matches:
            raise LoadError(f"{where} has no GGUF file for {tag!r}; it has {_listed(_tags(models, models))}")
    else:
        matches = next(filter(None, (_match_tag(models, each) for each in default_tags)), models)
    if len(matches) > 1:
        tags = _tags(matches if tag else models, models)
        raise LoadError(f"{where} has several GGUF models; choose one, as in {where}:{tags[0]}, from {_listed(tags)}")
    return matches[0]


def rank_mmprojs(model: str, names: Iterable[str]) -> list[str]:
    """Returns the mmproj files in the model's folder and in those above it, with the likeliest and nearest first."""
    model_path = PurePosixPath(model)

    def rank(path: PurePosixPath) -> tuple[int, int, int, str]:
        stored_type = (_type_in(path.name) or "").lower()
        preference = MMPROJ_TYPES.index(stored_type) if stored_type in MMPROJ_TYPES else len(MMPROJ_TYPES)
        return -len(path.parts), -len(model_words(path.name) & model_words(model_path.name)), preference, str(path)

    paths = [path for path in map(PurePosixPath, names) if "mmproj" in path.name.lower()]
    return [str(path) for path in sorted(paths, key=rank) if path.parent in model_path.parents]


def model_words(name: str) -> set[str]:
    """Returns the words that say which model a file is for. `mmproj-Qwen3.5-4B-F16.gguf` has qwen3.5 and 4b."""
    words = re.findall(r"(?:[a-z0-9]|(?<=\d)\.(?=\d))+", _TYPE.sub("", _stem(name)).lower())
    return set(words) - {"mmproj", "model", "gguf"}


def is_quantization_folder(folder_name: str) -> bool:
    """Large repositories have a folder for each quantisation, and the mmproj above them."""
    return _TYPE.fullmatch(folder_name) is not None


def _is_companion(name: str) -> bool:
    file_name = PurePosixPath(name).name
    if _type_in(file_name):  # An importance matrix has no type, but a file that was quantised with one may say so.
        file_name = file_name.lower().replace("imatrix", "")
    return _COMPANION.search(file_name) is not None


def _match_tag(models: list[str], tag: str) -> list[str]:
    """A tag is a file's name, or whole words of it, so F16 does not match BF16, nor Q4_K match Q4_K_M."""
    exact = [name for name in models if _stem(name).lower() == _stem(tag).lower()]
    pattern = re.compile(rf"(^|[-._/ ]){re.escape(_stem(tag))}($|[-./ ])", re.IGNORECASE)
    matches = exact or [name for name in models if pattern.search(_stem(name))]
    # Q4_K_M means `x-Q4_K_M` rather than `x-UD-Q4_K_M`, but not rather than `y-UD-Q4_K_M`.
    plain = [name for name in matches if not _VARIANT.search(name)]
    return plain if plain and _are_one_model(matches) else matches


def _are_one_model(names: list[str]) -> bool:
    """Returns whether the names differ only in their quantisation. A folder such as llama.cpp's cache mixes models."""
    return len({frozenset(model_words(name).difference(_VARIANT_WORDS)) for name in names}) == 1


def _tags(chosen: list[str], models: list[str]) -> list[str]:
    """Returns a tag for each chosen model: their types if nothing else sets them apart, or else their names."""
    types = [_type_in(name) or name for name in chosen]
    are_enough = all(_match_tag(models, tag) == [name] for tag, name in zip(types, chosen, strict=True))
    return types if are_enough and _are_one_model(chosen) else chosen


def _type_in(name: str) -> str | None:
    types = [match[0] for match in _TYPE.finditer(name)]
    return types[-1] if types else None


def _stem(name: str) -> str:
    """Drops `.gguf`, and the numbers of a split."""
    match = _SPLIT.fullmatch(name)
    return match["stem"] if match else re.sub(r"(?i)\.gguf$", "", name)


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MAX_LISTED} more" if len(items) > MAX_LISTED else ""
    return ", ".join(items[:MAX_LISTED]) + more
