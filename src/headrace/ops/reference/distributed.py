"""Reference collectives, and the ops of decode context parallelism (DCP).

Under DCP, a KV cache's entries go round-robin to several ranks. A rank's share of them is its stripe.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.comm.communicator import COLLECTIVE_BUFFER_BYTES
from headrace.comm.mesh import RankGroup
from headrace.core.state import PerToken
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference.attention import attend_with_statistics, indexer_scores
from headrace.ops.types import Selection

COLLECTIVES = ("sum_ranks", "collect")


class DistributedOps:
    device: torch.device

    def sum_ranks(self, x: Tensor, group: RankGroup) -> Tensor:
        """Does an all_reduce: returns the sum of every rank's x.

        They are added in rank order, so all get the same bits.
        """
        return torch.cat([reduce(torch.add, per_rank) for per_rank in _all_gather_in_chunks(x, x.shape[1], group)])

    def collect(self, x: Tensor, takes: Sequence[range], widest: int, group: RankGroup) -> Tensor:
        """Does an all_gather: returns the columns `takes[rank]` of each rank's x, side by side.

        Every rank's x has the same number of rows, and at most `widest` columns.
        """
        chunks = []
        for per_rank in _all_gather_in_chunks(x, widest, group):
            pieces = [rows[:, columns.start : columns.stop] for rows, columns in zip(per_rank, takes, strict=True)]
            chunks.append(torch.cat(pieces, 1))
        return torch.cat(chunks)

    def attend_stripe(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        """Computes `attention` over only the cache entries that this rank owns, for `merge_stripes` to combine.

        Each head's output is followed by 16 more columns: its maximum score, its sum of exponentials, and zeros.
        """
        out, max_scores, sums_exp = attend_with_statistics(q, keys, values, scale, selection, batch)
        return F.pad(torch.cat([out, max_scores, sums_exp], 2), (0, STRIP - 2)).flatten(1)

    def merge_stripes(self, parts: Tensor, stripes: int, width: int) -> Tensor:
        """Merges the DCP ranks' results of `attend_stripe` into attention over all entries.

        `parts` is [rows, stripes * heads * (width + 16)], and the result is [rows, heads * width].
        """
        out, max_scores, sums_exp, _ = parts.unflatten(1, (stripes, -1, width + STRIP)).split(
            [width, 1, 1, STRIP - 2], 3
        )
        weights = sums_exp * (max_scores - max_scores.amax(1, keepdim=True)).exp()
        return torch.sum(out * (weights / weights.sum(1, keepdim=True)), 1).flatten(1)

    def shortlist_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Tensor:
        """Does `select_pools` among the pools that this rank owns, for `merge_shortlists` to combine.

        The result is [rows, 2 * budget]: the scores, and then the pools as the bits of int32. Unused entries score
        minus infinity, as do all entries of a row that attends densely.
        """
        scores = torch.full((len(q), budget), -torch.inf, device=self.device)
        pools = torch.zeros(len(q), budget, dtype=torch.int32, device=self.device)
        for row, row_scores in indexer_scores(q, head_weights, pooled, budget, batch):
            best = row_scores.argsort(descending=True, stable=True)[:budget].sort().values
            scores[row, : len(best)] = row_scores[best]
            pools[row, : len(best)] = pooled.first_kept + best * pooled.stripes
        return torch.cat([scores, pools.view(torch.float32)], 1)

    def merge_shortlists(self, lists: Tensor, budget: int, pool_size: int) -> Selection:
        """Merges the DCP ranks' results of `shortlist_pools`, into the selection that a single rank would have made."""
        scores, pools = (half.flatten(1) for half in lists.unflatten(1, (-1, 2, budget)).unbind(2))
        pools, order = pools.view(torch.int32).sort(dim=1, stable=True)
        best = scores.gather(1, order).argsort(dim=1, descending=True, stable=True)[:, :budget]
        return Selection(pools.gather(1, best).sort(1).values, pool_size)


def _all_gather_in_chunks(x: Tensor, widest: int, group: RankGroup) -> Iterator[list[Tensor]]:
    """Yields lists of every rank's rows, padded to `widest`. It gathers a few rows at a time, to bound the memory."""
    assert group.link
    for rows in x.split(max(1, COLLECTIVE_BUFFER_BYTES // 4 // widest)):
        yield group.link.all_gather(F.pad(rows, (0, widest - x.shape[1])))
