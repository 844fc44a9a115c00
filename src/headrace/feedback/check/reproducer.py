"""Saves and loads `.case` files: failing op calls that `headrace check FILE` runs without the model.

docs/formats.md describes the format.
"""

import pickle
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.plan import SamplingMetadata, SnapshotSave, Span
from headrace.core.state import Format, KVOwners, PerSequence, PerToken, PerWindow, ReplayBuffer
from headrace.feedback.calls import OP_PARAMETERS, OpCall
from headrace.feedback.check.case import OpCase
from headrace.ops.gguf_matrix import GgufShape, GgufType, Segment
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.types import Activation, Decay, Norm, Router, Routing, Selection, StreamGates

VERSION = 1
SUFFIX = ".case"

# The tag that a file gives each type. Tags are part of the format, so they stay the same when a class is renamed.
TYPES_BY_TAG: dict[str, Any] = {
    "Case": OpCase,
    "Call": OpCall,
    "Span": Span,
    "Save": SnapshotSave,
    "Draw": SamplingMetadata,
    "Keepers": KVOwners,
    "PerToken": PerToken,
    "PerSequence": PerSequence,
    "PerWindow": PerWindow,
    "Ring": ReplayBuffer,
    "Matrix": Matrix,
    "MatrixShape": MatrixShape,
    "GgufShape": GgufShape,
    "Segment": Segment,
    "GgufType": GgufType,
    "Norm": Norm,
    "Decay": Decay,
    "StreamGates": StreamGates,
    "Router": Router,
    "Routing": Routing,
    "Selection": Selection,
    "Format": Format,
    "Activation": Activation,
}
_TAGS_BY_TYPE = {stored_type: tag for tag, stored_type in TYPES_BY_TAG.items()}
# A file stores a dataclass's fields under their own names, except for these, which are listed by tag and field name.
_STORED_FIELD_NAMES = {("Span", "images"): "pictures"}
_UNSTORED_FIELDS = {("Matrix", "stream"), ("Routing", "predicted")}  # A case holds its experts itself.
_FIELD_NAMES = {(tag, stored_name): name for (tag, name), stored_name in _STORED_FIELD_NAMES.items()}


def save(case: OpCase, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        torch.save({"version": VERSION, "case": _encode(case)}, file)


def load(path: Path) -> OpCase:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if stored["version"] != VERSION:
            raise LoadError(f"{path} has version {stored['version']}, and this Headrace reads version {VERSION}")
        case: OpCase = _decode(stored["case"])
        if case.call.op not in OP_PARAMETERS:
            raise LoadError(f"{path} is not a case that this Headrace can run: it has no op {case.call.op!r}")
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not a case that `headrace check` saved: {type(error).__name__}") from error
    return case


def _encode(value: Any) -> Any:
    """Turns a value into the tensors and plain containers that `torch.load` reads with `weights_only`."""
    if isinstance(value, Tensor):
        return value.clone()  # `torch.save` would store the whole storage behind a view.
    if isinstance(value, Enum):
        return {"kind": _TAGS_BY_TYPE[type(value)], "name": value.name}
    if is_dataclass(value):
        tag = _TAGS_BY_TYPE[type(value)]
        stored_fields = {
            _STORED_FIELD_NAMES.get((tag, field.name), field.name): _encode(getattr(value, field.name))
            for field in fields(value)
            if (tag, field.name) not in _UNSTORED_FIELDS
        }
        return {"kind": tag, "fields": stored_fields}
    if isinstance(value, bytes):
        return {"kind": "bytes", "hex": value.hex()}
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_encode, value))
    return value


def _decode(value: Any) -> Any:
    """Reverses `_encode`."""
    match value:
        case {"kind": "Format" | "Activation" | "GgufType" as tag, "name": name}:
            return TYPES_BY_TAG[tag][name]
        case {"kind": "bytes", "hex": digits}:
            return bytes.fromhex(digits)
        case {"kind": tag, "fields": stored_fields}:
            arguments = {_FIELD_NAMES.get((tag, name), name): _decode(item) for name, item in stored_fields.items()}
            return TYPES_BY_TAG[tag](**arguments)
        case dict():
            return {key: _decode(item) for key, item in value.items()}
        case list() | tuple():
            return type(value)(map(_decode, value))
    return value
