"""The options for a model, which a packed copy completes with the flags that made it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.core.options import Options
from headrace.weights.manifest import is_packed


def options_for(model: str | Path, given: Mapping[str, Any]) -> Options:
    """Validates the options that the user gave. If `model` is a packed copy, its flags replace the defaults.

    A given value that differs from the copy's is kept here, and is refused when the weights are opened.
    """
    return Options(**(packed_flags(model) | dict(given)))


def packed_flags(model: str | Path) -> dict[str, Any]:
    """Returns the options that made `model`, or none if it is not a packed copy."""
    folder = Path(model).expanduser()
    if not is_packed(folder):
        return {}
    from headrace.service.packed_copies import read_manifest  # This imports torch, which bad flags need not wait for.

    return read_manifest(folder).flags.model_dump()
