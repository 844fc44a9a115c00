"""Reference paged attention, and the indexer that makes it sparse."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.state import Format, PerToken, PerWindow
from headrace.ops.batch import Batch
from headrace.ops.reference.stores import change_basis, read_entries, recent_rows, remember_rows, write_entries
from headrace.ops.types import Norm, Selection

# Queries go a few at a time, so that a whole chunk's scores against a long context are never held at once.
QUERY_BLOCK = 16
LOWEST_SCORE = -1e30  # the peak of a query that sees no key


class AttentionOps:
    device: torch.device

    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        """Writes each row to the cache at its position."""
        for span, rows in batch:
            write_entries(batch.pool, cache, span, span.start - cache.lag, x[rows])

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        """Causal attention over entries that are already stored, this step's included.

        Consecutive heads of `q` share a part of the cache. For latent attention, keys and values are one state.
        """
        return weigh_values(q, keys, values, scale, selection, batch)[0].flatten(1)

    def pool_keys(
        self, x: Tensor, norm: Norm, norm_bias: Tensor, gate_bias: Tensor, window: PerWindow, pooled: PerToken,
        batch: Batch,
    ) -> None:  # fmt: skip
        """Stores a key for each pool that this step completes. `x` is [rows, key then gate].

        A pool's key is its tokens' layer-normed keys, weighed in each channel by a softmax of gate + `gate_bias`.
        """
        size = pooled.tokens_per_entry
        for span, rows in batch:
            start = span.start - pooled.lag
            tokens = recent_rows(batch.pool, window, span, x[rows], max(start, 0) % size)[max(-start, 0) :]
            remember_rows(batch.pool, window, span, x[rows])
            keys, gates = tokens[: len(tokens) // size * size].unflatten(0, (-1, size)).chunk(2, -1)
            keys = F.layer_norm(keys, (pooled.width,), norm.weight, norm_bias, norm.eps)
            pools = ((gates + gate_bias).softmax(1) * keys).sum(1)
            write_entries(batch.pool, pooled, span, max(start, 0) // size, pools)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        """Each row's best `budget` complete pools by sum(head weight * ReLU(q . key)). The earliest wins a tie.

        Unless the cache is float32, q and the keys are rounded to BF16.
        """
        chosen = torch.zeros(len(q), budget, dtype=torch.int32, device=self.device)
        for row, scores in pool_scores(q, head_weights, pooled, budget, batch):
            chosen[row] = scores.argsort(descending=True, stable=True)[:budget].sort().values
        return Selection(chosen, pooled.tokens_per_entry)


def weigh_values(
    q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
) -> tuple[Tensor, Tensor, Tensor]:
    """Over the entries that this rank keeps: outputs [rows, heads, width], and each softmax's peak and total."""
    # [rows, key heads, sharing heads, width]
    queries = change_basis(q, keys).unflatten(1, (keys.parts, -1, keys.width)) * scale
    results = []
    for span, rows in batch:
        for first in range(rows.start, rows.stop, QUERY_BLOCK):
            block = slice(first, min(first + QUERY_BLOCK, rows.stop))
            seen, visible = _keys_seen(span.start - keys.lag + first - rows.start, block, selection, q.device)
            is_kept = seen % keys.stripes == keys.first_kept
            k, v = (read_entries(batch.pool, cache, span, seen) for cache in (keys, values))
            scores = torch.einsum("tphd,tjpd->tphj", queries[block], k)
            scores = scores.masked_fill(~(visible & is_kept)[:, None, None], -torch.inf)
            peaks = scores.amax(-1, keepdim=True).clamp(min=LOWEST_SCORE)
            totals = (weights := (scores - peaks).exp()).sum(-1, keepdim=True)
            v = v if keys.stripes == 1 else v.masked_fill(~is_kept[..., None, None], 0)
            results.append((torch.einsum("tphj,tjpd->tphd", weights / totals.clamp(min=1), v), peaks, totals))
    out, peaks, totals = (torch.cat(each).flatten(1, 2) for each in zip(*results, strict=True))
    return change_basis(out, values), peaks, totals


def _keys_seen(start: int, rows: slice, selection: Selection | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Key positions, [rows or 1, keys], and which of them each row may see, [rows, keys]."""
    end = start + rows.stop - rows.start
    positions = torch.arange(start, end, device=device)[:, None]
    if selection is None or end // selection.pool_size <= selection.pools.shape[1]:
        seen = torch.arange(max(end, 1), device=device)[None]  # a lagging cache has nothing for position 0
        return seen, seen <= positions
    size, budget = selection.pool_size, selection.pools.shape[1]
    complete = (positions + 1) // size
    chosen = torch.cat([selection.pools[rows], complete], 1)
    pools = torch.where(complete > budget, chosen, torch.arange(budget + 1, device=device))
    seen = (pools[..., None] * size + torch.arange(size, device=device)).flatten(1)
    return seen.minimum(positions), seen <= positions


def pool_scores(
    q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch
) -> Iterator[tuple[int, Tensor]]:
    """Each row that has more complete pools than the budget, with the scores of those that this rank keeps."""
    size, dtype = pooled.tokens_per_entry, torch.float32 if pooled.format is Format.FLOAT32 else torch.bfloat16
    queries = change_basis(q, pooled).to(dtype).float()
    for span, rows in batch:
        if (pools := (span.end - pooled.lag) // size) > budget:
            kept = torch.arange(pools, device=q.device)[pooled.first_kept :: pooled.stripes]
            keys = read_entries(batch.pool, pooled, span, kept)[:, 0].to(dtype).float()
            for row, position in enumerate(range(span.start, span.end), rows.start):
                if (complete := (position + 1 - pooled.lag) // size) > budget:
                    seen = keys[: len(range(pooled.first_kept, complete, pooled.stripes))]
                    yield row, head_weights[row] @ (queries[row].view(-1, pooled.width) @ seen.T).relu()
