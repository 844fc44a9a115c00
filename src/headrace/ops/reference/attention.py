"""Reference paged attention, and the indexer that selects the tokens for sparse attention."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import Format, PerToken, PerWindow
from headrace.ops.batch import Batch
from headrace.ops.reference.rows import normalize, rotate_heads
from headrace.ops.reference.state_access import change_basis, read_entries, read_window, update_window, write_entries
from headrace.ops.types import Norm, Selection

# Queries are handled this many at a time, so that a whole chunk's scores against a long context are never in memory at
# once.
QUERY_TILE = 16
LOWEST_SCORE = -1e30  # This is the maximum score of a query that sees no key.


class AttentionOps:
    device: torch.device

    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        """Writes each row of x, [rows, parts * width], to the KV cache at the row's position."""
        for span, rows in batch:
            write_entries(batch.pool, cache, span, span.start - cache.lag, x[rows])

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        """Computes causal attention over the KV cache, in which this step's entries are already stored.

        `q` is [rows, heads * key width], and the result is [rows, heads * value width]. Consecutive query heads share a
        KV head, which is one part of the cache. In latent attention (MLA), `keys` and `values` are the same cache. With
        a `selection`, attention is sparse.
        """
        out, _, _ = attend_with_statistics(q, keys, values, scale, selection, batch)
        return out.flatten(1)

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
        """Stores the indexer's key for each pool of tokens that this step completes.

        Each row of `x` is a token's key and then its gate. A pool's key is the sum of its tokens' layer-normed keys,
        weighted in each channel by a softmax of gate + `gate_bias`. The incomplete pool's rows wait in `window`.
        """
        for span, rows in batch:
            first_pool, members = _completed_pools(x[rows], window, pooled, span, batch)
            keys, gates = members.chunk(2, -1)
            keys = F.layer_norm(keys, (pooled.width,), norm.weight, norm_bias, norm.eps)
            pools = ((gates + gate_bias).softmax(1) * keys).sum(1)
            write_entries(batch.pool, pooled, span, first_pool, pools)

    def pool_mean_keys(
        self,
        keys: Tensor,
        angles: Tensor,
        norm: Norm,
        window: PerWindow,
        angle_window: PerWindow,
        pooled: PerToken,
        batch: Batch,
    ) -> None:
        """Like `pool_keys`, but a pool's key is RMSNorm of the mean of its tokens' keys.

        That is then rotated by the `angles` of the pool's first token. `angle_window` is float32.
        """
        for span, rows in batch:
            first_pool, members = _completed_pools(keys[rows], window, pooled, span, batch)
            _, member_angles = _completed_pools(angles[rows], angle_window, pooled, span, batch)
            pools = normalize(members.mean(1), norm)
            rotate_heads(pools, member_angles[:, 0], pooled.width)
            write_entries(batch.pool, pooled, span, first_pool, pools)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        """Selects each row's top `budget` complete pools, by the sum over heads of head weight * ReLU(q . key).

        The earliest pool wins a tie. Unless the cache is float32, q and the keys are rounded to BF16.
        """
        chosen = torch.zeros(len(q), budget, dtype=torch.int32, device=self.device)
        for row, scores in indexer_scores(q, head_weights, pooled, budget, batch):
            chosen[row] = scores.argsort(descending=True, stable=True)[:budget].sort().values
        return Selection(chosen, pooled.tokens_per_entry)


def _completed_pools(x: Tensor, window: PerWindow, pooled: PerToken, span: Span, batch: Batch) -> tuple[int, Tensor]:
    """Returns the first pool that a span completes, and the rows of each completed pool: [pools, tokens, width].

    It leaves the rows of the incomplete pool in the window.
    """
    size = pooled.tokens_per_entry
    start = span.start - pooled.lag
    first_pool, num_waiting = divmod(max(start, 0), size)
    num_skipped = max(-start, 0)  # A lagging cache has no entry for the sequence's first token.
    tokens = read_window(batch.pool, window, span, x, num_waiting)[num_skipped:]
    update_window(batch.pool, window, span, x)
    return first_pool, tokens[: len(tokens) // size * size].unflatten(0, (-1, size))


def attend_with_statistics(
    q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes attention over the cache entries that this rank owns.

    Returns the outputs, [rows, heads, width], and each softmax's maximum score and sum of exponentials, which are both
    [rows, heads, 1].
    """
    # The queries become [rows, KV heads, query heads of each KV head, width].
    queries = change_basis(q, keys).unflatten(1, (keys.parts, -1, keys.width)) * scale
    results = []
    for span, rows in batch:
        for first in range(rows.start, rows.stop, QUERY_TILE):
            tile = slice(first, min(first + QUERY_TILE, rows.stop))
            position = span.start - keys.lag + first - rows.start
            key_positions, visible = _visible_keys(position, tile, selection, q.device)
            is_owned = key_positions % keys.stripes == keys.first_kept
            k = read_entries(batch.pool, keys, span, key_positions)
            v = read_entries(batch.pool, values, span, key_positions)
            scores = torch.einsum("tphd,tjpd->tphj", queries[tile], k)
            scores = scores.masked_fill(~(visible & is_owned)[:, None, None], -torch.inf)
            max_scores = scores.amax(-1, keepdim=True).clamp(min=LOWEST_SCORE)
            weights = (scores - max_scores).exp()
            sums_exp = weights.sum(-1, keepdim=True)
            if keys.stripes > 1:  # What was read for another rank's entries may be NaN, which a zero weight would keep.
                v = v.masked_fill(~is_owned[..., None, None], 0)
            out = torch.einsum("tphj,tjpd->tphd", weights / sums_exp.clamp(min=1), v)
            results.append((out, max_scores, sums_exp))
    out, max_scores, sums_exp = (torch.cat(each).flatten(1, 2) for each in zip(*results, strict=True))
    return change_basis(out, values), max_scores, sums_exp


def _visible_keys(start: int, rows: slice, selection: Selection | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the positions of the keys to read, [rows or 1, keys], and which each row may attend to, [rows, keys]."""
    end = start + rows.stop - rows.start
    positions = torch.arange(start, end, device=device)[:, None]
    if selection is None or end // selection.pool_size <= selection.pools.shape[1]:
        # At least one key is read, because the first row of a lagging cache sees none.
        key_positions = torch.arange(max(end, 1), device=device)[None]
        return key_positions, key_positions <= positions
    size = selection.pool_size
    budget = selection.pools.shape[1]
    complete = (positions + 1) // size
    chosen = torch.cat([selection.pools[rows], complete], 1)
    pools = torch.where(complete > budget, chosen, torch.arange(budget + 1, device=device))
    key_positions = (pools[..., None] * size + torch.arange(size, device=device)).flatten(1)
    return key_positions.minimum(positions), key_positions <= positions


def indexer_scores(
    q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch
) -> Iterator[tuple[int, Tensor]]:
    """Yields each row that has more complete pools than the budget, with the scores of those that this rank owns."""
    size = pooled.tokens_per_entry
    dtype = torch.float32 if pooled.format is Format.FLOAT32 else torch.bfloat16
    queries = change_basis(q, pooled).to(dtype).float()
    for span, rows in batch:
        num_pools = (span.end - pooled.lag) // size
        if num_pools <= budget:
            continue
        owned = torch.arange(num_pools, device=q.device)[pooled.first_kept :: pooled.stripes]
        keys = read_entries(batch.pool, pooled, span, owned)[:, 0].to(dtype).float()
        for row, position in enumerate(range(span.start, span.end), rows.start):
            num_complete = (position + 1 - pooled.lag) // size
            if num_complete > budget:
                num_visible = len(range(pooled.first_kept, num_complete, pooled.stripes))
                products = queries[row].view(-1, pooled.width) @ keys[:num_visible].T
                yield row, head_weights[row] @ products.relu()
