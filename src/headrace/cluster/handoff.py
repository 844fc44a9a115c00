"""The two ends of a snapshot's way between workers.

Only the engine's thread touches the pool, between steps, and it first looks whether the lease still stands. The threads
that send and receive see only copies. So bytes that come late have no way into a page's next owner.
"""

from headrace.cache.state_cache import Holding
from headrace.cluster.messages import Link, Payload, Piece
from headrace.core.plan import Blocks
from headrace.core.sizes import ceil_div
from headrace.core.state import PAGE_TOKENS, StateLayout
from headrace.scheduler.sequence import Sequence


class _End:
    def __init__(self, link: Link, sequence: Sequence, first_page: int, tokens: int, layout: StateLayout) -> None:
        assert sequence.holding
        self.link, self.sequence, self._holding = link, sequence, sequence.holding
        self._page, self._pages = first_page, ceil_div(tokens, PAGE_TOKENS)
        self._checkpoint_blocks, self.is_done = layout.checkpoint_blocks, False

    @property
    def stands(self) -> bool:
        """A lease is on these very blocks. A sequence that has ended or been preempted no longer has them."""
        return self.sequence.holding is self._holding

    def _next(self, holding: Holding) -> tuple[Piece, tuple[int, ...]]:
        if self._page < self._pages:
            return Piece("page", self._page), holding.pages[self._page : self._page + 1]
        return Piece("state", 0), holding.slot[: self._checkpoint_blocks]

    def _advance(self) -> None:
        self.is_done = self._page >= self._pages
        self._page += 1


class Giving(_End):
    def send_next(self, blocks: Blocks) -> bool:
        """A page goes as soon as it is full, while later ones are computed. False if nothing is ready."""
        is_ready = not self.sequence.remaining or (self._page + 1) * PAGE_TOKENS <= self.sequence.computed
        if self.is_done or not self.stands or not is_ready:
            return False
        piece, own = self._next(self._holding)
        self.link.send(piece, b"".join(blocks.read(piece.kind, own)) if own else b"")
        self._advance()
        return True


class Taking(_End):
    taken_bytes = 0

    def take(self, piece: Piece, payload: Payload, blocks: Blocks, sizes: dict[str, int]) -> bool:
        """False, with nothing written, unless this is the piece that is due and the lease stands."""
        due, own = self._next(self._holding)
        if self.is_done or not self.stands or piece != due or len(payload) != sizes[piece.kind]:
            return False
        if own:
            blocks.write(piece.kind, own, memoryview(payload))
        self.taken_bytes += len(payload)
        self._advance()
        if self.is_done:
            self.sequence.take_state()
        return True
