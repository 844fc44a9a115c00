"""The arguments of kernels, and how a kernel finds state in the pool. Upper-case fields are compiled in."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from headrace.core.state import PerSequence, PerToken
from headrace.ops.batch import StatePool
from headrace.ops.matrix import rotation_of
from headrace.ops.triton.formats import FP8, INT8, hadamard, load_values, peak_of, store_values

# The columns of a span's header, as `StepTables` fills them.
FIRST_ROW, COUNT, START, TABLE, PENDING, UNSETTLED, SAVES, SAVE_TABLE, HEADER = map(constexpr, range(9))


class Rows(NamedTuple):
    data: Any
    stride: Any

    @staticmethod
    def of(x: torch.Tensor) -> "Rows":
        return Rows(x, x.stride(0))


class Step(NamedTuple):
    tokens: Any
    span_of: Any
    spans: Any
    blocks: Any
    memory: Any
    block_bytes: Any
    SLOT_BLOCKS: constexpr
    CHECKPOINT_BLOCKS: constexpr


class Paged(NamedTuple):
    offset: Any
    PARTS: constexpr
    WIDTH: constexpr
    PADDED: constexpr  # the width, up to a power of two
    ROTATION: constexpr
    ENTRIES: constexpr
    ENTRY_BYTES: constexpr
    TOKENS: constexpr  # of an entry
    LAG: constexpr
    STRIPES: constexpr
    STRIPE: constexpr
    FORMAT: constexpr

    @staticmethod
    def of(spec: PerToken, pool: StatePool) -> "Paged":
        widths = spec.width, triton.next_power_of_2(spec.width), rotation_of(spec.width)
        entries = spec.entries, spec.part_bytes // spec.entries, spec.tokens_per_entry
        fixed = spec.parts, *widths, *entries, spec.lag, spec.stripes, spec.stripe, spec.format.value
        return Paged(pool.layout.offsets[spec], *map(constexpr, fixed))


class Slotted(NamedTuple):
    places: Any
    PARTS: constexpr
    ENTRIES: constexpr
    WIDTH: constexpr
    ENTRY_BYTES: constexpr
    FORMAT: constexpr

    @staticmethod
    def of(spec: PerSequence, places: torch.Tensor) -> "Slotted":
        fixed = spec.parts, spec.entries, spec.width, spec.width * spec.format.bytes, spec.format.value
        return Slotted(places, *map(constexpr, fixed))


@triton.jit
def locate(step: Step, row: tensor, live: tensor) -> tuple[tensor, tensor]:
    """The header of each row's span, and the row's position."""
    span = step.spans + HEADER * tl.load(step.span_of + row, live, 0)
    return span, tl.load(span + START) + row - tl.load(span + FIRST_ROW)


@triton.jit
def save_of(step: Step, span: tensor, index: tensor) -> tuple[tensor, tensor]:
    """A save's position, or -1 after the last; and where its blocks are listed, as a slot's would be."""
    table = tl.load(span + SAVE_TABLE) + index * (1 + step.CHECKPOINT_BLOCKS)
    return tl.load(step.blocks + table, index < tl.load(span + SAVES), -1), table + 1


@triton.jit
def slot_entry(step: Step, spec: Slotted, table: tensor, part: tensor, index: tensor) -> tensor:
    """Its address. A part past the last stands for the last, so that masked lanes need no care."""
    place = spec.places + 2 * tl.minimum(part, spec.PARTS - 1)
    block = tl.load(step.blocks + table + tl.load(place)).to(tl.int64)
    return step.memory + block * step.block_bytes + tl.load(place + 1) + index * spec.ENTRY_BYTES


@triton.jit
def page_entry(
    step: Step, cache: Paged, table: tensor, part: tensor, index: tensor, live: tensor
) -> tuple[tensor, tensor]:
    """Its address, and whether it is live and this rank keeps it."""
    stored = (index + cache.LAG) // cache.STRIPES
    live &= (index + cache.LAG) % cache.STRIPES == cache.STRIPE
    page = tl.load(step.blocks + table + step.SLOT_BLOCKS + stored // cache.ENTRIES, live, 0).to(tl.int64)
    within = (part * cache.ENTRIES + stored % cache.ENTRIES) * cache.ENTRY_BYTES
    return step.memory + page * step.block_bytes + cache.offset + within, live


@triton.jit
def read_entries(step: Step, cache: Paged, table: tensor, part: tensor, index: tensor, live: tensor) -> tensor:
    """[entries, PADDED], in the cache's own basis, and zero where there is none."""
    entry, live = page_entry(step, cache, table, part, index, live)
    column = tl.arange(0, cache.PADDED)[None, :]
    x = load_values(entry[:, None], column, live[:, None] & (column < cache.WIDTH), cache.FORMAT)
    if cache.FORMAT == INT8 or cache.FORMAT == FP8:
        x *= tl.load((entry + cache.WIDTH).to(tl.pointer_type(tl.float32)), live, 0.0)[:, None]
    return x


@triton.jit
def write_entries(
    step: Step, cache: Paged, table: tensor, part: tensor, index: tensor, x: tensor, live: tensor
) -> None:
    entry, live = page_entry(step, cache, table, part, index, live)
    if cache.FORMAT == INT8:
        x = hadamard(x, cache.ROTATION)
    if cache.FORMAT == INT8 or cache.FORMAT == FP8:
        peak = peak_of(x)
        largest = tl.full(peak.shape, 127.0 if cache.FORMAT == INT8 else 448.0, tl.float32)
        tl.store((entry + cache.WIDTH).to(tl.pointer_type(tl.float32)), tl.div_rn(peak, largest), live)
        x *= tl.div_rn(largest, peak)[:, None]
    column = tl.arange(0, cache.PADDED)[None, :]
    store_values(entry[:, None], column, x, live[:, None] & (column < cache.WIDTH), cache.FORMAT)


@triton.jit
def change_basis(x: tensor, cache: Paged) -> tensor:
    if cache.FORMAT == INT8:
        x = hadamard(x, cache.ROTATION) / cache.ROTATION
    return x
