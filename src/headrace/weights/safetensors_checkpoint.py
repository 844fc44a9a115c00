"""Reads safetensors by the schema's names and in floating point, even if they are fused or quantised."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.sizes import ceil_div
from headrace.weights.checkpoint import Checkpoint, describe_mismatches
from headrace.weights.schema import Alias, Schema, TensorSpec
from headrace.weights.shards import DTYPES, StoredTensor
from headrace.weights.stored_rows import RowFormat, StoredRows

EIGHT_BIT_DTYPES = ("F8_E4M3", "I8")
SCALE_DTYPES = ("F32", "F16", "BF16")
# Block FP8 uses the first suffix, and compressed-tensors the second. Despite the names, both scales multiply.
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# These are calibrated scales of activations and KV caches. Headrace computes its own as the model runs.
CALIBRATION_SUFFIXES = (".input_scale", ".input_zero_point", ".activation_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class _TensorLocation:
    """Where one of the schema's tensors is stored."""

    stored: StoredTensor
    first_element: int  # This is not 0 if `stored` is a fused tensor that holds others before this one.
    scales: StoredTensor | None
    group_shape: tuple[int, int]  # The rows and columns that share one scale.
    stored_names: tuple[str, ...]  # The names of `stored` and, if there are any, of its scales.


class SafetensorsCheckpoint(Checkpoint):
    """A model's safetensors shards. Every tensor's name, shape and type is checked against the schema at the start."""

    def __init__(self, stored: dict[str, StoredTensor], schema: Schema, fp8_block: tuple[int, int] | None) -> None:
        self._stored = stored
        self._schema = schema
        self._locations: dict[str, _TensorLocation] = {}
        unusable = []
        for name in stored:
            problem = self._register(name, fp8_block)
            if problem:
                unusable.append(problem)
        # As in transformers, tied tensors share their values only if the checkpoint stores just one of them.
        stored_ties = [self._locations[name] for name in schema.tied if name in self._locations]
        if len(stored_ties) == 1:
            self._locations |= dict.fromkeys(schema.tied, stored_ties[0])

        problems = {"unusable": unusable, "missing": self._missing_tensors(), "surplus": self._surplus_tensors()}
        mismatches = describe_mismatches(problems)
        if mismatches:
            raise LoadError(f"the checkpoint does not match its config.json: {mismatches}")

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def stored_names(self, name: str) -> tuple[str, ...]:
        """Returns the names of the stored tensors that `read` needs for one of the schema's."""
        return self._locations[name].stored_names

    def is_bfloat16(self, name: str) -> bool:
        return self._locations[name].stored.dtype == "BF16"

    def read(self, name: str, rows: range) -> Tensor:
        location = self._locations[name]
        shape = self._schema.tensors[name].shape
        columns = math.prod(shape[1:])
        first_element = location.first_element + rows.start * columns
        values = location.stored.read(first_element, len(rows) * columns).view(len(rows), *shape[1:])
        if location.scales:
            scales = _read_scales(location, location.scales, first_element // columns, len(rows))
            values = _to_float32(values).mul_(scales)
        # The sum is not finite if any value is not, and it needs no mask as large as the values.
        if not values.sum(dtype=torch.float32).isfinite():
            raise LoadError(f"{name} holds values that are not finite: {location.stored.path} is damaged")
        return values if values.dtype in (torch.bfloat16, torch.int64) else values.float()

    def row_format(self, name: str) -> RowFormat:
        location = self._locations[name]
        if location.scales and math.prod(location.scales.shape) != 1:
            raise LoadError(f"{name} stays on disk, so it must have one scale, not {list(location.scales.shape)}")
        return RowFormat(location.stored.dtype, self._schema.tensors[name].columns)

    def stored_rows(self, name: str) -> StoredRows:
        location = self._locations[name]
        stored = location.stored
        offset = stored.offset + location.first_element * DTYPES[stored.dtype].itemsize
        format = self.row_format(name)
        scale = float(location.scales.read()) if location.scales else 1.0
        return StoredRows(stored.path, offset, self._schema.tensors[name].shape[0], format, scale)

    def _register(self, name: str, fp8_block: tuple[int, int] | None) -> str | None:
        """Records which of the schema's tensors a stored tensor holds. Returns what is wrong with it, if anything."""
        stored = self._stored[name]
        spec = self._schema.tensors.get(name)
        alias = Alias((name,), spec.shape) if spec else self._schema.aliases.get(name)
        if alias is None:
            return None
        for part in alias.parts:
            if part in self._locations:
                return f"{part} is stored under two spellings"

        scale_name = self._scale_name(name, self._schema.tensors[alias.parts[0]])
        scales = self._stored[scale_name] if scale_name else None
        group_shape = _group_shape(stored, scales, fp8_block) if scales and len(stored.shape) > 1 else None
        first_element = 0
        for part in alias.parts:
            self._locations[part] = _TensorLocation(
                stored,
                first_element=first_element,
                scales=scales,
                group_shape=group_shape or (1, 1),
                stored_names=(name, scale_name) if scale_name else (name,),
            )
            first_element += math.prod(self._schema.tensors[part].shape)

        if stored.shape != alias.shape:
            return f"{name} has shape {list(stored.shape)}, not {list(alias.shape)}"
        holds_integers = self._schema.tensors[alias.parts[0]].dtype == "I64"
        if stored.dtype not in DTYPES or (stored.dtype == "I64") != holds_integers:
            return f"{name} has the type {stored.dtype}"
        if stored.dtype in EIGHT_BIT_DTYPES and not scales:
            return f"{name} is {stored.dtype} but has no scale"
        if scales and (not group_shape or scales.dtype not in SCALE_DTYPES):
            return f"{scale_name} ({scales.dtype} {list(scales.shape)}) is not a float for each tensor, row or block"
        return None

    def _scale_name(self, name: str, spec: TensorSpec) -> str | None:
        """Returns the name of the stored tensor that holds an 8-bit tensor's scales."""
        if self._stored[name].dtype not in EIGHT_BIT_DTYPES:
            return None
        candidates = [name + suffix for suffix in SCALE_SUFFIXES]
        if spec.shared_scale:
            candidates.append(f"{name.rsplit('.', 2)[0]}.{spec.shared_scale}")
        return next((candidate for candidate in candidates if candidate in self._stored), None)

    def _missing_tensors(self) -> list[str]:
        """An optional module's tensors count as missing only if the checkpoint has some of that module's others."""
        tensors = self._schema.tensors
        required_modules = {None} | {tensors[name].optional_module for name in self._locations}
        return [
            name
            for name, spec in tensors.items()
            if spec.optional_module in required_modules and name not in self._locations
        ]

    def _surplus_tensors(self) -> list[str]:
        used = {name for location in self._locations.values() for name in location.stored_names}
        ignored_suffixes = self._schema.ignored_suffixes + CALIBRATION_SUFFIXES
        return [name for name in self._stored if name not in used and not name.endswith(ignored_suffixes)]


def _group_shape(
    stored: StoredTensor, scales: StoredTensor, fp8_block: tuple[int, int] | None
) -> tuple[int, int] | None:
    """Returns the rows and columns that share a scale: the whole matrix, an FP8 block or one row.

    Returns None if the scales' shape fits none of those. A fused tensor of experts is a stack of matrices.
    """
    *stack, rows, columns = stored.shape
    if math.prod(scales.shape) == 1 and not stack:
        return rows, columns
    candidates = [fp8_block, (1, columns)] if fp8_block else [(1, columns)]
    for height, width in candidates:
        if scales.shape == (*stack, ceil_div(rows, height), ceil_div(columns, width)):
            return height, width
    return None


def _to_float32(values: Tensor) -> Tensor:
    """Converts INT8 or FP8 values, without applying their scales."""
    if values.dtype == torch.int8:
        return values.float()
    # Torch converts FP8 one value at a time, which is slow. When its bits are moved into a float16, an E4M3 value reads
    # as itself times 2^-8, denormals included. Only NaN goes wrong: it reads as 480, and is then left to torch.
    bits = values.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    floats = bits.view(torch.float16).float().mul_(256)
    return floats if floats.amax() < 480 and floats.amin() > -480 else values.float()


def _read_scales(location: _TensorLocation, scales: StoredTensor, first_row: int, num_rows: int) -> Tensor:
    """Returns the scales of some rows of the stored tensor, as [num_rows, columns] or [num_rows, 1].

    If that tensor is a stack of matrices, `first_row` counts through the stack, and the rows lie within one matrix.
    """
    group_height, group_width = location.group_shape
    matrix_rows, columns = location.stored.shape[-2:]
    matrix_index, row = divmod(first_row, matrix_rows)
    scale_rows = torch.arange(row, row + num_rows) // group_height + matrix_index * ceil_div(matrix_rows, group_height)
    scale_columns = ceil_div(columns, group_width)

    first_scale_row = int(scale_rows[0])
    num_scale_rows = int(scale_rows[-1]) - first_scale_row + 1
    grid = scales.read(first_scale_row * scale_columns, num_scale_rows * scale_columns).float().view(-1, scale_columns)
    if scale_columns > 1:
        grid = grid.repeat_interleave(group_width, 1)[:, :columns]
    return grid[scale_rows - first_scale_row]
