"""The KV connector between workers, and the two ends of one transfer.

Only the engine's thread touches the block pool, between steps, and it first checks that the blocks still belong to the
transfer. The threads that send and receive see only copies. So bytes that come late cannot reach a page's next owner.
"""

from array import array
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Protocol

from headrace.cache.kv_cache_manager import BlockTable, KVCacheManager
from headrace.cluster.messages import KVChunk, Link
from headrace.comm.channel import Payload
from headrace.core.multimodal import cache_keys
from headrace.core.plan import Executor
from headrace.core.request import Request
from headrace.core.sizes import ceil_div
from headrace.core.state import PAGE_TOKENS
from headrace.core.tokens import JoinedTokens
from headrace.scheduler.kv_connector import FinishedLoad, KVConnector
from headrace.scheduler.sequence import Sequence


class KVSource(Protocol):
    """Blocks whose state another worker may pull: a remote prefill's `Sequence`, or a `CacheLease`."""

    @property
    def block_table(self) -> BlockTable | None:
        """None once the blocks have been freed."""

    @property
    def num_computed_tokens(self) -> int: ...

    @property
    def num_target_tokens(self) -> int: ...


class CacheLease:
    """Holds a request's longest cached prefix for another worker to pull. The scheduler knows nothing of it."""

    def __init__(self, cache: KVCacheManager, request: Request, num_spare_blocks: int) -> None:
        """It holds no tokens if the prefix has been evicted since the router saw it, or if there is no room."""
        limit = request.kv_transfer_params.num_tokens_to_send or 0
        keys = JoinedTokens(cache_keys(request.prompt, request.images), array("i", request.resumed_output))
        match = cache.match_prefix(keys, limit, request.cache_salt)
        self._cache = cache
        self.block_table: BlockTable | None = None
        if match.num_tokens:
            self.block_table = cache.allocate_slots(match, match.num_tokens, num_spare_blocks, num_prefills=None)
        self.num_computed_tokens = match.num_tokens if self.block_table else 0
        self.num_target_tokens = self.num_computed_tokens

    def release(self) -> None:
        if self.block_table:
            self._cache.free(self.block_table)
            self.block_table = None


class RemoteKVConnector(KVConnector):
    """The scheduler's view of the transfers between workers. The `WorkerEndpoint` owns the links, and drives them."""

    def __init__(self) -> None:
        self.expected: set[Sequence] = set()  # Another worker holds a prefix for each of these.
        self.loading: set[Sequence] = set()  # These have been given blocks to receive that prefix into.
        self.leases: set[CacheLease] = set()
        self._finished: list[FinishedLoad] = []

    def get_num_matched_tokens(self, sequence: Sequence, num_local_tokens: int) -> int:
        return sequence.request.kv_transfer_params.num_remote_tokens if sequence in self.expected else 0

    def start_load(self, sequence: Sequence) -> None:
        self.expected.remove(sequence)
        self.loading.add(sequence)

    def finish_load(self, sequence: Sequence) -> None:
        assert sequence.block_table
        self._finished.append(FinishedLoad(sequence, sequence.block_table, has_succeeded=True))

    def get_finished(self) -> list[FinishedLoad]:
        finished = self._finished
        self._finished = []
        return finished

    def release_blocks(self) -> bool:
        had_leases = bool(self.leases)
        while self.leases:
            self.leases.pop().release()
        return had_leases


class _KVTransfer:
    """A transfer sends the pages from `first_page` on in order, and then the snapshot."""

    def __init__(self, link: Link, source: KVSource, first_page: int, num_tokens: int, cache: KVCacheManager) -> None:
        assert source.block_table
        self.link = link
        self.is_done = False
        self._source = source
        self._block_table = source.block_table
        self._cache = cache
        self._next_page = first_page
        self._num_pages = ceil_div(num_tokens, PAGE_TOKENS)

    @property
    def has_blocks(self) -> bool:
        """False once the sequence has ended or been preempted, since its blocks may then belong to another."""
        return self._source.block_table is self._block_table

    def _next_chunk(self) -> tuple[KVChunk, tuple[int, ...]]:
        """The header of the chunk that is due, and the blocks that hold it."""
        if self._next_page < self._num_pages:
            return KVChunk("page", self._next_page), (self._block_table.pages[self._next_page],)
        return KVChunk("state", 0), self._block_table.slot[: self._cache.layout.snapshot_blocks]

    def _advance(self) -> None:
        self.is_done = self._next_page >= self._num_pages
        self._next_page += 1


class KVSender(_KVTransfer):
    """Sends each page as soon as it is full, while later ones are computed."""

    def __init__(
        self, link: Link, source: KVSource, first_page: int, num_tokens: int, cache: KVCacheManager, executor: Executor
    ) -> None:
        super().__init__(link, source, first_page, num_tokens, cache)
        self._executor = executor
        # The chunks that are being read. Only a pipeline leaves any here, since it answers after its batches in flight.
        self._reads: deque[tuple[KVChunk, Future[Iterable[memoryview]] | None]] = deque()

    @property
    def is_sent(self) -> bool:
        return self.is_done and not self._reads

    def send_next(self, max_reads: int) -> bool:
        """Sends one chunk or starts to read one, with at most `max_reads` under way. False if it can do neither."""
        if not self.has_blocks:
            return False
        return self._send_read_chunk() or (len(self._reads) < max_reads and self._start_read())

    def _start_read(self) -> bool:
        num_computed = self._source.num_computed_tokens
        is_ready = num_computed == self._source.num_target_tokens or (self._next_page + 1) * PAGE_TOKENS <= num_computed
        if self.is_done or not is_ready:
            return False
        chunk, blocks = self._next_chunk()
        self._reads.append((chunk, self._executor.submit_read(chunk.kind, blocks) if blocks else None))
        self._advance()
        self._send_read_chunk()  # A read that is done at once has views of the blocks, which must not be kept.
        return True

    def _send_read_chunk(self) -> bool:
        """If a read has failed, the state is lost, and the sequence is about to lose its blocks too."""
        if not self._reads:
            return False
        chunk, read = self._reads[0]
        if read and (not read.done() or read.exception()):
            return False
        self._reads.popleft()
        self.link.send(chunk, b"".join(read.result()) if read else b"")
        return True


class KVReceiver(_KVTransfer):
    received_bytes = 0

    def receive(self, chunk: KVChunk, payload: Payload, chunk_bytes: dict[str, int]) -> bool:
        """Returns False, and writes nothing, unless this is the chunk that is due and the blocks are still its own."""
        due, blocks = self._next_chunk()
        if self.is_done or not self.has_blocks or chunk != due or len(payload) != chunk_bytes[chunk.kind]:
            return False
        if blocks:
            self._cache.storage.write(chunk.kind, blocks, memoryview(payload))
        self.received_bytes += len(payload)
        self._advance()
        return True
