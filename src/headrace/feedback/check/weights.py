"""The `weights` stage: compares every weight that was loaded with the checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.core.state import Format
from headrace.feedback.check.checked_model import CheckedModel, LoadedMatrix, StreamedExperts, TableOnDisk
from headrace.feedback.check.precision import FLOAT32_MODULE_TOLERANCE, MARGIN, ROUNDOFF, row_errors
from headrace.feedback.report import Finding, Place, Report
from headrace.ops.matrix import Matrix, load_experts
from headrace.ops.memory import FORMATS
from headrace.ops.reference import Ops
from headrace.ops.reference.gguf import round_activations
from headrace.weights.checkpoint import ResolvedSlice

NUM_PROBE_ROWS = 4  # A packed matrix is checked by multiplying it by this many random rows.
# One INT4 step, relative to the largest value of its group. That is so coarse that it is allowed once, with no margin.
INT4_STEP = 2 / 15
NUM_DISK_ROWS = 16  # This many rows are compared in each shard of a table that stays on disk.
CHUNK_VALUES = 1 << 22  # A large tensor is read from the checkpoint about this many values at a time.


class _WeightResult(NamedTuple):
    name: str  # The tensor's name in the checkpoint.
    error: float
    tolerance: float


def check_weights(checked: CheckedModel, report: Report) -> str:
    checked.require_checkpoint()
    compared: list[_WeightResult] = []
    for loaded in checked.loaded_weights:
        if isinstance(loaded, LoadedMatrix):
            compared += _compare_matrix(checked, loaded.ops or checked.ops, loaded.slices, loaded.matrix)
        elif isinstance(loaded, StreamedExperts):
            for expert, slices in enumerate(loaded.slices):
                gate_up, down = load_experts(loaded.gate_up, loaded.down, [expert])
                compared += _compare_matrix(checked, loaded.ops, [slices[:2]], loaded.ops.place(gate_up))
                compared += _compare_matrix(checked, loaded.ops, [slices[2:]], loaded.ops.place(down))
        elif isinstance(loaded, TableOnDisk):
            compared += _compare_rows_on_disk(checked, loaded)
        else:
            compared.append(_compare_tensor(checked, loaded.name, loaded.tensor))
    wrong = [weight for weight in compared if weight.error > weight.tolerance]
    if wrong:
        first = wrong[0]
        shape = checked.loader.architecture.schema.tensors[first.name].shape
        report.findings.append(
            Finding(
                severity="alarm",
                kind="weight",
                title="Loaded weights differ from the checkpoint",
                place=Place(layer=first.name, shape="x".join(map(str, shape))),
                evidence=f"It is off by {first.error:.1e} of its size, where its format allows {first.tolerance:.1e}. "
                f"It is the first of {len(wrong):,} such among {len(compared):,}.",
                limits="Matrices are compared through a product, so a faulty `linear` shows here too.",
                next=checked.target.command("check", "--only", "weights"),
            )
        )
    return f"{len(compared) - len(wrong):,} of {len(compared):,} match the checkpoint"


def _compare_tensor(checked: CheckedModel, name: str, tensor: Tensor) -> _WeightResult:
    """A float32 tensor must equal the checkpoint's. Only an embedding table may have been rounded to 16 bits."""
    chunk_rows = max(1, CHUNK_VALUES // tensor[0].numel())
    error = 0.0
    for first in range(0, len(tensor), chunk_rows):
        rows = range(first, min(first + chunk_rows, len(tensor)))
        expected = checked.loader.checkpoint.read(name, rows)
        actual = tensor[rows.start : rows.stop].cpu()
        if not torch.equal(actual, expected.to(tensor.dtype)):
            error = max(error, _relative_error(actual, expected))
    tolerance = 0.0 if FORMATS[tensor.dtype] is Format.FLOAT32 else ROUNDOFF[Format.BFLOAT16]
    return _WeightResult(name, error, tolerance)


def _compare_rows_on_disk(checked: CheckedModel, table: TableOnDisk) -> Iterator[_WeightResult]:
    """Such a table is too large to read whole, so this compares a few rows from all over each shard."""
    first_row = 0
    for name in table.shard_names:
        num_rows = checked.loader.architecture.schema.tensors[name].shape[0]
        rows = np.linspace(0, num_rows - 1, NUM_DISK_ROWS, dtype=np.int64)
        expected = torch.cat([checked.loader.checkpoint.read(name, range(row, row + 1)) for row in rows.tolist()])
        actual = torch.from_numpy(table.rows.read(first_row + rows))
        yield _WeightResult(name, _relative_error(actual, expected), 0.0)
        first_row += num_rows


def _compare_matrix(
    checked: CheckedModel, ops: Ops, slices: list[list[ResolvedSlice]], matrix: Matrix
) -> Iterator[_WeightResult]:
    """Multiplies random rows by a packed matrix, and by each of the checkpoint's weight slices that went into it."""
    shape = matrix.shape
    schema = checked.loader.architecture.schema
    tolerance = max(FLOAT32_MODULE_TOLERANCE, MARGIN * ROUNDOFF[shape.precision])
    if shape.storage is Format.INT4:
        tolerance += INT4_STEP
    x = torch.randn(NUM_PROBE_ROWS, shape.groups, shape.columns, generator=torch.Generator().manual_seed(0))
    if shape.storage is Format.GGUF:
        # The weights are not rounded again. With rows that INT8 holds exactly, nothing else is either.
        tolerance = FLOAT32_MODULE_TOLERANCE
        if shape.precision is Format.INT8:
            x = round_activations(x.flatten(1)).view_as(x)
    product = ops.linear(x.flatten(1).to(ops.device), matrix).cpu()
    product = product.unflatten(1, (shape.groups, -1))  # [probe rows, groups, output channels]
    for group, group_slices in enumerate(slices):
        first_row = 0
        for weight_slice in group_slices:
            chunks = weight_slice.read(checked.loader.checkpoint, schema.tensors[weight_slice.name].columns)
            expected = torch.cat([x[:, group] @ chunk.float().T for chunk in chunks], 1)
            rows = range(first_row, first_row + weight_slice.shape[0])
            actual = product[:, group, shape.channel_indices(rows)]
            yield _WeightResult(weight_slice.name, _relative_error(actual, expected), tolerance)
            first_row = rows.stop


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(row_errors(actual.reshape(1, -1), expected.reshape(1, -1)))
