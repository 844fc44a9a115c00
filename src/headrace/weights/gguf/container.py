"""A GGUF file, or a set of splits that act as one: NAME-00001-of-00003.gguf and so on."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import Keys

from headrace.core.errors import LoadError
from headrace.weights.gguf.header import Header, read_header
from headrace.weights.gguf.tensor import GgufTensor

_SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class GgufFile:
    paths: tuple[Path, ...]
    metadata: dict[str, Any] = field(repr=False)  # The first split's, as plain Python values and lists.
    tensors: dict[str, GgufTensor] = field(repr=False)  # Those of all splits.

    @staticmethod
    def open(path: Path) -> "GgufFile":
        """Reads and checks the headers, but no weights. `path` may be any one of a set of splits."""
        header = read_header(path)
        count = header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, 0)
        if count in (0, 1):  # `llama-gguf-split --merge` leaves a count of 0.
            return GgufFile((path,), header.metadata, header.tensors)

        paths = _split_paths(path, count)
        headers = [header if each == path else read_header(each) for each in paths]
        return GgufFile(paths, headers[0].metadata, _merge_splits(paths, headers))


def split_names(name: str) -> list[str]:
    """Returns the names of all the splits in a file's set, in order. A file that is not a split is a set of one."""
    match = _SPLIT_NAME.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def model_stem(name: str) -> str:
    """Returns a file's name without `.gguf`, and without the numbers of a split."""
    match = _SPLIT_NAME.fullmatch(name)
    return match["stem"] if match else re.sub(r"(?i)\.gguf$", "", name)


def _split_paths(path: Path, count: object) -> tuple[Path, ...]:
    """The splits lie beside `path`. If it is a link with another name, they lie beside the file that it leads to."""
    while len(split_names(path.name)) != count and path.is_symlink():
        path = path.parent / path.readlink()
    names = split_names(path.name)
    if len(names) != count:
        raise LoadError(
            f"{path} is one of {str(count)[:20]} splits, but its name does not lead to the others; the splits need "
            "their original names, of the form NAME-00001-of-00003.gguf"
        )
    paths = tuple(path.with_name(name) for name in names)
    missing = [each for each in paths if not each.exists()]
    if missing:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise LoadError(f"the split {missing[0]} is missing{others}; all {count} splits must be in one folder")
    return paths


def _merge_splits(paths: tuple[Path, ...], headers: list[Header]) -> dict[str, GgufTensor]:
    num_tensors = headers[0].metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
    tensors: dict[str, GgufTensor] = {}
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        expected = {
            Keys.Split.LLM_KV_SPLIT_NO: index,
            Keys.Split.LLM_KV_SPLIT_COUNT: len(paths),
            Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT: num_tensors,
        }
        for key, value in expected.items():
            if header.metadata.get(key) != value:
                found = str(header.metadata.get(key, "absent"))[:20]
                raise LoadError(f"{path} does not belong in this set of splits: its {key} is {found}, and not {value}")
        for name, tensor in header.tensors.items():
            if name in tensors:
                raise LoadError(f"{name} is in both {tensors[name].path.name} and {path.name}")
            tensors[name] = tensor
    if len(tensors) != num_tensors:
        raise LoadError(f"the splits of {paths[0]} have {len(tensors)} tensors, and should have {num_tensors}")
    return tensors
