"""Short names for places in a model and in the source."""

import re
from functools import cache
from pathlib import PurePath
from types import FrameType


def source_of(frame: FrameType) -> str:
    """The file and line, with no more of the path than tells the file apart."""
    return f"{_shortened(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def _shortened(path: str) -> str:
    parts = PurePath(path).parts
    first = max((index for index, part in enumerate(parts) if part == "headrace"), default=len(parts) - 2)
    return "/".join(parts[max(first, 0) :])


def in_any_layer(name: str) -> str:
    """`model.layers.7.mlp.down` becomes `mlp.down`."""
    return re.sub(r"^.*\blayers\.\d+\.?", "", name)


def layer_of(name: str) -> str:
    """`model.layers.7.mlp.down` becomes `layers.7`. What is in no layer keeps its name."""
    return match[0] if (match := re.search(r"\blayers\.\d+", name)) else name
