"""A GGUF file, or a set of splits that act as one: NAME-00001-of-00003.gguf and so on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import Keys

from headrace.core.errors import LoadError
from headrace.weights.gguf.header import Header, read_header
from headrace.weights.gguf.names import split_names
from headrace.weights.gguf.tensor import GgufTensor


@dataclass(frozen=True, eq=False)
class GgufFile:
    paths: tuple[Path, ...]
    metadata: dict[str, Any] = field(repr=False)  # The first split's, as plain Python values and lists.
    tensors: dict[str, GgufTensor] = field(repr=False)  # Those of all splits.
    metadata_checksum: str = ""

    @staticmethod
    def open(path: Path) -> "GgufFile":
        """Reads and checks the headers, but no weights. `path` may be any one of a set of splits."""
        header = read_header(path)
        if not _is_split(header):
            return GgufFile.from_headers({path: header})
        paths = _split_paths(path, header.metadata[Keys.Split.LLM_KV_SPLIT_COUNT])
        return GgufFile.from_headers({each: header if each == path else read_header(each) for each in paths})

    @staticmethod
    def from_headers(headers: dict[Path, Header]) -> "GgufFile":
        """Takes the header of a single file, or those of all splits in order."""
        first = next(iter(headers.values()))
        tensors = _merge_splits(headers) if len(headers) > 1 or _is_split(first) else first.tensors
        return GgufFile(tuple(headers), first.metadata, tensors, first.checksum)


def _is_split(header: Header) -> bool:
    """`llama-gguf-split --merge` leaves a count of 0."""
    return header.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, 0) not in (0, 1)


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
        others = f", along with {len(missing) - 1} more" if len(missing) > 1 else ""
        raise LoadError(f"the split {missing[0]} is missing{others}; all {count} splits must be in one folder")
    return paths


def _merge_splits(headers: dict[Path, Header]) -> dict[str, GgufTensor]:
    paths = list(headers)
    num_tensors = headers[paths[0]].metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT)
    tensors: dict[str, GgufTensor] = {}
    for index, (path, header) in enumerate(headers.items()):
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
