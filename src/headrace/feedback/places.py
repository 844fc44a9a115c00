"""Short names, for reports, of source lines and of the modules of a model."""

import re
from functools import cache
from pathlib import PurePath
from types import FrameType


def source_of(frame: FrameType) -> str:
    """Returns a stack frame's file and line, such as `headrace/worker/runner.py:68`."""
    return f"{_short_path(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def _short_path(path: str) -> str:
    """Keeps a path from its last `headrace` folder on. Of any other path, it keeps the file and its folder."""
    parts = PurePath(path).parts
    first = max((index for index, part in enumerate(parts) if part == "headrace"), default=len(parts) - 2)
    return "/".join(parts[max(first, 0) :])


def in_any_layer(name: str) -> str:
    """Drops the decoder layer from a weight's name: `model.layers.7.mlp.down` becomes `mlp.down`."""
    return re.sub(r"^.*\blayers\.\d+\.?", "", name)


def layer_of(name: str) -> str:
    """Keeps only the decoder layer: `model.layers.7.mlp.down` becomes `layers.7`. Other names are unchanged."""
    match = re.search(r"\blayers\.\d+", name)
    return match[0] if match else name


def layer_index_of(name: str) -> int | None:
    """Returns 7 for `model.layers.7.mlp.down`, and None for a name outside the decoder layers."""
    match = re.search(r"\blayers\.(\d+)", name)
    return int(match[1]) if match else None
