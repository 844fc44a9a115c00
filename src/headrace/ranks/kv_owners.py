"""Paged state that only some ranks keep. Queries travel to it, since they are far smaller than what they read."""

import math
from typing import Any, TypeVar

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.state import PAGE_TOKENS, KVOwners, PerToken, PerWindow
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference import Ops
from headrace.ops.types import Norm, Selection
from headrace.ranks.layer_split import LayerSplitPool

Result = TypeVar("Result")


def owners_of_per_head_cache(mesh: Mesh, layer: int) -> KVOwners | None:
    """For the `layer`-th state of its kind, of which each rank of a tensor group has its own heads."""
    group = mesh.context
    return KVOwners("context", group.rank, layer % group.size, borrows=True) if mesh.layer_split else None


def owners_of_shared_cache(mesh: Mesh, layer: int, heads: int, pool_size: int) -> KVOwners | None:
    """For one that all of the model's `heads` read, in pools of tokens."""
    if mesh.layer_split:
        return KVOwners("all", mesh.rank, layer % mesh.size, heads=heads, borrows=True)
    if (size := mesh.tensor.size) == 1:
        return None
    # Every pool and every page must deal out evenly. Where that leaves ranks over, layers take turns among them.
    stripes = math.gcd(size, pool_size, PAGE_TOKENS // pool_size)
    return KVOwners("tensor", mesh.tensor.rank, layer * stripes % size, stripes, heads)


class KVOwnerOps:
    """Stands in for the ops."""

    def __init__(self, ops: Ops, mesh: Mesh) -> None:
        self._ops, self._mesh = ops, mesh

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        if _is_here(cache, batch):
            self._ops.store_entries(x, cache, batch)

    def pool_keys(
        self, x: Tensor, norm: Norm, norm_bias: Tensor, gate_bias: Tensor, window: PerWindow, pooled: PerToken,
        batch: Batch,
    ) -> None:  # fmt: skip
        if _is_here(pooled, batch):
            self._ops.pool_keys(x, norm, norm_bias, gate_bias, window, pooled, batch)
        else:
            self._ops.remember(x, window, batch)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        if not (keepers := pooled.keepers) or _is_borrowing(batch):
            return _returning(batch, [pooled], self._ops.select_pools(q, head_weights, pooled, budget, batch))
        own = self._ops.shortlist_pools(q, head_weights, pooled, budget, batch) if keepers.has_this else q[:, :0]
        lists = self._from_keepers(own, range(2 * budget), 2 * budget, keepers)
        return self._ops.merge_shortlists(lists, budget, pooled.tokens_per_entry)

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        if not (keepers := keys.keepers) or _is_borrowing(batch):
            return _returning(batch, [keys, values], self._ops.attention(q, keys, values, scale, selection, batch))
        own, tensor, part_width = range(q.shape[1] // keys.width), self._mesh.tensor, values.width + STRIP
        if keepers.heads and tensor.size > 1:
            own = tensor.shard_range(keepers.heads)
            takes = [range(len(share) * keys.width) for share in tensor.shard_ranges(keepers.heads)]
            q = self._ops.collect(q, takes, max(map(len, takes)), tensor)
        part = self._ops.attend_stripe(q, keys, values, scale, selection, batch) if keepers.has_this else q[:, :0]
        wanted, widest = range(own.start * part_width, own.stop * part_width), q.shape[1] // keys.width * part_width
        return self._ops.merge_stripes(self._from_keepers(part, wanted, widest, keepers), keepers.stripes, values.width)

    def _from_keepers(self, x: Tensor, columns: range, widest: int, keepers: KVOwners) -> Tensor:
        group = self._mesh.groups[keepers.among, False]
        takes = [columns if rank in keepers.ranks else range(0) for rank in range(group.size)]
        return self._ops.collect(x, takes, widest, group)


def _is_borrowing(batch: Batch) -> bool:
    return isinstance(batch.pool, LayerSplitPool) and batch.pool.is_broadcasting


def _is_here(cache: PerToken, batch: Batch) -> bool:
    """Whether to write this state. If a loan of it is under way, that ends first."""
    is_lent = isinstance(batch.pool, LayerSplitPool) and batch.pool.wait_for(cache)
    return is_lent or not cache.keepers or cache.keepers.has_this


def _returning(batch: Batch, read: list[PerToken], result: Result) -> Result:
    if isinstance(batch.pool, LayerSplitPool):
        for cache in read:
            batch.pool.release(cache)
    return result
