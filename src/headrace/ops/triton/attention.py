"""Paged attention, dense and sparse, over KV caches in any number format."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format, PerToken
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference.attention import LOWEST_SCORE
from headrace.ops.triton.arguments import (
    BLOCK_TABLE,
    FIRST_ROW,
    HEADER_WORDS,
    NUM_ROWS,
    START,
    PagedCache,
    Rows,
    StepArguments,
    change_basis,
    locate_rows,
    read_entries,
    write_entries,
)
from headrace.ops.triton.formats import dot
from headrace.ops.triton.launching import KernelLauncher, kernel, longest_span, next_power_of_two, row_tile, tile_size
from headrace.ops.types import Selection

# With fewer programs than this, part of the device would be idle, so the keys are split among programs (split-KV).
TARGET_PROGRAMS = 256
MAX_SPLITS = 32
LOWEST = constexpr(LOWEST_SCORE)
STATISTICS_WIDTH = constexpr(STRIP)  # The number of columns that follow each head in a partial result.


class TritonAttentionOps(KernelLauncher):
    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        items = len(x) * cache.parts
        block_rows = row_tile(items, 4 * cache.width)
        grid = (ceil_div(items, block_rows),)
        arguments = Rows.of(x), PagedCache.of(cache, batch.pool), self._step(batch), items
        self._launch(store_entries_kernel, grid, *arguments, BLOCK_ROWS=block_rows, enable_fp_fusion=False)

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        return self._attend(q, keys, values, scale, selection, batch, for_dcp=False)

    def attend_stripe(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        return self._attend(q, keys, values, scale, selection, batch, for_dcp=True)

    def merge_stripes(self, parts: Tensor, stripes: int, width: int) -> Tensor:
        heads = parts.shape[1] // (stripes * (width + STRIP))
        out = self._new(len(parts), heads * width)
        items = len(parts) * heads
        block_rows = row_tile(items, 8 * width)
        grid = (ceil_div(items, block_rows),)
        arguments = Rows.of(parts), Rows.of(out), items, heads, stripes
        self._launch(
            merge_partials_kernel,
            grid,
            *arguments,
            WIDTH=width,
            BLOCK_ROWS=block_rows,
            BLOCK_COLUMNS=next_power_of_two(width),
        )
        return out

    def _attend(
        self,
        q: Tensor,
        keys: PerToken,
        values: PerToken,
        scale: float,
        selection: Selection | None,
        batch: Batch,
        for_dcp: bool,
    ) -> Tensor:
        """Launches attention. Each program's queries are some rows of one span, times some query heads of one KV head.

        With `for_dcp`, the result is a partial one, as `attend_stripe` describes.
        """
        heads = q.shape[1] // keys.width
        heads_per_kv_head = heads // keys.parts
        longest = longest_span(batch)
        max_width = next_power_of_two(max(keys.width, values.width))
        is_float32 = Format.FLOAT32 in (keys.format, values.format)

        # This many queries or keys of the widest head fit in shared memory.
        max_tile = max(16, min(64, (16 if is_float32 else 32) * 512 // max_width))
        block_heads = min(next_power_of_two(heads_per_kv_head), tile_size(max_tile, 512, heads_per_kv_head))
        # Sparse rows have different keys, so on a device each program takes just one of them.
        device_rows = 1 if selection or longest == 1 else max_tile // block_heads
        # The interpreter takes only a few, because it multiplies each row by the keys of all the program's rows.
        interpreted_rows = min(16, 512 // block_heads) if selection else 512 // block_heads
        block_rows = tile_size(device_rows, interpreted_rows, longest)
        block_heads = max(block_heads, 16 // block_rows)
        tiles = ceil_div(longest, block_rows)
        query_programs = tiles * ceil_div(heads_per_kv_head, block_heads)
        kv_programs = len(batch.spans) * keys.parts

        splits = 1
        if not for_dcp:
            device_splits = min(MAX_SPLITS, TARGET_PROGRAMS // (query_programs * kv_programs))
            splits = tile_size(device_splits, 2, needed=2 if longest == 1 else 1)
        is_partial = for_dcp or splits > 1
        head_width = values.width + STRIP if is_partial else values.width
        out = self._new(len(q), splits * heads * head_width)

        self._launch(
            attention_kernel,
            (query_programs, kv_programs, splits),
            Rows.of(q),
            PagedCache.of(keys, batch.pool),
            None if values == keys else PagedCache.of(values, batch.pool),
            Rows.of(selection.pools) if selection else None,
            float(scale),
            self._step(batch),
            Rows.of(out),
            heads_per_kv_head,
            tiles,
            BUDGET=selection.pools.shape[1] if selection else 0,
            POOL_SIZE=selection.pool_size if selection else 1,
            PARTIAL=is_partial,
            OPERANDS=(Format.FLOAT32 if is_float32 else Format.BFLOAT16).value,
            BLOCK_ROWS=block_rows,
            BLOCK_HEADS=block_heads,
            BLOCK_KEYS=tile_size(max_tile, min(1024, (1 << 19) // max_width), 1024 if selection else 256),
            num_warps=8,
            num_stages=1,
        )
        return self.merge_stripes(out, splits, values.width) if splits > 1 else out


@kernel
def store_entries_kernel(x: Rows, cache: PagedCache, step: StepArguments, items: tensor, BLOCK_ROWS: constexpr) -> None:
    """Writes rows to the KV cache. An item is one KV head of one row."""
    item = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, cache.PADDED_WIDTH)[None, :]
    row = item // cache.PARTS
    kv_head = item % cache.PARTS
    mask = item < items
    span, position = locate_rows(step, row, mask)
    source = x.data + (row * x.stride + kv_head * cache.WIDTH)[:, None] + column
    values = tl.load(source, mask[:, None] & (column < cache.WIDTH), 0.0)
    write_entries(step, cache, tl.load(span + BLOCK_TABLE), kv_head, position - cache.LAG, values, mask)


@kernel
def attention_kernel(
    queries: Rows,
    keys: PagedCache,
    values: PagedCache,
    pools: Rows,
    scale: tensor,
    step: StepArguments,
    out: Rows,
    heads_per_kv_head: tensor,
    tiles: tensor,
    BUDGET: constexpr,
    POOL_SIZE: constexpr,
    PARTIAL: constexpr,
    OPERANDS: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_HEADS: constexpr,
    BLOCK_KEYS: constexpr,
) -> None:
    """Computes attention with an online softmax. If `values` is None, the keys are the values too, as in MLA.

    In a PARTIAL result, each head's output is followed by its maximum score and its sum of exponentials.
    """
    span = step.spans + HEADER_WORDS * (tl.program_id(1) // keys.PARTS)
    kv_head = tl.program_id(1) % keys.PARTS
    row_offset = tl.program_id(0) % tiles * BLOCK_ROWS
    num_rows = tl.minimum(tl.load(span + NUM_ROWS) - row_offset, BLOCK_ROWS)
    if num_rows <= 0:
        return
    first_row = tl.load(span + FIRST_ROW) + row_offset
    start = tl.load(span + START) + row_offset - keys.LAG
    block_table = tl.load(span + BLOCK_TABLE)
    query_row = tl.arange(0, BLOCK_ROWS * BLOCK_HEADS)[:, None] // BLOCK_HEADS
    head = tl.program_id(0) // tiles * BLOCK_HEADS + tl.arange(0, BLOCK_ROWS * BLOCK_HEADS)[:, None] % BLOCK_HEADS
    mask = (query_row < num_rows) & (head < heads_per_kv_head)
    column = tl.arange(0, keys.PADDED_WIDTH)[None, :]
    head += kv_head * heads_per_kv_head
    source = queries.data + (first_row + query_row) * queries.stride + head * keys.WIDTH + column
    q = change_basis(tl.load(source, mask & (column < keys.WIDTH), 0.0), keys) * scale

    # In sparse attention the rows' lists of keys are concatenated. Each list has the row's selected pools, and then its
    # incomplete pool.
    KEYS_PER_ROW: constexpr = (BUDGET + 1) * POOL_SIZE
    num_keys = start + num_rows
    if pools is not None:
        num_keys = (num_rows - 1) * KEYS_PER_ROW + tl.minimum(KEYS_PER_ROW, num_keys)
    keys_per_split = tl.cdiv(tl.cdiv(num_keys, BLOCK_KEYS), tl.num_programs(2)) * BLOCK_KEYS
    PADDED_WIDTH: constexpr = keys.PADDED_WIDTH if values is None else values.PADDED_WIDTH
    max_score = tl.full([BLOCK_ROWS * BLOCK_HEADS], LOWEST, tl.float32)
    sum_exp = tl.full([BLOCK_ROWS * BLOCK_HEADS], 0.0, tl.float32)
    accumulator = tl.full([BLOCK_ROWS * BLOCK_HEADS, PADDED_WIDTH], 0.0, tl.float32)
    split_start = tl.program_id(2) * keys_per_split
    split_end = tl.minimum(num_keys, (tl.program_id(2) + 1) * keys_per_split)
    for first in range(split_start, split_end, BLOCK_KEYS):
        index = first + tl.arange(0, BLOCK_KEYS)
        key_mask = index < num_keys
        if pools is None:
            visible = index[None, :] <= start + query_row
        else:
            key_row = index // KEYS_PER_ROW
            selection_index = index % KEYS_PER_ROW // POOL_SIZE
            complete = (start + key_row + 1) // POOL_SIZE
            chosen = tl.load(
                pools.data + (first_row + key_row) * pools.stride + selection_index,
                key_mask & (selection_index < BUDGET),
                0,
            )
            sparse_pool = tl.where(selection_index < BUDGET, chosen, complete)
            # A row with no more complete pools than the budget attends to all of them.
            pool_index = tl.where(complete > BUDGET, sparse_pool, selection_index)
            index = pool_index * POOL_SIZE + index % POOL_SIZE
            key_mask &= index <= start + key_row
            visible = key_row[None, :] == query_row
        key_mask &= (index + keys.LAG) % keys.DCP_SIZE == keys.DCP_RANK
        k = read_entries(step, keys, block_table, kv_head, index, key_mask)
        scores = tl.where(visible & key_mask[None, :], dot(q, tl.trans(k), OPERANDS), float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        rescale = tl.exp(max_score - new_max)
        weights = tl.exp(scores - new_max[:, None])
        v = k if values is None else read_entries(step, values, block_table, kv_head, index, key_mask)
        max_score = new_max
        sum_exp = sum_exp * rescale + tl.sum(weights, 1)
        accumulator = accumulator * rescale[:, None] + dot(weights, v, OPERANDS)

    accumulator /= tl.maximum(sum_exp, 1.0)[:, None]
    accumulator = change_basis(accumulator, keys) if values is None else change_basis(accumulator, values)
    WIDTH: constexpr = keys.WIDTH if values is None else values.WIDTH
    head += tl.program_id(2) * keys.PARTS * heads_per_kv_head
    HEAD_STRIDE: constexpr = WIDTH + STATISTICS_WIDTH if PARTIAL else WIDTH
    target = out.data + (first_row + query_row) * out.stride + head * HEAD_STRIDE
    out_column = tl.arange(0, PADDED_WIDTH)
    tl.store(target + out_column[None, :], accumulator, mask & (out_column < WIDTH)[None, :])
    if PARTIAL:
        tail = tl.arange(0, STATISTICS_WIDTH)[None, :]
        statistics = tl.where(tail == 0, max_score[:, None], tl.where(tail == 1, sum_exp[:, None], 0.0))
        tl.store(target + WIDTH + tail, statistics, mask)


@kernel
def merge_partials_kernel(
    parts: Rows,
    out: Rows,
    items: tensor,
    heads: tensor,
    splits: tensor,
    WIDTH: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Merges the partial results of split-KV programs or of DCP ranks. An item is one head of one row."""
    item = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    row = item // heads
    head = item % heads
    mask = item < items
    max_score = tl.full([BLOCK_ROWS, 1], LOWEST, tl.float32)
    sum_exp = tl.full([BLOCK_ROWS, 1], 0.0, tl.float32)
    accumulator = tl.full([BLOCK_ROWS, BLOCK_COLUMNS], 0.0, tl.float32)
    for split in range(splits):
        partial = parts.data + row * parts.stride + (split * heads + head) * (WIDTH + STATISTICS_WIDTH)
        partial_max = tl.load(partial + WIDTH, mask, 0.0)
        new_max = tl.maximum(max_score, partial_max)
        rescale = tl.exp(max_score - new_max)
        weight = tl.exp(partial_max - new_max) * tl.load(partial + WIDTH + 1, mask, 0.0)
        accumulator = accumulator * rescale + weight * tl.load(partial + column, mask & (column < WIDTH), 0.0)
        max_score = new_max
        sum_exp = sum_exp * rescale + weight
    tl.store(out.data + row * out.stride + head * WIDTH + column, accumulator / sum_exp, mask & (column < WIDTH))
