"""A checkpoint under one spelling and in floating point, however it is stored."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.sizes import ceil_div
from headrace.weights.schema import Alias, Schema
from headrace.weights.shards import DTYPES, StoredTensor

EIGHT_BIT = ("F8_E4M3", "I8")
SCALE_ENDINGS = ("_scale_inv", "_scale")  # block FP8, and compressed-tensors; both multiply
# Calibrated scales of activations and caches. Ours are computed as the model runs.
CALIBRATION_ENDINGS = (".input_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class _Source:
    """Where one of the schema's tensors is stored."""

    stored: StoredTensor
    first: int  # element
    scales: StoredTensor | None
    block: tuple[int, int]  # what one scale covers
    names: tuple[str, ...]  # of the stored tensors


class Checkpoint:
    """Checks every stored tensor against the schema before any is read."""

    def __init__(self, stored: dict[str, StoredTensor], schema: Schema, block: tuple[int, int] | None) -> None:
        self._stored, self._schema = stored, schema
        self._sources: dict[str, _Source] = {}
        faults = [fault for name in stored if (fault := self._admit(name, block))]
        # As in transformers, tied tensors share one source only if the checkpoint stores just one of them.
        stored_ties = [self._sources[name] for name in schema.tied if name in self._sources]
        if len(stored_ties) == 1:
            self._sources |= dict.fromkeys(schema.tied, stored_ties[0])
        claimed = {name for source in self._sources.values() for name in source.names}
        ignored = schema.ignored + CALIBRATION_ENDINGS
        surplus = [name for name in stored if name not in claimed and not name.endswith(ignored)]
        extras = {schema.tensors[name].extra for name in self._sources} | {None}
        missing = [name for name, spec in schema.tensors.items() if spec.extra in extras and name not in self._sources]
        problems = [_listed(*kind) for kind in (("unusable", faults), ("missing", missing), ("surplus", surplus))]
        if any(problems):
            raise LoadError("the checkpoint does not match its config.json: " + "; ".join(filter(None, problems)))

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def is_bfloat16(self, name: str) -> bool:
        return self._sources[name].stored.dtype == "BF16"

    def read(self, name: str, rows: range) -> Tensor:
        """Part of the first dimension: BF16 if it is stored so, and float32 otherwise."""
        source, shape = self._sources[name], self._schema.tensors[name].shape
        width = math.prod(shape[1:])
        first = source.first + rows.start * width
        values = source.stored.read(first, len(rows) * width).view(len(rows), *shape[1:])
        if source.scales:
            values = _decode(values).mul_(_scales_of(source, source.scales, first // width, len(rows)))
        # The sum is not finite if any value is not, and it needs no mask as large as the values.
        if not values.sum(dtype=torch.float32).isfinite():
            raise LoadError(f"{name} holds values that are not finite: {source.stored.path} is damaged")
        return values if values.dtype == torch.bfloat16 else values.float()

    def _admit(self, name: str, fp8_block: tuple[int, int] | None) -> str | None:
        """Notes which of the schema's tensors this one holds, and returns what is wrong with it."""
        spec, stored = self._schema.tensors.get(name), self._stored[name]
        alias = Alias((name,), spec.shape) if spec else self._schema.aliases.get(name)
        if alias is None:
            return None
        if twice := [part for part in alias.parts if part in self._sources]:
            return f"{twice[0]} is stored under two spellings"
        names = (name, *[name + end for end in SCALE_ENDINGS if name + end in self._stored][:1])
        scales = self._stored[names[1]] if stored.dtype in EIGHT_BIT and names[1:] else None
        block = _block_of(stored, scales, fp8_block) if scales and len(stored.shape) > 1 else None
        size = math.prod(alias.shape) // len(alias.parts)
        for index, part in enumerate(alias.parts):
            self._sources[part] = _Source(stored, index * size, scales, block or (1, 1), names if scales else (name,))
        if stored.shape != alias.shape:
            return f"{name} has shape {list(stored.shape)}, not {list(alias.shape)}"
        if stored.dtype not in DTYPES:
            return f"{name} has the type {stored.dtype}"
        if stored.dtype in EIGHT_BIT and not scales:
            return f"{name} is {stored.dtype} but has no scale"
        if scales and (not block or scales.dtype not in ("F32", "F16", "BF16")):
            return f"{names[1]} ({scales.dtype} {list(scales.shape)}) is not a float for each tensor, row or block"
        return None


def _block_of(stored: StoredTensor, scales: StoredTensor, fp8_block: tuple[int, int] | None) -> tuple[int, int] | None:
    *stack, rows, columns = stored.shape
    if math.prod(scales.shape) == 1 and not stack:
        return rows, columns
    for height, width in filter(None, (fp8_block, (1, columns))):
        if scales.shape == (*stack, ceil_div(rows, height), ceil_div(columns, width)):
            return height, width
    return None


def _decode(values: Tensor) -> Tensor:
    if values.dtype == torch.int8:
        return values.float()
    # Torch converts FP8 one value at a time. Moved into a float16's bits, E4M3 reads as itself times 2^-8,
    # denormals included; only its NaN, which would read as 480, needs more.
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    floats = bits.view(torch.float16).float().mul_(256)
    return floats if floats.amax() < 480 and floats.amin() > -480 else values.float()


def _scales_of(source: _Source, scales: StoredTensor, first_row: int, rows: int) -> Tensor:
    """One for each value of these rows, which lie within one matrix of a stack."""
    (height, width), (matrix_rows, columns) = source.block, source.stored.shape[-2:]
    matrix, row = divmod(first_row, matrix_rows)
    lines = torch.arange(row, row + rows) // height + matrix * ceil_div(matrix_rows, height)
    across, first = ceil_div(columns, width), int(lines[0])
    grid = scales.read(first * across, (int(lines[-1]) - first + 1) * across).float().view(-1, across)
    return (grid if across == 1 else grid.repeat_interleave(width, 1)[:, :columns])[lines - first]


def _listed(kind: str, items: Iterable[str], most: int = 3) -> str:
    items = list(items)
    shown = ", ".join(items[:most]) + (", ..." if len(items) > most else "")
    return f"{len(items):,} {kind} tensor{'s' * (len(items) > 1)} ({shown})" if items else ""
