"""KV cache that only some ranks own: decode context parallelism (DCP) and Layer Split.

With DCP, the ranks of a tensor-parallel group own a layer's cache entries in turn, and each rank's entries are called
its stripe. With Layer Split, one rank owns all of a layer's entries. In both cases the queries are sent to the owners
and the partial results come back, since those are far smaller than the cache that they read.
"""

import math
from typing import Any

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.state import PAGE_TOKENS, KVOwners, PerToken, PerWindow
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference import Ops
from headrace.ops.types import Norm, Selection
from headrace.ranks.layer_split import LayerSplitPool


def owners_of_per_head_cache(mesh: Mesh, layer: int) -> KVOwners | None:
    """Chooses the owners of ordinary keys or values, of which each tensor-parallel rank has its own heads.

    `layer` counts only the layers that have such a cache. None means that every rank keeps its own.
    """
    if not mesh.layer_split:
        return None
    return KVOwners("context", mesh.context.rank, first=layer % mesh.context.size, borrows=True)


def owners_of_shared_cache(mesh: Mesh, layer: int, heads: int, pool_size: int) -> KVOwners | None:
    """Chooses the owners of a cache that all of the model's `heads` read, such as latents or indexer keys.

    `layer` counts only the layers that have such a cache, and `pool_size` is the number of tokens in one pooled
    indexer key. None means that every rank keeps its own.
    """
    if mesh.layer_split:
        return KVOwners("all", mesh.rank, first=layer % mesh.size, heads=heads, borrows=True)
    size = mesh.tensor.size
    if size == 1:
        return None
    # The tokens of a pooled key, and the pooled keys of a page, must both divide evenly among the stripes. If that
    # gives fewer stripes than ranks, successive layers use different sets of ranks.
    stripes = math.gcd(size, pool_size, PAGE_TOKENS // pool_size)
    return KVOwners("tensor", mesh.tensor.rank, first=layer * stripes % size, stripes=stripes, heads=heads)


class KVOwnerOps:
    """Wraps a back end's ops, and overrides those that read or write a KV cache that other ranks may own."""

    def __init__(self, ops: Ops, mesh: Mesh) -> None:
        self._ops = ops
        self._mesh = mesh

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def store_entries(self, x: Tensor, cache: PerToken, batch: Batch) -> None:
        if _acquire_for_writing(cache, batch):
            self._ops.store_entries(x, cache, batch)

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
        """A rank that stores no pooled keys still updates the window of recent inputs, which every rank keeps."""
        if _acquire_for_writing(pooled, batch):
            self._ops.pool_keys(x, norm, norm_bias, gate_bias, window, pooled, batch)
        else:
            self._ops.remember(x, window, batch)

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
        if _acquire_for_writing(pooled, batch):
            self._ops.pool_mean_keys(keys, angles, norm, window, angle_window, pooled, batch)
        else:
            self._ops.remember(keys, window, batch)
            self._ops.remember(angles, angle_window, batch)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        """Each owner finds the top `budget` of its own indexer keys, and every rank merges those shortlists."""
        owners = pooled.keepers
        if not owners or _is_broadcasting(batch):
            selection = self._ops.select_pools(q, head_weights, pooled, budget, batch)
            _release(batch, pooled)
            return selection
        shortlist = self._ops.shortlist_pools(q, head_weights, pooled, budget, batch) if owners.has_this else q[:, :0]
        width = 2 * budget  # A shortlist holds a score and an index for each candidate.
        shortlists = self._gather_from_owners(shortlist, range(width), width, owners)
        return self._ops.merge_shortlists(shortlists, budget, pooled.tokens_per_entry)

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        """Each owner attends to its own stripe for all heads, and each rank merges the softmaxes of its own heads.

        `q` is [rows, local heads * key width], and the result is [rows, local heads * value width].
        """
        owners = keys.keepers
        if not owners or _is_broadcasting(batch):
            out = self._ops.attention(q, keys, values, scale, selection, batch)
            _release(batch, keys, values)
            return out

        tensor_group = self._mesh.tensor
        if owners.heads and tensor_group.size > 1:
            local_heads = tensor_group.shard_range(owners.heads)
            query_columns = [range(len(heads) * keys.width) for heads in tensor_group.shard_ranges(owners.heads)]
            q = self._ops.collect(q, query_columns, max(map(len, query_columns)), tensor_group)
        else:
            local_heads = range(q.shape[1] // keys.width)
        num_heads = q.shape[1] // keys.width

        partial = self._ops.attend_stripe(q, keys, values, scale, selection, batch) if owners.has_this else q[:, :0]
        # A head's partial result is its output, and then one tile that holds its softmax's statistics.
        head_width = values.width + STRIP
        local_columns = range(local_heads.start * head_width, local_heads.stop * head_width)
        partials = self._gather_from_owners(partial, local_columns, num_heads * head_width, owners)
        return self._ops.merge_stripes(partials, owners.stripes, values.width)

    def _gather_from_owners(self, x: Tensor, columns: range, max_width: int, owners: KVOwners) -> Tensor:
        """Returns these columns of every owner's `x`, side by side. The other ranks pass an `x` with no columns."""
        group = self._mesh.group(owners.among)
        columns_by_rank = [columns if rank in owners.ranks else range(0) for rank in range(group.size)]
        return self._ops.collect(x, columns_by_rank, max_width, group)


def _is_broadcasting(batch: Batch) -> bool:
    """Whether this is a prefill pass of Layer Split, in which every rank reads its own copy of each layer's cache."""
    return isinstance(batch.pool, LayerSplitPool) and batch.pool.is_broadcasting


def _acquire_for_writing(cache: PerToken, batch: Batch) -> bool:
    """Returns whether this rank stores entries in this cache. If a copy of it is on its way, it waits for that."""
    if isinstance(batch.pool, LayerSplitPool) and batch.pool.wait_for(cache):
        return True
    return not cache.keepers or cache.keepers.has_this


def _release(batch: Batch, *caches: PerToken) -> None:
    """Tells Layer Split that these caches have been read, so that the next layer's copies may overwrite them."""
    if isinstance(batch.pool, LayerSplitPool):
        for cache in caches:
            batch.pool.release(cache)
