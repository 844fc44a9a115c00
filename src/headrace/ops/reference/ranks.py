"""Reference collectives, and the ops on a cache that is dealt out among ranks."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.comm.link import TRAY_BYTES
from headrace.comm.mesh import Group
from headrace.core.state import PerToken
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference.attention import pool_scores, weigh_values
from headrace.ops.types import Selection

COLLECTIVES = ("sum_ranks", "collect")


class RankOps:
    device: torch.device

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        """The sum of every rank's tensor, added in rank order."""
        return torch.cat([reduce(torch.add, offered) for offered in _gathered(x, x.shape[1], group)])

    def collect(self, x: Tensor, takes: Sequence[range], widest: int, group: Group) -> Tensor:
        """Some columns of each rank's tensor, side by side. All have as many rows, and at most `widest` columns."""
        taken = [
            torch.cat([each[:, take.start : take.stop] for each, take in zip(offered, takes, strict=True)], 1)
            for offered in _gathered(x, widest, group)
        ]
        return torch.cat(taken)

    def attend_stripe(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        """`attention` over the entries that this rank keeps. After each head's output come 16 more columns: its
        softmax's peak score, its sum of weights, and zeros."""
        out, peaks, totals = weigh_values(q, keys, values, scale, selection, batch)
        return F.pad(torch.cat([out, peaks, totals], 2), (0, STRIP - 2)).flatten(1)

    def merge_stripes(self, parts: Tensor, stripes: int, width: int) -> Tensor:
        """Attention over all entries, from every stripe's result for the same heads."""
        out, peaks, totals, _ = parts.unflatten(1, (stripes, -1, width + STRIP)).split([width, 1, 1, STRIP - 2], 3)
        weights = totals * (peaks - peaks.amax(1, keepdim=True)).exp()
        return torch.sum(out * (weights / weights.sum(1, keepdim=True)), 1).flatten(1)

    def shortlist_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Tensor:
        """`select_pools` among those that this rank keeps: [rows, scores then the bits of int32 pools].

        Places that it has no pool for, and all those of a row that attends densely, score minus infinity.
        """
        scores = torch.full((len(q), budget), -torch.inf, device=self.device)
        pools = torch.zeros(len(q), budget, dtype=torch.int32, device=self.device)
        for row, own in pool_scores(q, head_weights, pooled, budget, batch):
            best = own.argsort(descending=True, stable=True)[:budget].sort().values
            scores[row, : len(best)], pools[row, : len(best)] = own[best], pooled.first_kept + best * pooled.stripes
        return torch.cat([scores, pools.view(torch.float32)], 1)

    def merge_shortlists(self, lists: Tensor, budget: int, pool_size: int) -> Selection:
        """The selection that one rank with all the pools would have made."""
        scores, pools = (half.flatten(1) for half in lists.unflatten(1, (-1, 2, budget)).unbind(2))
        pools, order = pools.view(torch.int32).sort(dim=1, stable=True)
        best = scores.gather(1, order).argsort(dim=1, descending=True, stable=True)[:, :budget]
        return Selection(pools.gather(1, best).sort(1).values, pool_size)


def _gathered(x: Tensor, widest: int, group: Group) -> Iterator[list[Tensor]]:
    """Every rank's rows, a few at a time, which bounds the memory that this takes."""
    assert group.link
    for rows in x.split(max(1, TRAY_BYTES // 4 // widest)):
        yield group.link.gather(F.pad(rows, (0, widest - x.shape[1])))
