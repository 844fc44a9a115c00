"""Flattens kernel arguments into 8-byte words, in the order of the structs in native/kernels/arguments.h."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.comm.mesh import RankGroup
from headrace.core.state import PerSequence, PerToken
from headrace.ops.batch import Batch
from headrace.ops.gguf_matrix import GgufShape
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.native.gguf import codebooks, segment_table
from headrace.ops.types import Selection


class RowCount(int):
    """An argument that is proportional to the step's rows. A recorded program multiplies it anew for each step."""


@dataclass(frozen=True, slots=True)
class Workspace:
    """Temporary memory that a kernel needs while it runs. It is passed as two words: an address and a size."""

    growing: int  # The bytes that are proportional to the step's rows.
    fixed: int = 0  # The bytes that are needed whatever the number of rows.


# A tensor or an array is passed as its address, and a float as the bits of a double. Arrays are cheaper to create than
# tensors. A recorded program keeps an array's address as it is, and does not move it into scratch memory.
Word = int | float | Tensor | NDArray[Any] | Workspace
Words = tuple[Word, ...]
NO_ROWS: Words = (0, 0, 0, 0)


def rows(x: Tensor) -> Words:
    """Flattens an activation, whose number of rows changes from step to step, into a `Rows` struct."""
    return x, RowCount(x.shape[0]), x.shape[1], x.stride(0)


def constant_rows(x: Tensor) -> Words:
    """Flattens a tensor whose number of rows is the same in every step, such as a weight, into a `Rows` struct."""
    return x, x.shape[0], x.shape[1], x.stride(0)


def byte_rows(x: Tensor) -> Words:
    """Flattens a tensor of any dtype into a `RowsOf<char>` struct, whose width and stride are in bytes."""
    return x, x.shape[0], x.shape[1] * x.itemsize, x.stride(0) * x.itemsize


def matrix(weights: Matrix) -> Words:
    shape = weights.shape
    scales = 0 if weights.scales is None else weights.scales
    sums = 0 if weights.sums is None else weights.sums
    sizes = shape.groups, shape.strips, shape.columns
    return weights.data, scales, sums, *sizes, shape.storage, shape.precision, *_gguf_layout(shape)


def _gguf_layout(shape: MatrixShape) -> Words:
    if not isinstance(shape, GgufShape):
        return 0, 0, 0, 0, 0
    column_order = np.array(shape.column_order, np.int32) if shape.column_order else 0
    return segment_table(shape), len(shape.segments[0]), shape.gated, codebooks().data, column_order


def batch(step: Batch) -> Words:
    tables = step.tables
    layout = step.pool.layout
    sizes = RowCount(step.rows), layout.block_bytes, layout.slot_blocks, layout.snapshot_blocks
    return tables.span_of, tables.spans, tables.blocks, step.pool.memory, *sizes


def paged_cache(spec: PerToken, step: Batch) -> Words:
    page_bits = spec.entries.bit_length() - 1
    dcp_bits = spec.stripes.bit_length() - 1
    return (
        step.pool.layout.offsets[spec],
        spec.parts,
        spec.width,
        page_bits,
        spec.lag,
        spec.format,
        dcp_bits,
        spec.stripe,
    )


def slot_state(spec: PerSequence, step: Batch) -> Words:
    return step.pool.places[spec], spec.parts, spec.entries, spec.width, spec.format


def communicator(group: RankGroup) -> Words:
    if not group.link:  # The ranks are not connected, so this call is only being recorded and will never run.
        return 0, 0, group.rank, group.size, 0
    return group.link.mailboxes, group.link.stride, group.rank, group.size, group.link.shared_region.failed


def selection(chosen: Selection | None) -> Words:
    return (*NO_ROWS, 1) if chosen is None else (*rows(chosen.pools), chosen.pool_size)
