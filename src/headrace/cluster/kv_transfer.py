"""The two ends of a snapshot's way between workers.

Only the engine's thread touches the pool, between steps, and it first looks whether the lease still stands. The threads
that send and receive see only copies. So bytes that come late have no way into a page's next owner.
"""

from headrace.cache.kv_cache_manager import BlockTable
from headrace.cluster.messages import KVChunk, Link, Payload
from headrace.core.plan import BlockStorage
from headrace.core.sizes import ceil_div
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.scheduler.sequence import Sequence


class _KVTransfer:
    def __init__(self, link: Link, sequence: Sequence, first_page: int, tokens: int, layout: StateLayout) -> None:
        assert sequence.block_table
        self.link, self.sequence, self._holding = link, sequence, sequence.block_table
        self._page, self._pages = first_page, ceil_div(tokens, PAGE_TOKENS)
        self._checkpoint_blocks, self.is_done = layout.snapshot_blocks, False

    @property
    def stands(self) -> bool:
        """A lease is on these very blocks. A sequence that has ended or been preempted no longer has them."""
        return self.sequence.block_table is self._holding

    def _next(self, block_table: BlockTable) -> tuple[KVChunk, tuple[int, ...]]:
        if self._page < self._pages:
            return KVChunk("page", self._page), block_table.pages[self._page : self._page + 1]
        return KVChunk("state", 0), block_table.slot[: self._checkpoint_blocks]

    def _advance(self) -> None:
        self.is_done = self._page >= self._pages
        self._page += 1


class KVSender(_KVTransfer):
    def send_next(self, blocks: BlockStorage) -> bool:
        """A page goes as soon as it is full, while later ones are computed. False if nothing is ready."""
        is_ready = (
            not self.sequence.num_remaining_tokens
            or (self._page + 1) * PAGE_TOKENS <= self.sequence.num_computed_tokens
        )
        if self.is_done or not self.stands or not is_ready:
            return False
        piece, own = self._next(self._holding)
        self.link.send(piece, b"".join(blocks.read(piece.kind, own)) if own else b"")
        self._advance()
        return True


class KVReceiver(_KVTransfer):
    received_bytes = 0

    def receive(self, piece: KVChunk, payload: Payload, blocks: BlockStorage, sizes: dict[str, int]) -> bool:
        """False, with nothing written, unless this is the piece that is due and the lease stands."""
        due, own = self._next(self._holding)
        if self.is_done or not self.stands or piece != due or len(payload) != sizes[piece.kind]:
            return False
        if own:
            blocks.write(piece.kind, own, memoryview(payload))
        self.received_bytes += len(payload)
        self._advance()
        if self.is_done:
            self.sequence.take_state()
        return True
