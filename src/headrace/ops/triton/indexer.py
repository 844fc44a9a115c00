"""The indexer of sparse attention, which selects the top-k pools of tokens for each row.

Scores go to a workspace of fixed size. Rows are handled as many at a time as fit it at the longest context.
"""

from functools import cached_property

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.errors import LoadError
from headrace.core.sizes import ceil_div
from headrace.core.state import Format, PerToken
from headrace.ops.batch import Batch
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
)
from headrace.ops.triton.formats import dot
from headrace.ops.triton.launching import KernelLauncher, kernel, longest_span, next_power_of_two, tile_size
from headrace.ops.triton.ranking import ordered_bits, radix_threshold
from headrace.ops.triton.scratch import MAX_SCORES
from headrace.ops.types import Selection

TARGET_PROGRAMS = 512  # With fewer programs than this, each row's pools are split among several.


class TritonIndexerOps(KernelLauncher):
    @cached_property
    def _scores(self) -> Tensor:
        return self._new(MAX_SCORES)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        max_pools = ceil_div(batch.tables.max_tokens, 16 * pooled.tokens_per_entry) * 16
        if max_pools > MAX_SCORES:
            raise LoadError(f"the triton back end takes {MAX_SCORES:,} pools; lower --max-model-len")
        scores = Rows(self._scores, stride=max_pools)
        cache = PagedCache.of(pooled, batch.pool)
        step = self._step(batch)
        chosen = self._new(len(q), budget, dtype=torch.int32)
        heads = head_weights.shape[1]
        longest = longest_span(batch)
        block_heads = max(16, next_power_of_two(heads))
        block_rows = tile_size(1 if longest == 1 else 64 // block_heads, 2048 // block_heads, longest)
        tiles = ceil_div(longest, block_rows)
        operands = Format.FLOAT32 if pooled.format is Format.FLOAT32 else Format.BFLOAT16
        splits = tile_size(min(ceil_div(max_pools, 256), TARGET_PROGRAMS // (tiles * len(batch.spans))), 1, 1)
        rows_at_once = MAX_SCORES // max_pools
        for first in range(0, len(q), rows_at_once):
            end = min(len(q), first + rows_at_once)
            common = scores, cache, step, first, end
            self._launch(
                score_pools_kernel,
                (tiles, len(batch.spans), splits),
                Rows.of(q),
                Rows.of(head_weights),
                *common,
                BUDGET=budget,
                HEADS=heads,
                OPERANDS=operands.value,
                BLOCK_ROWS=block_rows,
                BLOCK_HEADS=block_heads,
                BLOCK_POOLS=tile_size(64, 256, max_pools, minimum=16),
            )
            select_rows = tile_size(1, 128, end - first)
            self._launch(
                select_pools_kernel,
                (ceil_div(end - first, select_rows),),
                Rows.of(chosen),
                *common,
                BUDGET=budget,
                BLOCK_ROWS=select_rows,
                BLOCK_POOLS=tile_size(1024, 256, max_pools),
                num_warps=8,
            )
        return Selection(chosen, pooled.tokens_per_entry)


@kernel
def score_pools_kernel(
    queries: Rows,
    head_weights: Rows,
    scores: Rows,
    pooled: PagedCache,
    step: StepArguments,
    first_row: tensor,
    rows: tensor,
    BUDGET: constexpr,
    HEADS: constexpr,
    OPERANDS: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_HEADS: constexpr,
    BLOCK_POOLS: constexpr,
) -> None:
    """Scores every complete pool for a tile of one span's rows. Only rows from `first_row` up to `rows` are written."""
    span = step.spans + HEADER_WORDS * tl.program_id(1)
    span_first_row = tl.load(span + FIRST_ROW)
    tile_first_row = span_first_row + tl.program_id(0) * BLOCK_ROWS
    end = tl.minimum(tl.minimum(tile_first_row + BLOCK_ROWS, span_first_row + tl.load(span + NUM_ROWS)), rows)
    num_pools = (tl.load(span + START) + end - span_first_row - pooled.LAG) // pooled.TOKENS_PER_ENTRY
    if (end <= tl.maximum(tile_first_row, first_row)) | (num_pools <= BUDGET):
        return
    row = tile_first_row + tl.arange(0, BLOCK_ROWS * BLOCK_HEADS)[:, None] // BLOCK_HEADS
    head = tl.arange(0, BLOCK_ROWS * BLOCK_HEADS)[:, None] % BLOCK_HEADS
    mask = (row < end) & (head < HEADS)
    column = tl.arange(0, pooled.PADDED_WIDTH)[None, :]
    source = queries.data + row * queries.stride + head * pooled.WIDTH + column
    q = change_basis(tl.load(source, mask & (column < pooled.WIDTH), 0.0), pooled)
    weights = tl.load(head_weights.data + row * head_weights.stride + head, mask, 0.0)
    out_row = tile_first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    for first in range(tl.program_id(2) * BLOCK_POOLS, num_pools, tl.num_programs(2) * BLOCK_POOLS):
        index = first + tl.arange(0, BLOCK_POOLS)
        keys = read_entries(step, pooled, tl.load(span + BLOCK_TABLE), 0, index, index < num_pools)
        terms = weights * tl.maximum(dot(q, tl.trans(keys), OPERANDS), 0.0)
        store_mask = (out_row >= first_row) & (out_row < end) & (index < num_pools)[None, :]
        target = scores.data + (out_row - first_row) * scores.stride + index[None, :]
        tl.store(target, tl.sum(tl.reshape(terms, [BLOCK_ROWS, BLOCK_HEADS, BLOCK_POOLS]), 1), store_mask)


@kernel
def select_pools_kernel(
    chosen: Rows,
    scores: Rows,
    pooled: PagedCache,
    step: StepArguments,
    first_row: tensor,
    rows: tensor,
    BUDGET: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_POOLS: constexpr,
) -> None:
    """Writes each row's top-k pools in position order.

    They are all the pools that score above the k-th best score, and the earliest of those that equal it.
    """
    row = first_row + tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    _, position = locate_rows(step, row, row < rows)
    num_pools = (position + 1 - pooled.LAG) // pooled.TOKENS_PER_ENTRY
    num_pools = tl.where((row < rows) & (num_pools > BUDGET), num_pools, 0)
    row_scores = scores.data + (row - first_row) * scores.stride
    max_pools = tl.max(num_pools)
    if max_pools == 0:
        return
    cutoff = radix_threshold(row_scores, num_pools, BUDGET, False, BLOCK_POOLS)
    ties = tl.full([BLOCK_ROWS, 1], BUDGET, tl.int32)
    for first in range(0, max_pools, BLOCK_POOLS):
        index = first + tl.arange(0, BLOCK_POOLS)[None, :]
        is_above = (index < num_pools) & (ordered_bits(tl.load(row_scores + index, index < num_pools, 0.0)) > cutoff)
        ties -= tl.sum(is_above.to(tl.int32), 1)[:, None]
    num_selected = tl.full([BLOCK_ROWS, 1], 0, tl.int32)
    for first in range(0, max_pools, BLOCK_POOLS):
        index = first + tl.arange(0, BLOCK_POOLS)[None, :]
        key = ordered_bits(tl.load(row_scores + index, index < num_pools, 0.0))
        is_tie = (index < num_pools) & (key == cutoff)
        is_selected = ((index < num_pools) & (key > cutoff)) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 1) <= ties))
        offset = num_selected + tl.cumsum(is_selected.to(tl.int32), 1) - 1
        tl.store(
            chosen.data + row * chosen.stride + offset, tl.broadcast_to(index, [BLOCK_ROWS, BLOCK_POOLS]), is_selected
        )
        num_selected += tl.sum(is_selected.to(tl.int32), 1)[:, None]
        ties -= tl.sum(is_tie.to(tl.int32), 1)[:, None]
