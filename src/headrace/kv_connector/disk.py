"""Offloads the prefix cache's snapshots to the disk cache, and loads stored prefixes back, without stopping the engine.

An I/O thread reads, writes and checksums the files. It sees only copies. The engine's thread copies between those and
the block pool, for a bounded time between steps.

Each save or load is a generator that runs on the engine's thread. It yields None after each copy, and yields a future
when it cannot go on until the I/O thread has finished that.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from headrace.cache import policy
from headrace.cache.disk import DiskCache, StoredPrefix
from headrace.cache.files import FileName
from headrace.cache.kv_cache_manager import BlockTable, KVCacheManager, is_worth_saving
from headrace.cache.radix_tree import TreeNode
from headrace.core.hooks import Hooks
from headrace.core.plan import Executor
from headrace.core.state import PAGE_TOKENS
from headrace.scheduler.kv_connector import FinishedLoad, KVConnector
from headrace.scheduler.sequence import Sequence

# A transfer queues files for the I/O thread up to these limits. A single file may be larger than STAGING_BYTES.
STAGING_BYTES = 16 << 20
MAX_STAGED_FILES = 64
COPY_SLICE_BYTES = 1 << 20  # A long copy lets a step run after about this much.

Result = TypeVar("Result")
Steps = Generator[Future[Any] | None, None, Result]


@dataclass
class _Transfer:
    span_name: str
    steps: Steps[None]
    awaited: Future[Any] | None = None


class DiskConnector(KVConnector):
    """Runs one transfer at a time. Loads go before saves, because a request waits for each load."""

    def __init__(self, disk: DiskCache, cache: KVCacheManager, executor: Executor, hooks: Hooks) -> None:
        self.disk = disk
        self._cache = cache
        self._hooks = hooks
        self._executor = executor
        self._io = ThreadPoolExecutor(1, "headrace-disk")
        self._last_match = StoredPrefix(0, [])
        self._loads: deque[_Transfer] = deque()
        self._loading: set[FileName] = set()  # The last page of each prefix that is being loaded.
        self._save: _Transfer | None = None
        self._saving_node: TreeNode | None = None
        self._finished: list[FinishedLoad] = []

    def get_num_matched_tokens(self, sequence: Sequence, num_local_tokens: int) -> int | None:
        if num_local_tokens == sequence.max_cached_tokens:
            return 0
        self._last_match = self.disk.match(sequence.request.cache_salt, sequence.keys, sequence.max_cached_tokens)
        if self._last_match.num_tokens <= num_local_tokens:
            return 0
        if self._last_match.pages[-1] in self._loading:
            return None
        return self._last_match.num_tokens

    def start_load(self, sequence: Sequence) -> None:
        assert sequence.block_table
        prefix = self._last_match
        self._loading.add(prefix.pages[-1])
        self._loads.append(_Transfer("disk read", self._load(sequence, sequence.block_table, prefix)))

    def get_finished(self) -> list[FinishedLoad]:
        finished = self._finished
        self._finished = []
        return finished

    def poll(self, seconds: float, may_block: bool) -> bool:
        deadline = time.monotonic() + seconds
        while transfer := self._current_transfer():
            if transfer.awaited is not None:
                if may_block:
                    wait([transfer.awaited], max(0.0, deadline - time.monotonic()))
                if not transfer.awaited.done():
                    return True
            with self._hooks.span(transfer.span_name):
                self._advance(transfer)
            if self._finished or time.monotonic() >= deadline:
                return True
        return False

    def on_state_lost(self) -> None:
        """A load notices by itself that its sequence has lost its blocks."""
        self._save = None
        self._saving_node = None

    def _current_transfer(self) -> _Transfer | None:
        if self._loads:
            return self._loads[0]
        if self._save is None and self._cache.unsaved_snapshots:
            self._saving_node = next(iter(self._cache.unsaved_snapshots))
            self._save = _Transfer("disk write", self._save_snapshot(self._saving_node))
        return self._save

    def _advance(self, transfer: _Transfer) -> None:
        try:
            transfer.awaited = next(transfer.steps)
        except StopIteration:
            if transfer is self._save:
                self._save = None
                self._saving_node = None
            else:
                self._loads.popleft()

    def _num_staged_files(self) -> int:
        page_bytes = max(1, self.disk.layout.serialized_bytes("page"))
        return max(1, min(MAX_STAGED_FILES, STAGING_BYTES // page_bytes))

    # Loading.

    def _load(self, sequence: Sequence, block_table: BlockTable, prefix: StoredPrefix) -> Steps[None]:
        self._io.submit(self.disk.touch, prefix)
        has_succeeded = yield from self._read_into(sequence, block_table, prefix)
        if has_succeeded:
            yield from self._cache_loaded_prefix(sequence, block_table, prefix)
        self._loading.remove(prefix.pages[-1])
        self._finished.append(FinishedLoad(sequence, block_table, has_succeeded))

    def _read_into(self, sequence: Sequence, block_table: BlockTable, prefix: StoredPrefix) -> Steps[bool]:
        """Returns False if a file was damaged, or if the sequence lost its blocks."""
        if sequence.block_table is not block_table:
            return False  # It was preempted while this load was queued, and may be running again with other blocks.
        index = sequence.num_computed_tokens // PAGE_TOKENS  # The pages before this one were in the prefix cache.
        names = deque(prefix.pages[index:])
        if self.disk.layout.snapshot_blocks:
            names.append(prefix.snapshot)
            # The snapshot is later copied in without a pause, and page faults would make that take a whole step.
            # So the slot's blocks are first faulted in, in slices, by filling them with copies of an arbitrary page.
            state = block_table.slot[: self._cache.layout.snapshot_blocks]
            if not (yield from self._copy_in_slices(sequence, block_table, block_table.pages[-1:] * len(state), state)):
                return False
        reads: deque[tuple[FileName, Future[memoryview | None]]] = deque()
        while names or reads:
            while names and len(reads) < self._num_staged_files():
                name = names.popleft()
                reads.append((name, self._io.submit(self.disk.read, name)))
            name, read = reads.popleft()
            yield read
            payload = read.result()
            if payload is None or sequence.block_table is not block_table:
                for _, unwanted in reads:
                    unwanted.cancel()
                return False
            if name.kind == "state":
                self._cache.storage.write("state", block_table.slot[: self._cache.layout.snapshot_blocks], payload)
            else:
                self._cache.storage.write("page", [block_table.pages[index]], payload)
                index += 1
                self._cache.cache_full_pages(block_table, sequence.keys, min(index * PAGE_TOKENS, prefix.num_tokens))
        return True

    def _cache_loaded_prefix(self, sequence: Sequence, block_table: BlockTable, prefix: StoredPrefix) -> Steps[None]:
        """Copies the snapshot into the prefix cache, so that other requests for this prefix need not read it again."""
        reserved = self._cache.reserve_snapshot(prefix.num_tokens)
        if not reserved:
            return
        sequence.snapshot_reservations = {prefix.num_tokens: reserved}  # The scheduler frees these with the sequence.
        state = block_table.slot[: len(reserved) - 1]
        if (yield from self._copy_in_slices(sequence, block_table, state, reserved[:-1])):
            sequence.snapshot_reservations = {}
            node = self._cache.add_snapshot(block_table, sequence.keys, prefix.num_tokens, reserved, policy.TAIL)
            if node is not self._saving_node:  # A save in progress still reads that node's blocks.
                self._cache.finish_saving(node, is_on_disk=True)

    def _copy_in_slices(
        self, sequence: Sequence, block_table: BlockTable, source: tuple[int, ...], target: tuple[int, ...]
    ) -> Steps[bool]:
        """Returns False, and copies no more, once the sequence has lost its blocks."""
        count = max(1, COPY_SLICE_BYTES // self._cache.layout.block_bytes)
        for start in range(0, len(source), count):
            yield None
            if sequence.block_table is not block_table:
                return False
            self._cache.storage.copy(source[start : start + count], target[start : start + count])
        return True

    # Saving.

    def _save_snapshot(self, node: TreeNode) -> Steps[None]:
        is_on_disk = False
        if is_worth_saving(node) and not self.disk.files.is_backing_off:
            is_on_disk = yield from self._write_prefix(node)
        self._cache.finish_saving(node, is_on_disk)

    def _write_prefix(self, node: TreeNode) -> Steps[bool]:
        """Writes the files that the disk cache lacks. The node cannot be evicted meanwhile, so its blocks are valid."""
        root, *nodes = node.path()
        naming = self._io.submit(self._name_and_touch, root.key, [each.key for each in nodes])
        yield naming
        prefix = naming.result()
        if prefix is None:
            return False
        files = [(name, (each.page,)) for name, each in zip(prefix.pages, nodes, strict=True)]
        missing = deque(
            (name, blocks)
            for name, blocks in [*files, (prefix.snapshot, node.snapshot or ())]
            if blocks and name not in self.disk.files
        )
        # A pipeline answers a read only after the batches in flight, so several are asked for at a time.
        max_reads = self._num_staged_files() if self._executor.max_concurrent_batches > 1 else 1
        reads: deque[tuple[FileName, Future[Iterable[memoryview]]]] = deque()
        writes: deque[Future[bool]] = deque()
        while missing or reads:
            while missing and len(reads) < max_reads:
                name, blocks = missing.popleft()
                reads.append((name, self._executor.submit_read(name.kind, blocks)))
            name, read = reads.popleft()
            if not read.done():
                yield read
            if read.exception():
                return False
            payload = yield from _join_in_slices(list(read.result()))
            writes.append(self._io.submit(self.disk.files.write, name, payload))
            del payload, read
            yield writes[0] if len(writes) >= self._num_staged_files() else None
            while writes and writes[0].done():
                if not writes.popleft().result():
                    return False
        yield self._io.submit(self.disk.touch, prefix)
        return all(write.result() for write in writes)

    def _name_and_touch(self, salt: bytes, page_keys: list[bytes]) -> StoredPrefix | None:
        """Runs on the I/O thread. Touching the files that exist keeps the writes of the others from evicting them."""
        prefix = self.disk.name(salt, page_keys)
        if not self.disk.can_hold(prefix):
            return None
        self.disk.touch(prefix)
        return prefix


def _join_in_slices(pieces: list[memoryview]) -> Steps[memoryview]:
    """Copies the pieces into one buffer, and lets steps run meanwhile. The pieces must not change until it is done."""
    payload = np.empty(sum(map(len, pieces)), np.uint8).data
    offset = 0
    next_pause = COPY_SLICE_BYTES
    for piece in pieces:
        payload[offset : offset + len(piece)] = piece
        offset += len(piece)
        if offset >= next_pause:
            next_pause = offset + COPY_SLICE_BYTES
            yield None
    return payload
