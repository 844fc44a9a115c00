"""The indexer. Scores go to a workspace of fixed size, as many rows at a time as fit it at the longest context."""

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
    COUNT,
    FIRST_ROW,
    HEADER,
    START,
    TABLE,
    Paged,
    Rows,
    Step,
    change_basis,
    locate,
    read_entries,
)
from headrace.ops.triton.formats import dot
from headrace.ops.triton.launching import Launcher, kernel, longest_span, padded, tile
from headrace.ops.triton.ranking import rank_of, threshold
from headrace.ops.types import Selection

SCORES = 1 << 24
PROGRAMS = 512


class IndexerOps(Launcher):
    @cached_property
    def _scores(self) -> Tensor:
        return self._new(SCORES)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        most = ceil_div(batch.tables.max_tokens, 16 * pooled.tokens_per_entry) * 16
        if most > SCORES:
            raise LoadError(f"the triton back end takes {SCORES:,} pools; lower --max-model-len")
        scores, stored = Rows(self._scores, most), (Paged.of(pooled, batch.pool), self._step(batch))
        chosen, heads, longest = (
            self._new(len(q), budget, dtype=torch.int32),
            head_weights.shape[1],
            longest_span(batch),
        )
        head_tile = max(16, padded(heads))
        height = tile(1 if longest == 1 else 64 // head_tile, 2048 // head_tile, longest)
        tiles, operands = (
            ceil_div(longest, height),
            Format.FLOAT32 if pooled.format is Format.FLOAT32 else Format.BFLOAT16,
        )
        splits = tile(min(ceil_div(most, 256), PROGRAMS // (tiles * len(batch.spans))), 1, 1)
        sizes = dict(HEADS=heads, OPERANDS=operands.value, R=height, H=head_tile, N=tile(64, 256, most, 16))
        for first in range(0, len(q), SCORES // most):
            last = min(len(q), first + SCORES // most)
            common, inputs = (scores, *stored, first, last), (Rows.of(q), Rows.of(head_weights))
            self._launch(score, (tiles, len(batch.spans), splits), *inputs, *common, BUDGET=budget, **sizes)
            rows, width = tile(1, 128, last - first), tile(1024, 256, most)
            grid = (ceil_div(last - first, rows),)
            self._launch(select, grid, Rows.of(chosen), *common, BUDGET=budget, R=rows, N=width, num_warps=8)
        return Selection(chosen, pooled.tokens_per_entry)


@kernel
def score(
    queries: Rows, head_weights: Rows, scores: Rows, pooled: Paged, step: Step, first_row: tensor, rows: tensor,
    BUDGET: constexpr, HEADS: constexpr, OPERANDS: constexpr, R: constexpr, H: constexpr, N: constexpr,
) -> None:  # fmt: skip
    """For a tile of one span's rows, as far as they lie between `first_row` and `rows`."""
    span = step.spans + HEADER * tl.program_id(1)
    origin = tl.load(span + FIRST_ROW)
    top = origin + tl.program_id(0) * R
    end = tl.minimum(tl.minimum(top + R, origin + tl.load(span + COUNT)), rows)
    count = (tl.load(span + START) + end - origin - pooled.LAG) // pooled.TOKENS
    if (end <= tl.maximum(top, first_row)) | (count <= BUDGET):
        return
    row, head = top + tl.arange(0, R * H)[:, None] // H, tl.arange(0, R * H)[:, None] % H
    live, column = (row < end) & (head < HEADS), tl.arange(0, pooled.PADDED)[None, :]
    source = queries.data + row * queries.stride + head * pooled.WIDTH + column
    q = change_basis(tl.load(source, live & (column < pooled.WIDTH), 0.0), pooled)
    weights, own = (
        tl.load(head_weights.data + row * head_weights.stride + head, live, 0.0),
        top + tl.arange(0, R)[:, None],
    )
    for first in range(tl.program_id(2) * N, count, tl.num_programs(2) * N):
        index = first + tl.arange(0, N)
        keys = read_entries(step, pooled, tl.load(span + TABLE), 0, index, index < count)
        terms = weights * tl.maximum(dot(q, tl.trans(keys), OPERANDS), 0.0)
        wanted = (own >= first_row) & (own < end) & (index < count)[None, :]
        target = scores.data + (own - first_row) * scores.stride + index[None, :]
        tl.store(target, tl.sum(tl.reshape(terms, [R, H, N]), 1), wanted)


@kernel
def select(
    chosen: Rows, scores: Rows, pooled: Paged, step: Step, first_row: tensor, rows: tensor, BUDGET: constexpr,
    R: constexpr, N: constexpr,
) -> None:  # fmt: skip
    """All that pass the threshold, and the earliest of those that only reach it."""
    row = first_row + tl.program_id(0) * R + tl.arange(0, R)[:, None]
    _, position = locate(step, row, row < rows)
    count = (position + 1 - pooled.LAG) // pooled.TOKENS
    count = tl.where((row < rows) & (count > BUDGET), count, 0)
    own, most = scores.data + (row - first_row) * scores.stride, tl.max(count)
    if most == 0:
        return
    least, ties = threshold(own, count, BUDGET, False, N), tl.full([R, 1], BUDGET, tl.int32)
    for first in range(0, most, N):
        index = first + tl.arange(0, N)[None, :]
        passes = (index < count) & (rank_of(tl.load(own + index, index < count, 0.0)) > least)
        ties -= tl.sum(passes.to(tl.int32), 1)[:, None]
    taken = tl.full([R, 1], 0, tl.int32)
    for first in range(0, most, N):
        index = first + tl.arange(0, N)[None, :]
        rank = rank_of(tl.load(own + index, index < count, 0.0))
        is_tie = (index < count) & (rank == least)
        takes = ((index < count) & (rank > least)) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 1) <= ties))
        place = taken + tl.cumsum(takes.to(tl.int32), 1) - 1
        tl.store(chosen.data + row * chosen.stride + place, tl.broadcast_to(index, [R, N]), takes)
        taken += tl.sum(takes.to(tl.int32), 1)[:, None]
        ties -= tl.sum(is_tie.to(tl.int32), 1)[:, None]
