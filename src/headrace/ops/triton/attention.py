"""Paged attention, dense and sparse, over caches in any format."""

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.core.sizes import ceil_div
from headrace.core.state import Format, PerToken
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference.attention import LOWEST_SCORE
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
    write_entries,
)
from headrace.ops.triton.formats import dot
from headrace.ops.triton.launching import Launcher, kernel, longest_span, padded, row_tile, tile
from headrace.ops.types import Selection

PROGRAMS, MOST_SPLITS = 256, 32  # with fewer programs than the first, a device would idle, and keys are split
LOWEST, TAIL = constexpr(LOWEST_SCORE), constexpr(STRIP)


class AttentionOps(Launcher):
    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        height = row_tile(items := len(x) * cache.parts, 4 * cache.width)
        arguments = Rows.of(x), Paged.of(cache, batch.pool), self._step(batch), items
        self._launch(store, (ceil_div(items, height),), *arguments, R=height, enable_fp_fusion=False)

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        return self._attend(q, keys, values, scale, selection, batch, is_stripe=False)

    def attend_stripe(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        return self._attend(q, keys, values, scale, selection, batch, is_stripe=True)

    def merge_stripes(self, parts: Tensor, stripes: int, width: int) -> Tensor:
        heads = parts.shape[1] // (stripes * (width + STRIP))
        out, height = self._new(len(parts), heads * width), row_tile(items := len(parts) * heads, 8 * width)
        arguments = Rows.of(parts), Rows.of(out), items, heads, stripes
        self._launch(merge, (ceil_div(items, height),), *arguments, WIDTH=width, R=height, C=padded(width))
        return out

    def _attend(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch,
        is_stripe: bool,
    ) -> Tensor:  # fmt: skip
        """A program's queries are some rows of one span, times some heads of one part. Sparse rows share no keys."""
        heads, longest, widest = q.shape[1] // keys.width, longest_span(batch), padded(max(keys.width, values.width))
        sharing, is_exact = heads // keys.parts, Format.FLOAT32 in (keys.format, values.format)
        room = max(16, min(64, (16 if is_exact else 32) * 512 // widest))  # rows of the widest that fit shared memory
        head_tile = min(padded(sharing), tile(room, 512, sharing))
        height = tile(1 if selection or longest == 1 else room // head_tile, 512 // head_tile, longest)
        head_tile, tiles = max(head_tile, 16 // height), ceil_div(longest, height)
        programs = tiles * ceil_div(sharing, head_tile), len(batch.spans) * keys.parts
        splits = (
            1 if is_stripe else tile(min(MOST_SPLITS, PROGRAMS // (programs[0] * programs[1])), 2, 1 + (longest == 1))
        )
        is_partial = is_stripe or splits > 1
        out = self._new(len(q), splits * heads * (values.width + STRIP * is_partial))
        caches = Paged.of(keys, batch.pool), None if values == keys else Paged.of(values, batch.pool)
        pools = Rows.of(selection.pools) if selection else None
        arguments = Rows.of(q), *caches, pools, float(scale), self._step(batch), Rows.of(out), sharing, tiles
        sparse = dict(BUDGET=selection.pools.shape[1] if selection else 0, POOL=selection.pool_size if selection else 1)
        sizes = dict(
            R=height, H=head_tile, N=tile(room, min(1024, (1 << 19) // widest), 1024), num_warps=8, num_stages=1
        )
        operands = (Format.FLOAT32 if is_exact else Format.BFLOAT16).value
        self._launch(attend, (*programs, splits), *arguments, **sparse, PARTIAL=is_partial, OPERANDS=operands, **sizes)
        return self.merge_stripes(out, splits, values.width) if splits > 1 else out


@kernel
def store(x: Rows, cache: Paged, step: Step, items: tensor, R: constexpr) -> None:
    item, column = tl.program_id(0) * R + tl.arange(0, R), tl.arange(0, cache.PADDED)[None, :]
    row, part, live = item // cache.PARTS, item % cache.PARTS, item < items
    span, position = locate(step, row, live)
    source = x.data + (row * x.stride + part * cache.WIDTH)[:, None] + column
    values = tl.load(source, live[:, None] & (column < cache.WIDTH), 0.0)
    write_entries(step, cache, tl.load(span + TABLE), part, position - cache.LAG, values, live)


@kernel
def attend(
    queries: Rows, keys: Paged, values: Paged, pools: Rows, scale: tensor, step: Step, out: Rows, sharing: tensor,
    tiles: tensor, BUDGET: constexpr, POOL: constexpr, PARTIAL: constexpr, OPERANDS: constexpr, R: constexpr,
    H: constexpr, N: constexpr,
) -> None:  # fmt: skip
    """Without `values`, the keys are the values too. A PARTIAL result is laid out as `attend_stripe`'s."""
    span, part = step.spans + HEADER * (tl.program_id(1) // keys.PARTS), tl.program_id(1) % keys.PARTS
    top = tl.program_id(0) % tiles * R
    height = tl.minimum(tl.load(span + COUNT) - top, R)
    if height <= 0:
        return
    first_row, start, table = (
        tl.load(span + FIRST_ROW) + top,
        tl.load(span + START) + top - keys.LAG,
        tl.load(span + TABLE),
    )
    own, head = tl.arange(0, R * H)[:, None] // H, tl.program_id(0) // tiles * H + tl.arange(0, R * H)[:, None] % H
    live, column = (own < height) & (head < sharing), tl.arange(0, keys.PADDED)[None, :]
    head += part * sharing
    source = queries.data + (first_row + own) * queries.stride + head * keys.WIDTH + column
    q = change_basis(tl.load(source, live & (column < keys.WIDTH), 0.0), keys) * scale

    # Sparse rows' lists of keys follow one another: each its pools, and then its unfinished one.
    LISTED: constexpr = (BUDGET + 1) * POOL
    count = start + height if pools is None else (height - 1) * LISTED + tl.minimum(LISTED, start + height)
    share = tl.cdiv(tl.cdiv(count, N), tl.num_programs(2)) * N
    PADDED: constexpr = keys.PADDED if values is None else values.PADDED
    peak, total = tl.full([R * H], LOWEST, tl.float32), tl.full([R * H], 0.0, tl.float32)
    sums = tl.full([R * H, PADDED], 0.0, tl.float32)
    for first in range(tl.program_id(2) * share, tl.minimum(count, (tl.program_id(2) + 1) * share), N):
        index = first + tl.arange(0, N)
        present = index < count
        if pools is None:
            visible = index[None, :] <= start + own
        else:
            owner, place = index // LISTED, index % LISTED // POOL
            complete = (start + owner + 1) // POOL
            chosen = tl.load(pools.data + (first_row + owner) * pools.stride + place, present & (place < BUDGET), 0)
            index = tl.where(complete > BUDGET, tl.where(place < BUDGET, chosen, complete), place) * POOL + index % POOL
            present &= index <= start + owner
            visible = owner[None, :] == own
        present &= (index + keys.LAG) % keys.STRIPES == keys.STRIPE
        k = read_entries(step, keys, table, part, index, present)
        scores = tl.where(visible & present[None, :], dot(q, tl.trans(k), OPERANDS), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
        v = k if values is None else read_entries(step, values, table, part, index, present)
        peak, total, sums = higher, total * kept + tl.sum(weights, 1), sums * kept[:, None] + dot(weights, v, OPERANDS)

    sums /= tl.maximum(total, 1.0)[:, None]
    sums = change_basis(sums, keys) if values is None else change_basis(sums, values)
    WIDTH: constexpr = keys.WIDTH if values is None else values.WIDTH
    head += tl.program_id(2) * keys.PARTS * sharing
    target, within = out.data + (first_row + own) * out.stride + head * (WIDTH + TAIL * PARTIAL), tl.arange(0, PADDED)
    tl.store(target + within[None, :], sums, live & (within < WIDTH)[None, :])
    if PARTIAL:
        tail = tl.arange(0, TAIL)[None, :]
        facts = tl.where(tail == 0, peak[:, None], tl.where(tail == 1, total[:, None], 0.0))
        tl.store(target + WIDTH + tail, facts, live)


@kernel
def merge(
    parts: Rows, out: Rows, items: tensor, heads: tensor, splits: tensor, WIDTH: constexpr, R: constexpr, C: constexpr
) -> None:
    item, column = tl.program_id(0) * R + tl.arange(0, R)[:, None], tl.arange(0, C)[None, :]
    row, head, live = item // heads, item % heads, item < items
    peak, total = tl.full([R, 1], LOWEST, tl.float32), tl.full([R, 1], 0.0, tl.float32)
    sums = tl.full([R, C], 0.0, tl.float32)
    for split in range(splits):
        part = parts.data + row * parts.stride + (split * heads + head) * (WIDTH + TAIL)
        own = tl.load(part + WIDTH, live, 0.0)
        higher = tl.maximum(peak, own)
        kept, weight = tl.exp(peak - higher), tl.exp(own - higher) * tl.load(part + WIDTH + 1, live, 0.0)
        sums = sums * kept + weight * tl.load(part + column, live & (column < WIDTH), 0.0)
        peak, total = higher, total * kept + weight
    tl.store(out.data + row * out.stride + head * WIDTH + column, sums / total, live & (column < WIDTH))
