"""Windows: the last few rows of a sequence, in a ring indexed by position. And the ops that read one."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import PerToken, PerWindow
from headrace.ops.batch import AXES, Batch, StatePool
from headrace.ops.triton.arguments import (
    COUNT,
    FIRST_ROW,
    HEADER,
    SAVES,
    START,
    TABLE,
    Paged,
    Rows,
    Slotted,
    Step,
    locate,
    save_of,
    slot_entry,
    write_entries,
)
from headrace.ops.triton.formats import load_values, rounded, sigmoid, store_values
from headrace.ops.triton.launching import Launcher, column_tile, kernel, padded, row_tile, tile
from headrace.ops.types import Norm

COUNT_COLUMN = constexpr(AXES)


class WindowOps(Launcher):
    def copy_blocks(self, pool: StatePool, source: Sequence[int], target: Sequence[int]) -> None:
        if source:
            words, listed = pool.memory.view(torch.int32), self._sent(torch.tensor([source, target]))
            columns = column_tile(words.shape[1])
            self._launch(copy_rows, (ceil_div(words.shape[1], columns), len(source)), Rows.of(words), listed, C=columns)

    def remember(self, x: Tensor, window: PerWindow, batch: Batch) -> None:
        columns, stored = min(padded(x.shape[1]), tile(256, 1 << 14, x.shape[1])), self._slotted(window, batch)
        grid = len(batch.spans), ceil_div(x.shape[1], columns)
        self._launch(remember_rows, grid, Rows.of(x), stored, self._step(batch), E=padded(window.entries), C=columns)

    def previous_rows(self, x: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        return self._look_back(x, None, window, batch)

    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        out = self._look_back(x, taps, window, batch)
        self.remember(x, window, batch)
        return out

    def place_tokens(self, window: PerWindow, batch: Batch) -> Tensor:
        out, given = self._new(batch.rows, window.width), Rows.of(self._device_tables(batch).places)
        arguments = given, self._slotted(window, batch), self._step(batch), Rows.of(out)
        self._launch(count_places, (len(batch.spans),), *arguments, R=tile(64, 512, batch.rows))
        self.remember(out, window, batch)
        return out

    def pool_keys(
        self, x: Tensor, norm: Norm, norm_bias: Tensor, gate_bias: Tensor, window: PerWindow, pooled: PerToken,
        batch: Batch,
    ) -> None:  # fmt: skip
        height, inputs = row_tile(batch.rows, 8 * pooled.width), (norm.weight, norm_bias, float(norm.eps))
        stored = self._slotted(window, batch), Paged.of(pooled, batch.pool), self._step(batch)
        arguments = Rows.of(x), *inputs, Rows.of(gate_bias), *stored, batch.rows
        self._launch(pool, (ceil_div(batch.rows, height),), *arguments, R=height)
        self.remember(x, window, batch)

    def _look_back(self, x: Tensor | None, taps: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        out = self._new(batch.rows, width := window.parts * window.width)
        height = row_tile(batch.rows, 4 * (columns := column_tile(width)))
        inputs = Rows.of(out if x is None else x), None if taps is None else Rows.of(taps)
        arguments = *inputs, self._slotted(window, batch), self._step(batch), Rows.of(out), batch.rows
        grid, count = (ceil_div(batch.rows, height), ceil_div(width, columns)), 0 if taps is None else len(taps)
        self._launch(look_back, grid, *arguments, TAPS=count, R=height, C=columns)
        return out


@kernel
def copy_rows(memory: Rows, listed: tensor, C: constexpr) -> None:
    column, source = tl.program_id(0) * C + tl.arange(0, C), listed + tl.program_id(1)
    words = tl.load(memory.data + tl.load(source) * memory.stride + column, column < memory.stride)
    tl.store(memory.data + tl.load(source + tl.num_programs(1)) * memory.stride + column, words, column < memory.stride)


@triton.jit
def recent(
    x: Rows, window: Slotted, step: Step, span: tensor, position: tensor, column: tensor, live: tensor
) -> tensor:
    """The rows at these positions as the window stores them, from this step or from the ring; zero before the first."""
    start = tl.load(span + START)
    row, index = tl.load(span + FIRST_ROW) + position - start, tl.maximum(position, 0) % window.ENTRIES
    own = rounded(tl.load(x.data + row * x.stride + column, live & (position >= start), 0.0), window.FORMAT)
    entry = slot_entry(step, window, tl.load(span + TABLE), column // window.WIDTH, index)
    return own + load_values(entry, column % window.WIDTH, live & (position < start) & (position >= 0), window.FORMAT)


@kernel
def remember_rows(x: Rows, window: Slotted, step: Step, E: constexpr, C: constexpr) -> None:
    span, back = step.spans + HEADER * tl.program_id(0), tl.arange(0, E)[:, None]
    column, saves = tl.program_id(1) * C + tl.arange(0, C)[None, :], tl.load(span + SAVES)
    for index in range(saves + 1):  # the slot itself comes last, since its checkpoints read it
        end, table = save_of(step, span, index)
        earliest = 0
        if index == saves:
            earliest = tl.load(span + START)
            end, table = earliest + tl.load(span + COUNT), tl.load(span + TABLE)
        position = end - 1 - back
        live = (back < window.ENTRIES) & (position >= earliest) & (column < window.PARTS * window.WIDTH)
        values = recent(x, window, step, span, position, column, live)
        entry = slot_entry(step, window, table, column // window.WIDTH, tl.maximum(position, 0) % window.ENTRIES)
        tl.debug_barrier()
        store_values(entry, column % window.WIDTH, values, live, window.FORMAT)


@kernel
def look_back(
    x: Rows, taps: Rows, window: Slotted, step: Step, out: Rows, rows: tensor, TAPS: constexpr, R: constexpr,
    C: constexpr,
) -> None:  # fmt: skip
    """The convolution, or without taps just the row before."""
    row = tl.program_id(0) * R + tl.arange(0, R)[:, None]
    column = tl.program_id(1) * C + tl.arange(0, C)[None, :]
    span, position = locate(step, row, row < rows)
    has_column = column < window.PARTS * window.WIDTH
    live = (row < rows) & has_column
    if taps is None:
        y = recent(x, window, step, span, position - 1, column, live)
    else:
        y = tl.full([R, C], 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps.data + tap * taps.stride + column, has_column, 0.0)
            y += weight * recent(x, window, step, span, position - (TAPS - 1 - tap), column, live)
        y *= sigmoid(y)
    tl.store(out.data + row * out.stride + column, y, live)


@kernel
def count_places(given: Rows, window: Slotted, step: Step, out: Rows, R: constexpr) -> None:
    span, column = step.spans + HEADER * tl.program_id(0), tl.arange(0, window.WIDTH)[None, :]
    first, start = tl.load(span + FIRST_ROW), tl.load(span + START)
    last = slot_entry(step, window, tl.load(span + TABLE), 0, (start + window.ENTRIES - 1) % window.ENTRIES)
    count, end = load_values(last, COUNT_COLUMN, start > 0, window.FORMAT), first + tl.load(span + COUNT)
    for top in range(first, end, R):
        row = top + tl.arange(0, R)[:, None]
        is_given = tl.load(step.tokens + row, row < end, 0) < 0
        terms = tl.load(given.data + row * given.stride + column, is_given & (column <= COUNT_COLUMN), 0.0)
        terms = tl.where(is_given, terms, (column == COUNT_COLUMN).to(tl.float32))
        advance = tl.sum(tl.where(column == COUNT_COLUMN, terms, 0.0), 1)
        places = (count + tl.cumsum(advance, 0) - advance)[:, None] + terms
        tl.store(out.data + row * out.stride + column, tl.where(column <= COUNT_COLUMN, places, 0.0), row < end)
        count += tl.sum(advance, 0)


@kernel
def pool(
    x: Rows, weight: tensor, bias: tensor, eps: tensor, gate_bias: Rows, window: Slotted, pooled: Paged, step: Step,
    rows: tensor, R: constexpr,
) -> None:  # fmt: skip
    """The row that completes a pool writes its key."""
    row, column = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, pooled.PADDED)[None, :]
    span, position = locate(step, row, row < rows)
    count, has_column = position + 1 - pooled.LAG, column < pooled.WIDTH
    completes = (row < rows) & (count > 0) & (count % pooled.TOKENS == 0)
    live, peak = completes[:, None] & has_column, tl.full([R, pooled.PADDED], float("-inf"), tl.float32)
    total, sums = tl.full(peak.shape, 0.0, tl.float32), tl.full(peak.shape, 0.0, tl.float32)
    for member in range(pooled.TOKENS):
        own = (position + 1 - pooled.TOKENS + member)[:, None]
        key = recent(x, window, step, span[:, None], own, column, live)
        key = tl.where(has_column, key - tl.sum(key, 1)[:, None] / pooled.WIDTH, 0.0)
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] / pooled.WIDTH + eps)
        key = key * tl.load(weight + column, has_column, 0.0) + tl.load(bias + column, has_column, 0.0)
        gate = recent(x, window, step, span[:, None], own, column + pooled.WIDTH, live)
        gate += tl.load(gate_bias.data + member * gate_bias.stride + column, has_column, 0.0)
        higher = tl.maximum(peak, gate)
        kept, share = tl.exp(peak - higher), tl.exp(gate - higher)
        peak, total, sums = higher, total * kept + share, sums * kept + share * key
    write_entries(step, pooled, tl.load(span + TABLE), 0, count // pooled.TOKENS - 1, sums / total, completes)
