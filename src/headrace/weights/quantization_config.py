"""Parses the `quantization_config` of a config.json: block FP8, or compressed-tensors with 8-bit weights."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError, describe_validation_error

COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "dense")


class _ConfigGroup(BaseModel):
    format: str | None = None
    weights: dict[str, Any] | None = None


class _CompressedTensorsConfig(BaseModel):
    format: str | None = None
    config_groups: dict[str, _ConfigGroup | list[str]] | None = None  # A list holds the targets of a preset scheme.
    transform_config: dict[str, Any] | None = None


def read_fp8_block(config: dict[str, Any]) -> tuple[int, int] | None:
    """Returns the rows and columns that share a scale in block FP8, or None. It refuses unsupported quantisations."""
    settings = config.get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise LoadError(f"quantization_config must be an object, not {settings!r}")
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors_block(settings)
    if method not in (None, "fp8"):
        raise LoadError(f"the quantisation {method!r} is not supported; use BF16, block FP8 or compressed-tensors INT8")
    size = settings.get("weight_block_size")
    return None if size is None else _block_size("weight_block_size", size)


def _compressed_tensors_block(settings: dict[str, Any]) -> tuple[int, int] | None:
    try:
        config = _CompressedTensorsConfig.model_validate(settings)
    except ValidationError as error:
        raise LoadError(
            f"quantization_config is not valid for compressed-tensors: {describe_validation_error(error)}"
        ) from error
    groups = [_as_group(name, group) for name, group in (config.config_groups or {}).items()]
    formats = [group.format for group in groups] if config.format == "mixed-precision" else [config.format]
    for stored in formats:
        if stored not in COMPRESSED_FORMATS:
            raise LoadError(f"the compressed-tensors format {stored!r} is not supported, only 8-bit weights are")
    if config.transform_config:
        raise LoadError("compressed-tensors checkpoints with a transform_config are not supported")
    blocks = set()
    for group in groups:
        size = group.weights.get("block_structure") if group.weights else None
        if isinstance(size, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", size):
            size = [int(number) for number in size.split("x")]
        if size is not None:
            blocks.add(_block_size("block_structure", size))
    if len(blocks) > 1:
        raise LoadError(f"config_groups with different values of block_structure are not supported: {sorted(blocks)}")
    return blocks.pop() if blocks else None


def _as_group(name: str, group: _ConfigGroup | list[str]) -> _ConfigGroup:
    if isinstance(group, _ConfigGroup):
        return group
    return _ConfigGroup(weights={"block_structure": [128, 128]} if name.upper() == "FP8_BLOCK" else None)


def _block_size(field: str, size: object) -> tuple[int, int]:
    match size:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case _:
            raise LoadError(f"{field} must be two positive numbers, not {size!r}")
