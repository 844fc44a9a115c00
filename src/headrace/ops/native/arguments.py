"""Kernel arguments as words, in the order of the structs in native/kernels/arguments.h."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from headrace.comm.mesh import Group
from headrace.core.state import PerSequence, PerToken
from headrace.ops.batch import Batch
from headrace.ops.matrix import Matrix
from headrace.ops.types import Selection


class RowCount(int):
    """A number that grows in proportion to the step's rows."""


@dataclass(frozen=True, slots=True)
class Workspace:
    """Memory that a kernel needs only while it runs. It takes two words: an address and a size."""

    growing: int  # bytes that grow in proportion to the step's rows
    fixed: int = 0


# A tensor or an array stands for its address, and a float for the bits of a double. Arrays are cheaper to make than
# tensors, and are for calls that run at once.
Word = int | float | Tensor | NDArray[Any] | Workspace
Words = tuple[Word, ...]
NO_ROWS: Words = (0, 0, 0, 0)


def rows(x: Tensor) -> Words:
    """An activation."""
    return x, RowCount(x.shape[0]), x.shape[1], x.stride(0)


def constant_rows(x: Tensor) -> Words:
    return x, x.shape[0], x.shape[1], x.stride(0)


def byte_rows(x: Tensor) -> Words:
    return x, x.shape[0], x.shape[1] * x.itemsize, x.stride(0) * x.itemsize


def matrix(m: Matrix) -> Words:
    shape = m.shape
    scales, sums = (0 if tensor is None else tensor for tensor in (m.scales, m.sums))
    sizes = shape.groups, shape.strips, shape.columns
    return m.data, scales, sums, *sizes, shape.storage, shape.precision


def batch(b: Batch) -> Words:
    tables, layout = b.tables, b.pool.layout
    sizes = RowCount(b.rows), layout.block_bytes, layout.slot_blocks, layout.checkpoint_blocks
    return tables.span_of, tables.spans, tables.blocks, b.pool.memory, *sizes


def paged(spec: PerToken, b: Batch) -> Words:
    page_bits, stripe_bits = spec.entries.bit_length() - 1, spec.stripes.bit_length() - 1
    return (
        b.pool.layout.offsets[spec],
        spec.parts,
        spec.width,
        page_bits,
        spec.lag,
        spec.format,
        stripe_bits,
        spec.stripe,
    )


def slotted(spec: PerSequence, b: Batch) -> Words:
    return b.pool.places[spec], spec.parts, spec.entries, spec.width, spec.format


def link(group: Group) -> Words:
    if not (own := group.link):  # it is only being listed
        return 0, 0, group.rank, group.size, 0
    return own.mailboxes, own.stride, group.rank, group.size, own.board.failed


def selection(chosen: Selection | None) -> Words:
    return (*NO_ROWS, 1) if chosen is None else (*rows(chosen.pools), chosen.pool_size)
