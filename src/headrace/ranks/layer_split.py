"""Layer Split during a prompt. Its many rows read a layer's whole cache, so the keeper lends that to every rank."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from headrace.comm.communicator import COLLECTIVE_BUFFER_BYTES
from headrace.comm.mesh import Mesh
from headrace.core.plan import Span
from headrace.core.sizes import ceil_div
from headrace.core.state import PAGE_TOKENS, PerToken
from headrace.ops.batch import StatePool
from headrace.ops.reference import Ops

NAP_SECONDS = 0.05


class LayerSplitPool(StatePool):
    """Each page has room for one borrowed layer. A thread fills it with the next as soon as one has been read, so
    the copy runs beside all the layers in between."""

    def __init__(self, pool: StatePool, ops: Ops, mesh: Mesh) -> None:
        super().__init__(pool.layout, pool.memory)
        self._ops, self._mesh = ops.aside(), mesh
        self._thread = ThreadPoolExecutor(1, "headrace-loans")
        # A lagging state is a draft layer's, which a prompt only writes.
        lent = [spec for spec in self.layout.offsets if spec.keepers and not spec.lag]
        self._next: dict[PerToken | str, PerToken] = {}  # after a state, and first of a kind
        for spec in reversed(lent):
            if later := self._next.get(spec.kind):
                self._next[spec] = later
            self._next[spec.kind] = spec
        self._loans: dict[PerToken, Future[None]] = {}
        self._pages = torch.empty(0)
        self.is_broadcasting = False

    @contextlib.contextmanager
    def broadcasting(self, span: Span) -> Iterator[None]:
        """For one pass. Only what lies before the span is lent: every rank stores the span's own rows itself."""
        self._pages = torch.tensor(span.pages[: ceil_div(span.start, PAGE_TOKENS)], device=self.memory.device)
        self.is_broadcasting = True
        for kind in [key for key in self._next if isinstance(key, str)]:
            self._begin(self._next[kind])
        try:
            yield
        finally:
            self.is_broadcasting, self._loans = False, {}

    def wait_for(self, spec: PerToken) -> bool:
        """False if it is not being lent."""
        if loan := self._loans.get(spec):
            self.wait_for_broadcast(loan)
        return loan is not None

    def wait_for_broadcast(self, loan: Future[None]) -> None:
        while not wait([loan], NAP_SECONDS).done:  # a rank that blocked here would be taken to have hung
            pass
        loan.result()

    def release(self, spec: PerToken) -> None:
        if self._loans.pop(spec, None) and spec in self._next:
            self._begin(self._next[spec])

    def _begin(self, spec: PerToken) -> None:
        self._loans[spec] = self._thread.submit(self.broadcast, spec)

    def broadcast(self, spec: PerToken) -> None:
        assert spec.keepers
        keepers = spec.keepers
        group, pages = self._mesh.groups[keepers.among, True], self.pages(spec).flatten(1).view(torch.int32)
        width = pages.shape[1]
        takes = [range(width * (rank in keepers.ranks and not keepers.has_this)) for rank in range(group.size)]
        for some in self._pages.split(COLLECTIVE_BUFFER_BYTES // 4 // width) if len(self._pages) else ():
            own = pages.index_select(0, some) if keepers.has_this else pages.new_empty(len(some), 0)
            lent = self._ops.collect(own, takes, width, group)
            if not keepers.has_this:
                pages.index_copy_(0, some, lent)
