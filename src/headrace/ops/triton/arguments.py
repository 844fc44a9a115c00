"""The argument types of kernels, and the functions with which a kernel finds state in the block pool.

Upper-case fields are compile-time constants.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.core.state import PerSequence, PerToken
from headrace.ops.batch import StatePool
from headrace.ops.matrix import hadamard_size
from headrace.ops.triton.formats import FP8, INT8, hadamard, load_values, max_abs, store_values

# These are the columns of a span's header, in the order in which `StepTables.fill` writes them, and then their number.
FIRST_ROW, NUM_ROWS, START, BLOCK_TABLE, PENDING, UNCOMMITTED, NUM_SNAPSHOTS, SNAPSHOT_TABLE, HEADER_WORDS = map(
    constexpr, range(9)
)


class Rows(NamedTuple):
    """A 2-D tensor whose rows are contiguous and `stride` values apart."""

    data: Any
    stride: Any

    @staticmethod
    def of(x: torch.Tensor) -> "Rows":
        return Rows(x, x.stride(0))


class StepArguments(NamedTuple):
    """A step's tables on the device, and the block pool. The first four are the arrays of `StepTables`."""

    tokens: Any
    span_of: Any
    spans: Any
    block_tables: Any
    memory: Any
    block_bytes: Any
    SLOT_BLOCKS: constexpr
    SNAPSHOT_BLOCKS: constexpr


class PagedCache(NamedTuple):
    """One layer's paged KV cache. It starts at `offset` in each page, as [PARTS, ENTRIES, ENTRY_BYTES]."""

    offset: Any
    PARTS: constexpr
    WIDTH: constexpr
    PADDED_WIDTH: constexpr  # The width, rounded up to a power of two.
    HADAMARD_SIZE: constexpr
    ENTRIES: constexpr
    ENTRY_BYTES: constexpr
    TOKENS_PER_ENTRY: constexpr
    LAG: constexpr
    DCP_SIZE: constexpr
    DCP_RANK: constexpr
    FORMAT: constexpr

    @staticmethod
    def of(spec: PerToken, pool: StatePool) -> "PagedCache":
        return PagedCache(
            offset=pool.layout.offsets[spec],
            PARTS=constexpr(spec.parts),
            WIDTH=constexpr(spec.width),
            PADDED_WIDTH=constexpr(triton.next_power_of_2(spec.width)),
            HADAMARD_SIZE=constexpr(hadamard_size(spec.width)),
            ENTRIES=constexpr(spec.entries),
            ENTRY_BYTES=constexpr(spec.part_bytes // spec.entries),
            TOKENS_PER_ENTRY=constexpr(spec.tokens_per_entry),
            LAG=constexpr(spec.lag),
            DCP_SIZE=constexpr(spec.stripes),
            DCP_RANK=constexpr(spec.stripe),
            FORMAT=constexpr(spec.format.value),
        )


class SlotState(NamedTuple):
    """State of a fixed size. Each of its parts is [ENTRIES, WIDTH], in one block of a sequence's state slot."""

    part_locations: Any  # For each part, the index of its block in the slot and its offset there: [PARTS, 2].
    PARTS: constexpr
    ENTRIES: constexpr
    WIDTH: constexpr
    ENTRY_BYTES: constexpr
    FORMAT: constexpr

    @staticmethod
    def of(spec: PerSequence, part_locations: torch.Tensor) -> "SlotState":
        return SlotState(
            part_locations=part_locations,
            PARTS=constexpr(spec.parts),
            ENTRIES=constexpr(spec.entries),
            WIDTH=constexpr(spec.width),
            ENTRY_BYTES=constexpr(spec.width * spec.format.bytes),
            FORMAT=constexpr(spec.format.value),
        )


@triton.jit
def locate_rows(step: StepArguments, row: tensor, mask: tensor) -> tuple[tensor, tensor]:
    """Returns a pointer to the header of each row's span, and each row's position in its sequence."""
    span = step.spans + HEADER_WORDS * tl.load(step.span_of + row, mask, 0)
    return span, tl.load(span + START) + row - tl.load(span + FIRST_ROW)


@triton.jit
def snapshot_of(step: StepArguments, span: tensor, index: tensor) -> tuple[tensor, tensor]:
    """Returns the position of one of a span's snapshots, or -1 past the last, and where its block table starts."""
    start = tl.load(span + SNAPSHOT_TABLE) + index * (1 + step.SNAPSHOT_BLOCKS)
    return tl.load(step.block_tables + start, index < tl.load(span + NUM_SNAPSHOTS), -1), start + 1


@triton.jit
def slot_entry(step: StepArguments, spec: SlotState, block_table: tensor, part: tensor, index: tensor) -> tensor:
    """Returns the address of an entry in a state slot. `part` is clamped, so masked lanes can never read too far."""
    location = spec.part_locations + 2 * tl.minimum(part, spec.PARTS - 1)
    block = tl.load(step.block_tables + block_table + tl.load(location)).to(tl.int64)
    return step.memory + block * step.block_bytes + tl.load(location + 1) + index * spec.ENTRY_BYTES


@triton.jit
def page_entry(
    step: StepArguments, cache: PagedCache, block_table: tensor, part: tensor, index: tensor, mask: tensor
) -> tuple[tensor, tensor]:
    """Returns the address of each cache entry, and `mask` without the entries that another DCP rank owns."""
    stored = (index + cache.LAG) // cache.DCP_SIZE
    mask &= (index + cache.LAG) % cache.DCP_SIZE == cache.DCP_RANK
    page = tl.load(step.block_tables + block_table + step.SLOT_BLOCKS + stored // cache.ENTRIES, mask, 0).to(tl.int64)
    within = (part * cache.ENTRIES + stored % cache.ENTRIES) * cache.ENTRY_BYTES
    return step.memory + page * step.block_bytes + cache.offset + within, mask


@triton.jit
def read_entries(
    step: StepArguments, cache: PagedCache, block_table: tensor, part: tensor, index: tensor, mask: tensor
) -> tensor:
    """Returns cache entries as float32 [entries, PADDED_WIDTH], with zeros where masked. INT8 ones stay rotated."""
    entry, mask = page_entry(step, cache, block_table, part, index, mask)
    column = tl.arange(0, cache.PADDED_WIDTH)[None, :]
    x = load_values(entry[:, None], column, mask[:, None] & (column < cache.WIDTH), cache.FORMAT)
    if cache.FORMAT == INT8 or cache.FORMAT == FP8:
        x *= tl.load((entry + cache.WIDTH).to(tl.pointer_type(tl.float32)), mask, 0.0)[:, None]
    return x


@triton.jit
def write_entries(
    step: StepArguments, cache: PagedCache, block_table: tensor, part: tensor, index: tensor, x: tensor, mask: tensor
) -> None:
    """Stores x, [entries, PADDED_WIDTH], in the cache's format. An 8-bit entry is followed by its float32 scale."""
    entry, mask = page_entry(step, cache, block_table, part, index, mask)
    if cache.FORMAT == INT8:
        x = hadamard(x, cache.HADAMARD_SIZE)
    if cache.FORMAT == INT8 or cache.FORMAT == FP8:
        magnitude = max_abs(x)
        format_max = tl.full(magnitude.shape, 127.0 if cache.FORMAT == INT8 else 448.0, tl.float32)
        tl.store((entry + cache.WIDTH).to(tl.pointer_type(tl.float32)), tl.div_rn(magnitude, format_max), mask)
        x *= tl.div_rn(format_max, magnitude)[:, None]
    column = tl.arange(0, cache.PADDED_WIDTH)[None, :]
    store_values(entry[:, None], column, x, mask[:, None] & (column < cache.WIDTH), cache.FORMAT)


@triton.jit
def change_basis(x: tensor, cache: PagedCache) -> tensor:
    """Rotates queries into the Hadamard basis of an INT8 cache, or outputs out of it. Other caches are not rotated."""
    if cache.FORMAT == INT8:
        x = hadamard(x, cache.HADAMARD_SIZE) / cache.HADAMARD_SIZE
    return x
