"""Layer Split during prefill: each layer's owner broadcasts that layer's KV cache to the other ranks.

A prompt's many queries read the whole cache, so here it is cheaper to move the cache than the queries.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

import torch

from headrace.comm.communicator import COLLECTIVE_BUFFER_BYTES
from headrace.comm.mesh import Mesh
from headrace.core.plan import Span
from headrace.core.sizes import ceil_div
from headrace.core.state import PAGE_TOKENS, PerToken
from headrace.ops.batch import StatePool
from headrace.ops.reference import Ops

POLL_SECONDS = 0.05


class LayerSplitPool(StatePool):
    """A block pool in which every page has a staging area for one layer that another rank owns.

    As soon as a layer has been read, a background thread fetches the next attention layer's cache into that area. So
    the copy overlaps with all the computation between two attention layers.
    """

    def __init__(self, pool: StatePool, ops: Ops, mesh: Mesh) -> None:
        super().__init__(pool.layout, pool.memory)
        self.is_broadcasting = False
        self._ops = ops.aside()
        self._mesh = mesh
        self._thread = ThreadPoolExecutor(1, "headrace-layer-split")
        self._broadcasts: dict[PerToken, Future[None]] = {}  # Those that have started, until they are released.
        self._pages = torch.empty(0)

        # Each kind of cache (keys, values, latents, indexer keys) has its own staging area. A cache with a lag is the
        # draft layer's, which prefill writes and never reads, so it is not broadcast.
        caches = [spec for spec in self.layout.offsets if spec.keepers and not spec.lag]
        kinds = dict.fromkeys(spec.kind for spec in caches)
        self._first_caches: list[PerToken] = []
        self._next_cache: dict[PerToken, PerToken] = {}
        for kind in kinds:
            layers = [spec for spec in caches if spec.kind == kind]
            self._first_caches.append(layers[0])
            self._next_cache.update(pairwise(layers))

    @contextlib.contextmanager
    def broadcasting(self, span: Span) -> Iterator[None]:
        """Turns broadcasts on for one forward pass over `span`.

        Only the pages before the span are sent, because every rank computes and stores the span's own entries.
        """
        num_pages = ceil_div(span.start, PAGE_TOKENS)
        self._pages = torch.tensor(span.pages[:num_pages], device=self.memory.device)
        self.is_broadcasting = True
        for spec in self._first_caches:
            self._start_broadcast(spec)
        try:
            yield
        finally:
            self.is_broadcasting = False
            self._broadcasts = {}

    def wait_for(self, spec: PerToken) -> bool:
        """Waits until this cache has arrived and returns True, or returns False if it is not being broadcast."""
        future = self._broadcasts.get(spec)
        if future is None:
            return False
        self.wait_for_broadcast(future)
        return True

    def wait_for_broadcast(self, future: Future[None]) -> None:
        # Polling keeps this rank's heartbeat going. A blocking wait would look like a hang.
        while not wait([future], POLL_SECONDS).done:
            pass
        future.result()

    def release(self, spec: PerToken) -> None:
        """Frees the staging area of a cache that has been read, and starts to fetch the next layer's into it."""
        future = self._broadcasts.pop(spec, None)
        if future is not None and spec in self._next_cache:
            self._start_broadcast(self._next_cache[spec])

    def broadcast(self, spec: PerToken) -> None:
        """Copies one cache's pages from its owner to the other ranks. Every rank runs this on its background thread."""
        owners = spec.keepers
        assert owners
        if len(self._pages) == 0:
            return
        group = self._mesh.group(owners.among, is_background=True)
        cache = self.pages(spec).flatten(1).view(torch.int32)  # [blocks, 32-bit words of this cache in a page]
        width = cache.shape[1]
        # The broadcast is an all_gather in which the owner asks for nothing, and the others for the owner's columns.
        columns_by_rank = [range(0)] * group.size
        if not owners.has_this:
            for rank in owners.ranks:
                columns_by_rank[rank] = range(width)

        pages_per_chunk = COLLECTIVE_BUFFER_BYTES // cache.element_size() // width
        for pages in self._pages.split(pages_per_chunk):
            if owners.has_this:
                self._ops.collect(cache.index_select(0, pages), columns_by_rank, width, group)
            else:
                received = self._ops.collect(cache.new_empty(len(pages), 0), columns_by_rank, width, group)
                cache.index_copy_(0, pages, received)

    def _start_broadcast(self, spec: PerToken) -> None:
        self._broadcasts[spec] = self._thread.submit(self.broadcast, spec)
