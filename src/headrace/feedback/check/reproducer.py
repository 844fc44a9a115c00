"""A failing case as a file, which `headrace check FILE` runs without the model. docs/reports.md has the format."""

import pickle
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.plan import SamplingMetadata, SnapshotSave, Span
from headrace.core.state import Format, KVOwners, PerSequence, PerToken, PerWindow, ReplayBuffer
from headrace.feedback.calls import OP_PARAMETERS, OpCall
from headrace.feedback.check.case import OpCase
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.types import Activation, Decay, Norm, Router, Routing, Selection, StreamGates

VERSION = 1
SUFFIX = ".case"
_KINDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(
            OpCase,
            OpCall,
            Span,
            SnapshotSave,
            SamplingMetadata,
            KVOwners,
            PerToken,
            PerSequence,
            PerWindow,
            ReplayBuffer,
        ),
        *(Matrix, MatrixShape, Norm, Decay, StreamGates, Router, Routing, Selection),
    )
}


def save(case: OpCase, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        torch.save({"version": VERSION, "case": _plain(case)}, file)


def load(path: Path) -> OpCase:
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if stored["version"] != VERSION:
            raise LoadError(f"{path} has version {stored['version']}, and this Headrace reads version {VERSION}")
        case: OpCase = _typed(stored["case"])
        OP_PARAMETERS[case.call.op]
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not a case that `headrace check` saved: {type(error).__name__}") from error
    return case


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()  # or a view would take its whole storage along
    if isinstance(value, Format | Activation):
        return {"kind": type(value).__name__, "name": value.name}
    if is_dataclass(value):
        own = {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
        return {"kind": type(value).__name__, "fields": own}
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    if isinstance(value, bytes):
        return {"kind": "bytes", "hex": value.hex()}
    return type(value)(map(_plain, value)) if isinstance(value, list | tuple) else value


def _typed(value: Any) -> Any:
    match value:
        case {"kind": "Format", "name": name}:
            return Format[name]
        case {"kind": "Activation", "name": name}:
            return Activation[name]
        case {"kind": "bytes", "hex": digits}:
            return bytes.fromhex(digits)
        case {"kind": kind, "fields": own}:
            return _KINDS[kind](**_typed(own))
        case dict():
            return {name: _typed(x) for name, x in value.items()}
        case list() | tuple():
            return type(value)(map(_typed, value))
    return value
