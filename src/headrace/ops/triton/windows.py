"""Windows, and the ops that read them.

A window holds the last few rows of a sequence in a circular buffer that is indexed by position.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import PerToken, PerWindow
from headrace.ops.batch import MROPE_AXES, Batch, StatePool
from headrace.ops.triton.arguments import (
    BLOCK_TABLE,
    FIRST_ROW,
    HEADER_WORDS,
    NUM_ROWS,
    NUM_SNAPSHOTS,
    START,
    PagedCache,
    Rows,
    SlotState,
    StepArguments,
    locate_rows,
    slot_entry,
    snapshot_of,
    write_entries,
)
from headrace.ops.triton.formats import load_values, rounded, sigmoid, store_values
from headrace.ops.triton.launching import KernelLauncher, column_tile, kernel, next_power_of_two, row_tile, tile_size
from headrace.ops.types import Norm

COUNTER_COLUMN = constexpr(MROPE_AXES)


class TritonWindowOps(KernelLauncher):
    def copy_blocks(self, pool: StatePool, source: Sequence[int], target: Sequence[int]) -> None:
        if not source:
            return
        words = pool.memory.view(torch.int32)
        block_ids = self._to_device(torch.tensor([source, target]))
        columns = column_tile(words.shape[1])
        grid = ceil_div(words.shape[1], columns), len(source)
        self._launch(copy_blocks_kernel, grid, Rows.of(words), block_ids, BLOCK_COLUMNS=columns)

    def remember(self, x: Tensor, window: PerWindow, batch: Batch) -> None:
        columns = min(next_power_of_two(x.shape[1]), tile_size(256, 1 << 14, x.shape[1]))
        stored = self._slot_state(window, batch)
        grid = len(batch.spans), ceil_div(x.shape[1], columns)
        self._launch(
            update_window_kernel,
            grid,
            Rows.of(x),
            stored,
            self._step(batch),
            BLOCK_ENTRIES=next_power_of_two(window.entries),
            BLOCK_COLUMNS=columns,
        )

    def previous_rows(self, x: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        return self._convolve(x, None, window, batch)

    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        out = self._convolve(x, taps, window, batch)
        self.remember(x, window, batch)
        return out

    def place_tokens(self, window: PerWindow, batch: Batch) -> Tensor:
        out = self._new(batch.rows, window.width)
        input_positions = Rows.of(self._device_tables(batch).input_positions)
        arguments = input_positions, self._slot_state(window, batch), self._step(batch), Rows.of(out)
        self._launch(mrope_positions_kernel, (len(batch.spans),), *arguments, BLOCK_ROWS=tile_size(64, 512, batch.rows))
        self.remember(out, window, batch)
        return out

    def pool_keys(
        self,
        x: Tensor,
        norm: Norm,
        norm_bias: Tensor,
        gate_bias: Tensor,
        window: PerWindow,
        pooled: PerToken,
        batch: Batch,
    ) -> None:
        block_rows = row_tile(batch.rows, 8 * pooled.width)
        inputs = (norm.weight, norm_bias, float(norm.eps))
        stored = self._slot_state(window, batch), PagedCache.of(pooled, batch.pool), self._step(batch)
        arguments = Rows.of(x), *inputs, Rows.of(gate_bias), *stored, batch.rows
        self._launch(pool_keys_kernel, (ceil_div(batch.rows, block_rows),), *arguments, BLOCK_ROWS=block_rows)
        self.remember(x, window, batch)

    def _convolve(self, x: Tensor | None, taps: Tensor | None, window: PerWindow, batch: Batch) -> Tensor:
        width = window.parts * window.width
        out = self._new(batch.rows, width)
        columns = column_tile(width)
        block_rows = row_tile(batch.rows, 4 * columns)
        self._launch(
            short_conv_kernel,
            (ceil_div(batch.rows, block_rows), ceil_div(width, columns)),
            Rows.of(out if x is None else x),  # Without x, no row of this step is read, so any pointer will do.
            None if taps is None else Rows.of(taps),
            self._slot_state(window, batch),
            self._step(batch),
            Rows.of(out),
            batch.rows,
            TAPS=0 if taps is None else len(taps),
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=columns,
        )
        return out


@kernel
def copy_blocks_kernel(memory: Rows, block_ids: tensor, BLOCK_COLUMNS: constexpr) -> None:
    """Copies blocks within the block pool. `block_ids` is [2, blocks]: the sources, and then the targets."""
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    source = block_ids + tl.program_id(1)
    words = tl.load(memory.data + tl.load(source) * memory.stride + column, column < memory.stride)
    tl.store(memory.data + tl.load(source + tl.num_programs(1)) * memory.stride + column, words, column < memory.stride)


@triton.jit
def load_window_rows(
    x: Rows, window: SlotState, step: StepArguments, span: tensor, position: tensor, column: tensor, mask: tensor
) -> tensor:
    """Loads a sequence's rows at these positions, from this step's input or from the window.

    Either way they are rounded to the window's format. A negative position gives zeros.
    """
    start = tl.load(span + START)
    row = tl.load(span + FIRST_ROW) + position - start
    index = tl.maximum(position, 0) % window.ENTRIES
    new = rounded(tl.load(x.data + row * x.stride + column, mask & (position >= start), 0.0), window.FORMAT)
    entry = slot_entry(step, window, tl.load(span + BLOCK_TABLE), column // window.WIDTH, index)
    return new + load_values(entry, column % window.WIDTH, mask & (position < start) & (position >= 0), window.FORMAT)


@kernel
def update_window_kernel(
    x: Rows, window: SlotState, step: StepArguments, BLOCK_ENTRIES: constexpr, BLOCK_COLUMNS: constexpr
) -> None:
    """Stores a span's last rows in its window. Each of the span's snapshots gets the rows before its own position."""
    span = step.spans + HEADER_WORDS * tl.program_id(0)
    back = tl.arange(0, BLOCK_ENTRIES)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    num_snapshots = tl.load(span + NUM_SNAPSHOTS)
    # The span's own window is written last, because the snapshots read its old rows.
    for index in range(num_snapshots + 1):
        end, block_table = snapshot_of(step, span, index)
        earliest = 0
        if index == num_snapshots:
            earliest = tl.load(span + START)
            end = earliest + tl.load(span + NUM_ROWS)
            block_table = tl.load(span + BLOCK_TABLE)
        position = end - 1 - back
        mask = (back < window.ENTRIES) & (position >= earliest) & (column < window.PARTS * window.WIDTH)
        values = load_window_rows(x, window, step, span, position, column, mask)
        entry = slot_entry(step, window, block_table, column // window.WIDTH, tl.maximum(position, 0) % window.ENTRIES)
        tl.debug_barrier()
        store_values(entry, column % window.WIDTH, values, mask, window.FORMAT)


@kernel
def short_conv_kernel(
    x: Rows,
    taps: Rows,
    window: SlotState,
    step: StepArguments,
    out: Rows,
    rows: tensor,
    TAPS: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Computes SiLU of a causal depthwise convolution. If `taps` is None, it writes each row's previous row instead."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    span, position = locate_rows(step, row, row < rows)
    has_column = column < window.PARTS * window.WIDTH
    mask = (row < rows) & has_column
    if taps is None:
        y = load_window_rows(x, window, step, span, position - 1, column, mask)
    else:
        y = tl.full([BLOCK_ROWS, BLOCK_COLUMNS], 0.0, tl.float32)
        for tap in tl.static_range(TAPS):
            weight = tl.load(taps.data + tap * taps.stride + column, has_column, 0.0)
            y += weight * load_window_rows(x, window, step, span, position - (TAPS - 1 - tap), column, mask)
        y *= sigmoid(y)
    tl.store(out.data + row * out.stride + column, y, mask)


@kernel
def mrope_positions_kernel(
    input_positions: Rows, window: SlotState, step: StepArguments, out: Rows, BLOCK_ROWS: constexpr
) -> None:
    """Computes one span's M-RoPE positions, as `Ops.place_tokens` describes them."""
    span = step.spans + HEADER_WORDS * tl.program_id(0)
    column = tl.arange(0, window.WIDTH)[None, :]
    first = tl.load(span + FIRST_ROW)
    start = tl.load(span + START)
    last = slot_entry(step, window, tl.load(span + BLOCK_TABLE), 0, (start + window.ENTRIES - 1) % window.ENTRIES)
    counter = load_values(last, COUNTER_COLUMN, start > 0, window.FORMAT)
    end = first + tl.load(span + NUM_ROWS)
    for tile_first_row in range(first, end, BLOCK_ROWS):
        row = tile_first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        is_image = tl.load(step.tokens + row, row < end, 0) < 0
        offsets = tl.load(
            input_positions.data + row * input_positions.stride + column, is_image & (column <= COUNTER_COLUMN), 0.0
        )
        offsets = tl.where(is_image, offsets, (column == COUNTER_COLUMN).to(tl.float32))
        advance = tl.sum(tl.where(column == COUNTER_COLUMN, offsets, 0.0), 1)
        positions = (counter + tl.cumsum(advance, 0) - advance)[:, None] + offsets
        tl.store(out.data + row * out.stride + column, tl.where(column <= COUNTER_COLUMN, positions, 0.0), row < end)
        counter += tl.sum(advance, 0)


@kernel
def pool_keys_kernel(
    x: Rows,
    weight: tensor,
    bias: tensor,
    eps: tensor,
    gate_bias: Rows,
    window: SlotState,
    pooled: PagedCache,
    step: StepArguments,
    rows: tensor,
    BLOCK_ROWS: constexpr,
) -> None:
    """Stores the indexer's pooled key for each row that completes a pool, with an online softmax over its gates."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, pooled.PADDED_WIDTH)[None, :]
    span, position = locate_rows(step, row, row < rows)
    count = position + 1 - pooled.LAG
    has_column = column < pooled.WIDTH
    completes = (row < rows) & (count > 0) & (count % pooled.TOKENS_PER_ENTRY == 0)
    mask = completes[:, None] & has_column
    max_gate = tl.full([BLOCK_ROWS, pooled.PADDED_WIDTH], float("-inf"), tl.float32)
    sum_exp = tl.full(max_gate.shape, 0.0, tl.float32)
    sums = tl.full(max_gate.shape, 0.0, tl.float32)
    for member in range(pooled.TOKENS_PER_ENTRY):
        token_position = (position + 1 - pooled.TOKENS_PER_ENTRY + member)[:, None]
        key = load_window_rows(x, window, step, span[:, None], token_position, column, mask)
        key = tl.where(has_column, key - tl.sum(key, 1)[:, None] / pooled.WIDTH, 0.0)
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] / pooled.WIDTH + eps)
        key = key * tl.load(weight + column, has_column, 0.0) + tl.load(bias + column, has_column, 0.0)
        gate = load_window_rows(x, window, step, span[:, None], token_position, column + pooled.WIDTH, mask)
        gate += tl.load(gate_bias.data + member * gate_bias.stride + column, has_column, 0.0)
        new_max = tl.maximum(max_gate, gate)
        rescale = tl.exp(max_gate - new_max)
        token_weight = tl.exp(gate - new_max)
        max_gate = new_max
        sum_exp = sum_exp * rescale + token_weight
        sums = sums * rescale + token_weight * key
    write_entries(
        step, pooled, tl.load(span + BLOCK_TABLE), 0, count // pooled.TOKENS_PER_ENTRY - 1, sums / sum_exp, completes
    )
