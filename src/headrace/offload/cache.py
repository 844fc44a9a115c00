"""The expert cache: it gets each layer's chosen experts into slots of memory while the `experts` kernel runs.

All of its methods run on the thread that runs the step. Only the reader has other threads.
"""

import logging
import time
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from queue import Empty
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.errors import EngineError
from headrace.core.load import ExpertCacheStats
from headrace.offload.look_ahead import LookAhead
from headrace.offload.policy import NO_SLOT, SlotTable
from headrace.offload.reader import Read, ReadError, Record, RecordReader
from headrace.offload.slot_sizes import count_slots
from headrace.ops.expert_stream import NOT_ARRIVED, SKIPPED
from headrace.ops.memory import reserve
from headrace.weights.stores import ExpertSizes

log = logging.getLogger(__name__)

# Experts that have been read and not yet used may fill this fraction of the slots, or MIN_READ_AHEAD if that is more.
# It bounds what a long prefill evicts.
READ_AHEAD_FRACTION = 1 / 4
MIN_READ_AHEAD = 16
# A wait for the disk wakes this often. That uses a little CPU, which tells the other ranks that this one has not hung.
WAKE_SECONDS = 0.5


class StepControl(Protocol):
    """What the cache asks and tells the model runner about the rows of the forward pass that is running."""

    def live_rows(self) -> NDArray[np.bool_] | None:
        """Returns which rows' results are still wanted, or None if all are. Each call shows that the step advances."""

    def fail_rows(self, rows: NDArray[np.bool_], cause: str) -> None:
        """These rows have gone without one of their experts."""


@dataclass(frozen=True)
class CachedLayer:
    """One MoE layer's routed experts on disk."""

    index: int  # Among the model's MoE layers.
    name: str
    records: Sequence[Record]
    addresses: NDArray[np.int64]  # The table that the kernel reads, with an entry for each routed expert.
    max_read_ahead: int


@dataclass
class _LayerPass:
    """The progress of the one `experts` op that is running. All lists of experts are in ascending order."""

    layer: CachedLayer
    chosen: NDArray[np.int32]
    waiting_for_slot: deque[int] = field(default_factory=deque)
    pinned: set[int] = field(default_factory=set)  # Their slots stay pinned until the kernel has finished with them.
    undelivered: list[int] = field(default_factory=list)  # These are pinned, but the kernel has not been told of them.
    to_prefetch: deque[int] = field(default_factory=deque)  # These are experts of the next layer.


class ExpertCache:
    """One rank's cache, which all MoE layers share. Its slots take no memory until they are first filled."""

    def __init__(self, num_slots: int, sizes: Sequence[ExpertSizes], numa_nodes: Collection[int] = ()) -> None:
        self.reader = RecordReader()
        self.layer_names = {layer.name for layer in sizes}
        self.layers: list[CachedLayer] = []
        self.step: StepControl | None = None  # Without one, a read that fails raises an error.
        slot_counts = count_slots(sizes, num_slots)
        slot_sizes = [size for size, count in slot_counts.items() for _ in range(count)]
        num_fitting_by_size = dict(zip(slot_counts, accumulate(slot_counts.values()), strict=True))
        num_experts = max(layer.num_routed for layer in sizes)
        self.slots = SlotTable(num_slots, [num_fitting_by_size[layer.record_bytes] for layer in sizes], num_experts)
        self._look_ahead = LookAhead(len(sizes), num_experts)
        self._slot_starts = [0, *accumulate(slot_sizes)]
        self._memory = reserve(self._slot_starts[-1], nodes=numa_nodes)
        self._buffer = self._memory.numpy().data
        self._address = self._memory.data_ptr()

        self._pass: _LayerPass | None = None
        self._reads: dict[int, Read] = {}  # The reads that have not been collected, by key. Each pins its slot.
        self._read_ahead: set[int] = set()  # The keys that were read for this layer or the next, and are not yet used.
        self._prefetched: set[int] = set()  # These keys of the next layer are pinned until that layer begins.
        self._num_queries = 0
        self._num_hits = 0
        self._num_layer_passes = 0
        self._wait_seconds = 0.0
        weakref.finalize(self, self.reader.close).atexit = False

    @property
    def stats(self) -> ExpertCacheStats:
        passes = self._num_layer_passes / max(1, len(self.layers))
        return ExpertCacheStats(self._num_queries, self._num_hits, self.reader.bytes_read, self._wait_seconds, passes)

    def add_layer(self, name: str, records: Sequence[Record], addresses: NDArray[np.int64]) -> CachedLayer:
        """Layers are added in the order in which a forward pass runs them."""
        self.reader.open_files(records)
        index = len(self.layers)
        max_read_ahead = min(
            max(int(READ_AHEAD_FRACTION * self.slots.num_slots), MIN_READ_AHEAD),
            self.slots.num_experts,
            max(1, self.slots.num_fitting[index] // 2),
        )
        self.layers.append(CachedLayer(index, name, records, addresses, max_read_ahead))
        return self.layers[-1]

    def slot_memory(self, layer: CachedLayer, expert: int) -> Tensor:
        return self._memory[self._slot_range(self._key(layer, expert))]

    def begin(self, layer: CachedLayer, chosen: NDArray[np.int32], predicted: NDArray[np.int32] | None) -> None:
        """Starts a layer. `chosen` and `predicted` have only routed experts, as [rows, choices]."""
        self._release_below(self.slots.num_experts)  # An op that ended with an exception has left its slots pinned.
        self._pass = None
        self._collect_reads()
        live_rows = self.step.live_rows() if self.step else None
        live_chosen = chosen if live_rows is None else chosen[live_rows]
        counts = np.bincount(live_chosen.ravel(), minlength=self.slots.num_experts)
        needed: list[int] = np.flatnonzero(counts).tolist()
        if needed:
            self.slots.record_use(layer.index, counts / len(live_chosen))
        layer.addresses.fill(SKIPPED)
        layer.addresses[needed] = NOT_ARRIVED

        keys = [self._key(layer, expert) for expert in needed]
        self._settle_prefetches(set(keys))
        layer_pass = self._pass = _LayerPass(layer, chosen)
        # The cached experts are pinned first, so that this layer's reads do not evict them. Some slots must stay
        # unpinned, or the lowest expert could be left without one.
        max_pinned = self.slots.num_fitting[layer.index] - max(1, layer.max_read_ahead // 2)
        for expert, key in zip(needed, keys, strict=True):
            if self._is_cached(key) and len(layer_pass.pinned) < max_pinned:
                self._pin(layer_pass, expert)
            else:
                layer_pass.waiting_for_slot.append(expert)
        self._num_queries += len(needed)
        self._num_layer_passes += 1
        self._start_reads(layer_pass)

        self._look_ahead.observe(layer.index, live_chosen)
        if predicted is not None:
            live_predicted = predicted if live_rows is None else predicted[live_rows]
            layer_pass.to_prefetch.extend(self._look_ahead.likely_experts(layer.index + 1, live_predicted))
            self._start_reads(layer_pass)

    def wait(self, first_unfinished: int) -> None:
        """Unpins the experts below this one, and then waits until it can give the kernel at least one more."""
        layer_pass = self._pass
        assert layer_pass
        self._release_below(first_unfinished)
        live_rows = self.step.live_rows() if self.step else None
        if live_rows is not None and not live_rows.any():
            self._abandon(layer_pass)
            return
        self._collect_reads()
        self._start_reads(layer_pass)
        addresses = layer_pass.layer.addresses
        while first_unfinished < len(addresses) and addresses[first_unfinished] == NOT_ARRIVED:
            if self._deliver(layer_pass):
                return
            self._wait_for_read()
            self._start_reads(layer_pass)

    def _key(self, layer: CachedLayer, expert: int) -> int:
        return layer.index * self.slots.num_experts + expert

    def _slot_range(self, key: int) -> slice:
        """Returns where the expert's slot lies in the cache's memory."""
        slot = self.slots.slot_of(key)
        return slice(self._slot_starts[slot], self._slot_starts[slot + 1])

    def _is_cached(self, key: int) -> bool:
        """Returns whether the expert is in its slot, or on its way there."""
        read = self._reads.get(key)
        return self.slots.slot_of(key) != NO_SLOT and not (read and read.is_cancelled)

    def _settle_prefetches(self, needed_keys: set[int]) -> None:
        """Now that the router has chosen, this promotes the prefetches that were right, and cancels the rest."""
        for key in sorted(self._prefetched):
            self.slots.unpin(key)
            read = self._reads.get(key)
            if read and key in needed_keys:
                self.reader.promote(read)
            elif read:
                self.reader.cancel(read)
        self._prefetched.clear()
        self._read_ahead &= needed_keys

    def _pin(self, layer_pass: _LayerPass, expert: int) -> None:
        key = self._key(layer_pass.layer, expert)
        self.slots.pin(key)
        layer_pass.pinned.add(expert)
        layer_pass.undelivered.append(expert)
        if key not in self._read_ahead:  # A prefetched expert is no hit, because its bytes were read all the same.
            self._num_hits += 1

    def _release_below(self, end: int) -> None:
        if self._pass is None:
            return
        for expert in [expert for expert in self._pass.pinned if expert < end]:
            self._release(self._pass, expert)

    def _release(self, layer_pass: _LayerPass, expert: int) -> None:
        key = self._key(layer_pass.layer, expert)
        layer_pass.pinned.remove(expert)
        self.slots.unpin(key)
        self._read_ahead.discard(key)
        if key in self._reads:
            self.reader.cancel(self._reads[key])

    def _abandon(self, layer_pass: _LayerPass) -> None:
        """Skips the rest of a layer whose results nobody wants. The kernel may still use what it has been given."""
        for expert in layer_pass.undelivered:
            self._release(layer_pass, expert)
        layer_pass.layer.addresses[[*layer_pass.undelivered, *layer_pass.waiting_for_slot]] = SKIPPED
        layer_pass.undelivered.clear()
        layer_pass.waiting_for_slot.clear()
        layer_pass.to_prefetch.clear()

    def _start_reads(self, layer_pass: _LayerPass) -> None:
        """Gives slots to this layer's experts in ascending order, and then to the next layer's likely ones."""
        while layer_pass.waiting_for_slot:
            expert = layer_pass.waiting_for_slot[0]
            key = self._key(layer_pass.layer, expert)
            if not self._is_cached(key):
                # The lowest expert may exceed the limit. The kernel releases nothing before it, and would deadlock.
                is_lowest = expert < min(layer_pass.pinned, default=self.slots.num_experts)
                has_room = is_lowest or len(self._read_ahead) < layer_pass.layer.max_read_ahead
                if not has_room or not self._start_read(layer_pass.layer, expert, is_prefetch=False):
                    return
            self._pin(layer_pass, layer_pass.waiting_for_slot.popleft())

        while layer_pass.to_prefetch:
            next_layer = self.layers[layer_pass.layer.index + 1]
            if len(self._read_ahead) >= next_layer.max_read_ahead:
                return
            expert = layer_pass.to_prefetch[0]
            key = self._key(next_layer, expert)
            if self.slots.slot_of(key) == NO_SLOT:
                if not self._start_read(next_layer, expert, is_prefetch=True):
                    return
                self.slots.pin(key)
                self._prefetched.add(key)
            layer_pass.to_prefetch.popleft()

    def _start_read(self, layer: CachedLayer, expert: int, is_prefetch: bool) -> bool:
        """Returns False if the read has to wait for a slot, or for a cancelled read of the same expert to end."""
        key = self._key(layer, expert)
        slot = NO_SLOT if key in self._reads else self.slots.allocate(key)
        if slot == NO_SLOT:
            return False
        read = Read(key, layer.records[expert], self._buffer[self._slot_range(key)])
        self.slots.pin(key)
        self._reads[key] = read
        self._read_ahead.add(key)
        self.reader.submit(read, is_prefetch)
        return True

    def _deliver(self, layer_pass: _LayerPass) -> bool:
        """Enters experts that have arrived in the kernel's table, and returns whether there were any.

        The kernel gets only a part of those that were read at a time, so that the disk can refill the others' slots.
        """
        num_reads_left = max(1, layer_pass.layer.max_read_ahead // 4)
        undelivered = []
        for expert in sorted(layer_pass.undelivered):
            key = self._key(layer_pass.layer, expert)
            was_read = key in self._read_ahead
            if key in self._reads or (was_read and not num_reads_left):
                undelivered.append(expert)
                continue
            if was_read:
                num_reads_left -= 1
            layer_pass.layer.addresses[expert] = self._address + self._slot_range(key).start
        has_delivered = len(undelivered) < len(layer_pass.undelivered)
        layer_pass.undelivered = undelivered
        return has_delivered

    def _wait_for_read(self) -> None:
        assert self._reads, "the kernel waits for an expert that nothing is reading"
        started_at = time.perf_counter()
        try:
            self._finish_read(self.reader.finished.get(timeout=WAKE_SECONDS))
        except Empty:
            return
        finally:
            self._wait_seconds += time.perf_counter() - started_at
        self._collect_reads()

    def _collect_reads(self) -> None:
        while not self.reader.finished.empty():
            self._finish_read(self.reader.finished.get())

    def _finish_read(self, read: Read) -> None:
        key = read.key
        del self._reads[key]
        self.slots.unpin(key)
        if not read.error and not read.is_cancelled:
            return
        layer_index, expert = divmod(key, self.slots.num_experts)
        layer_pass = self._pass
        is_needed = layer_pass is not None and layer_pass.layer.index == layer_index and expert in layer_pass.pinned
        if layer_pass and is_needed:
            self._release(layer_pass, expert)
        if key in self._prefetched:  # If its layer wants it after all, it is read again.
            self._prefetched.remove(key)
            self.slots.unpin(key)
        self._read_ahead.discard(key)
        self.slots.discard(key)
        if layer_pass and is_needed:
            assert read.error, "the read of an expert that is needed is never cancelled"
            self._fail_expert(layer_pass, expert, read.error)

    def _fail_expert(self, layer_pass: _LayerPass, expert: int, error: ReadError) -> None:
        layer_pass.undelivered.remove(expert)
        layer_pass.layer.addresses[expert] = SKIPPED
        name = f"expert {expert} of {layer_pass.layer.name}"
        if self.step is None:
            raise EngineError(error.describe(name))
        log.error("%s", error.describe(name))
        # Clients are not told the path.
        self.step.fail_rows((layer_pass.chosen == expert).any(1), f"cannot read {name} from disk: {error.cause}")
